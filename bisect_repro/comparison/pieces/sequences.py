"""The sequences that a run gives its model, however they are padded, packed into rows or fed in over several calls."""

from collections.abc import Sequence as Many
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.calls import Call
from bisect_repro.trace.arrays import Array


class Stretch(NamedTuple):
    """Some positions of one row of one call."""

    call: int
    row: int
    columns: Array


@dataclass(eq=False)
class Sequence:
    calls: Many[Call]  # all of its run's
    stretches: list[Stretch]

    @cached_property
    def values(self) -> Array:
        return np.concatenate([self.calls[call].data[row, columns] for call, row, columns in self.stretches])

    @cached_property
    def places(self) -> Array:
        """The call, the row and the column of each position."""
        return np.concatenate([np.stack(np.broadcast_arrays(*stretch), 1) for stretch in self.stretches])

    @property
    def first(self) -> Stretch:
        return self.stretches[0]

    @property
    def is_generated(self) -> bool:
        """Whether it grew from call to call, so that no position can depend on a later one."""
        return len(self.stretches) > 1

    @property
    def are_tokens(self) -> bool:
        return self.calls[self.first.call].are_tokens

    @property
    def is_unmasked(self) -> bool:
        return self.calls[self.first.call].real is None


def sequences_of(calls: Many[Call]) -> list[Sequence]:
    sequences: list[Sequence] = []
    growing: list[Sequence] = []  # for each row of the call before
    for number, call in enumerate(calls):
        before = calls[number - 1] if number and len(growing) == call.rows else None
        known = _columns_known(before, call, growing) if before else None
        if known is None:
            by_row = [[Sequence(calls, [each]) for each in _stretches(number, call, row)] for row in range(call.rows)]
            growing = [own[-1] for own in by_row]
            sequences += (sequence for own in by_row for sequence in own)
            continue
        for row, sequence in enumerate(growing):
            columns = _real_columns(call, row)
            sequence.stretches.append(Stretch(number, row, columns[columns >= known]))
    return [sequence for sequence in sequences if len(sequence.values)]


def _columns_known(before: Call, call: Call, growing: list[Sequence]) -> int | None:
    """If a call goes on with the rows of the one before, how many of its columns that one had too."""
    is_same_model = before.rank == call.rank and before.entry.site.model == call.entry.site.model
    if not (is_same_model and before.are_tokens and call.are_tokens):
        return None
    if call.past or _positions_go_on(before, call):
        return 0
    if call.length == 1 and (before.length > 1 or growing[0].is_generated):
        return 0
    has_one_more = call.length == before.length + 1 and np.array_equal(call.data[:, :-1], before.data)
    return before.length if has_one_more else None  # generation with no cache


def _positions_go_on(before: Call, call: Call) -> bool:
    if before.positions is None or call.positions is None:
        return False
    return np.array_equal(call.positions[:, 0], before.positions[:, -1] + 1)


def _real_columns(call: Call, row: int) -> Array:
    return np.arange(call.length) if call.real is None else np.flatnonzero(call.real[row])


def _stretches(number: int, call: Call, row: int) -> list[Stretch]:
    """A packed row begins a sequence wherever its positions start again."""
    columns = _real_columns(call, row)
    if call.positions is None:
        return [Stretch(number, row, columns)]
    positions = call.positions[row, columns]
    starts = np.flatnonzero((positions[1:] == 0) & (positions[:-1] > 0)) + 1
    return [Stretch(number, row, each) for each in np.split(columns, starts)]

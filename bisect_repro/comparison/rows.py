"""How two batches differ: the same rows in another order, the same classes under other numbers, or other values."""

from collections import Counter
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.arrays import Array, is_inexact
from bisect_repro.trace.events import Event, Operand, Role, Slot
from bisect_repro.trace.reader import Reader

_MAX_STEPS_SEARCHED = 2_000


class Pattern(StrEnum):
    REORDERED = "reordered"
    MOVED = "moved between batches"
    COLUMNS = "columns reordered"
    RELABELLED = "relabelled"
    CHANGED = "changed"
    RESHAPED = "reshaped"
    UNKNOWN = "unknown"


class DataChange(NamedTuple):
    pattern: Pattern
    rows: int = 0
    differing: tuple[int, ...] = ()
    also_relabelled: bool = False  # labels that are each used equally often fit both descriptions
    seen_at: int | None = None  # a step at which run A had rows that run B has here


def classify(runs: Runs, pair: Pair, operands: Operands) -> DataChange:
    """Say how one tensor of data differs between the runs, from its values or the digests of its rows."""
    slot_a, slot_b = operands.a.slot, operands.b.slot
    if (slot_a.shape, slot_a.dtype) != (slot_b.shape, slot_b.dtype):
        return DataChange(Pattern.RESHAPED)
    values = _both(runs.a.value(operands.a), runs.b.value(operands.b))
    rows = _both(runs.a.row_digests(operands.a), runs.b.row_digests(operands.b))
    if rows is None and values and slot_a.shape:
        rows = _row_numbers(*values)
    if rows is None or len(rows[0]) != len(rows[1]):
        return DataChange(Pattern.CHANGED if values else Pattern.UNKNOWN)
    rows_a, rows_b = rows
    change = DataChange(Pattern.CHANGED, len(rows_a), tuple(np.flatnonzero(rows_a != rows_b).tolist()))
    labels = _relabelled(slot_a, values, rows)
    if np.array_equal(np.sort(rows_a), np.sort(rows_b)):
        rows_repeat = len(np.unique(rows_a)) <= len(rows_a) // 2
        if labels is not None and rows_repeat:
            return change._replace(pattern=Pattern.RELABELLED)
        return change._replace(pattern=Pattern.REORDERED, also_relabelled=labels is not None)
    if labels is not None and len(np.unique(labels)) < labels.size:
        return change._replace(pattern=Pattern.RELABELLED)
    if values and _same_columns(*values):
        return change._replace(pattern=Pattern.COLUMNS)
    seen_at = _moved(runs, pair, operands, rows_a, rows_b)
    return change if seen_at is None else change._replace(pattern=Pattern.MOVED, seen_at=seen_at)


def _both(a: Array | None, b: Array | None) -> tuple[Array, Array] | None:
    return None if a is None or b is None else (a, b)


def _relabelled(slot: Slot, values: tuple[Array, Array] | None, rows: tuple[Array, Array]) -> Array | None:
    """Run A's labels, if this tensor holds labels and run B's are the same under other numbers."""
    if is_inexact(slot.dtype):
        return None
    if values is None and len(slot.shape) != 1:  # with one axis, a row's digest stands for its value
        return None
    labels_a, labels_b = values or rows
    return labels_a if _is_relabelling(labels_a, labels_b) else None


def _row_numbers(a: Array, b: Array) -> tuple[Array, Array]:
    both = np.ascontiguousarray(np.concatenate([a, b])).reshape(2 * len(a), -1)
    rows = both.view(f"V{both.shape[1] * both.itemsize}").reshape(-1)
    numbers = np.unique(rows, return_inverse=True)[1].reshape(-1)
    return numbers[: len(a)], numbers[len(a) :]


def _is_relabelling(a: Array, b: Array) -> bool:
    """Whether one value always stands where the other run has one other value, and at least two trade places."""
    mapping = np.unique(np.stack([a.reshape(-1), b.reshape(-1)]), axis=1)
    one_to_one = len(np.unique(mapping[0])) == len(np.unique(mapping[1])) == mapping.shape[1]
    return one_to_one and int((mapping[0] != mapping[1]).sum()) >= 2


def _same_columns(a: Array, b: Array) -> bool:
    if a.ndim < 2:
        return False
    columns_a, columns_b = _row_numbers(np.moveaxis(a, -1, 0), np.moveaxis(b, -1, 0))
    return np.array_equal(np.sort(columns_a), np.sort(columns_b))


def _moved(runs: Runs, pair: Pair, operands: Operands, rows_a: Array, rows_b: Array) -> int | None:
    """A step at which run A saw rows that are new in run B's batch, if it saw most of them at some step."""
    slot = operands.a.slot
    if not is_inexact(slot.dtype) and len(slot.shape) == 1:
        return None  # single labels turn up in every batch
    search = _Search(rows_a, rows_b, pair.a.step)
    nearest_first = sorted(runs.a.steps, key=lambda step: abs(step - pair.a.step))
    for step in nearest_first[:_MAX_STEPS_SEARCHED]:
        for operand in _same_operand(runs.a, step, pair.a, operands.a):
            rows = runs.a.row_digests(operand)
            search.look_in(step, set() if rows is None else set(rows.tolist()))
        if search.is_done:
            break
    return search.best_step() if search.has_found_enough() else None


class _Search:
    """Looks through run A's other batches for the rows that only run B has in one batch."""

    def __init__(self, rows_a: Array, rows_b: Array, step: int) -> None:
        self._step = step
        self._batch_size = len(rows_a)
        self._rows_a = set(rows_a.tolist())
        self._sought = frozenset(Counter(rows_b.tolist()) - Counter(rows_a.tolist()))
        self._missing = set(self._sought)
        self._found_by_step = Counter[int]()
        self._first_found_at: int | None = None
        self._has_epochs = False  # run A sees its own rows again

    def look_in(self, step: int, rows: set[int]) -> None:
        found = self._sought & rows
        self._missing -= found
        if step != self._step and not self._rows_a.isdisjoint(rows):
            self._has_epochs = True
        if found and self._first_found_at is None:
            self._first_found_at = step
        if len(rows) <= self._batch_size:  # a batch, and not the whole dataset, which holds every row
            self._found_by_step[step] = max(self._found_by_step[step], len(found))

    @property
    def is_done(self) -> bool:
        return not self._missing and self._found_by_step.total() >= len(self._sought)

    def has_found_enough(self) -> bool:
        if not self._missing:
            return bool(self._sought)
        if len(self._sought) <= self._batch_size // 2:
            return False
        # A short run has not seen every row, so it is enough that some turn up. Over several epochs nearly all must,
        # since the rows that an augmentation happens to spare turn up as well.
        enough = max(2, len(self._sought) * 0.75) if self._has_epochs else 2
        return len(self._sought) - len(self._missing) >= enough

    def best_step(self) -> int | None:
        steps = [step for step, count in self._found_by_step.items() if count]
        return max(steps, key=self._found_by_step.__getitem__, default=self._first_found_at)


def _same_operand(run: Reader, step: int, like: Event, operand: Operand) -> list[Operand]:
    events = [event for event in run.events(step, like.site.kind) if event.index != like.index]
    return [
        other
        for event in events
        for other in event.of_role(Role.OUTPUT)
        if (other.slot.name, other.slot.shape[1:]) == (operand.slot.name, operand.slot.shape[1:])
    ]

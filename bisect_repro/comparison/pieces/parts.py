"""What one rank recorded of a tensor, in whichever form was kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bisect_repro.trace.arrays import Array, as_real
from bisect_repro.trace.events import Event, Operand
from bisect_repro.trace.fold import can_be_folded, fold, folded_shape
from bisect_repro.trace.layout import Form
from bisect_repro.trace.reader import Reader


class Piece(NamedTuple):
    """One tensor of one rank's event."""

    run: Reader
    event: Event
    operand: Operand

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operand.slot.shape


@dataclass(frozen=True, eq=False)
class Part:
    """Its data has a first axis over rows or tokens, which is of length 1 for a weight."""

    shape: tuple[int, ...]  # of what one row has
    data: Array
    form: Form

    def folded(self) -> "Part":
        if self.form is not Form.FULL:
            return self
        if not self.data.size:  # the last ranks' shards of a small tensor
            return Part(self.shape, np.zeros(folded_shape((len(self.data), *self.shape), 1), np.float32), Form.FOLD)
        values = self.data if self.shape else self.data[:, None]
        return Part(self.shape, fold(values, 1), Form.FOLD)


def in_one_form(parts: Sequence[Part]) -> list[Part]:
    """Values if all are values, and else folds."""
    if all(part.form is Form.FULL for part in parts):
        return list(parts)
    return [part.folded() for part in parts]


def whole_parts(pieces: Sequence[Piece]) -> list[Part] | None:
    """Each piece as one row, all in one form. None if no form was kept of them all."""
    parts = list(map(_values_or_fold, pieces))
    if None not in parts:
        return in_one_form(list(filter(None, parts)))
    sketches = [piece.run.sketch(piece.operand) for piece in pieces]
    kept = [
        Part(piece.shape, each[None], Form.SKETCH)
        for piece, each in zip(pieces, sketches, strict=True)
        if each is not None
    ]
    return kept if len(kept) == len(pieces) else None


def _values_or_fold(piece: Piece) -> Part | None:
    if 0 in piece.shape:
        return Part(piece.shape, np.zeros((1, *piece.shape), np.float32), Form.FULL)
    if (values := piece.run.value(piece.operand)) is not None:
        return Part(piece.shape, as_numbers(values)[None], Form.FULL)
    is_a_weight = bool(piece.operand.slot.holds) and can_be_folded(piece.operand.slot)
    folded = piece.run.fold(piece.operand) if is_a_weight else None
    return None if folded is None else Part(piece.shape, folded[None], Form.FOLD)


def as_numbers(values: Array) -> Array:
    """In a type that NumPy can add up."""
    return as_real(values).reshape(values.shape) if values.dtype.kind == "V" or values.dtype == np.float16 else values

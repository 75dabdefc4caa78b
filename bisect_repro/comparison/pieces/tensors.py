"""One tensor as both runs have it, once its pieces are put together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from bisect_repro.comparison.pairs import Operands, part_of
from bisect_repro.comparison.pieces.assembly import Fit, assembled
from bisect_repro.comparison.pieces.calls import Call
from bisect_repro.comparison.pieces.parts import Part, Piece
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Note
from bisect_repro.trace.layout import Form

_MOST_COMPARED_EXACTLY = 2**22  # numbers. A fold takes a fraction of the time and the memory


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    fit: Fit
    pieces: dict[str, Sequence[Piece]]  # by the run's letter, in the order of the fit's parts
    decides: bool  # a difference in any other only locates
    numbers: Array | None = None  # the shared positions that its rows are. None for a weight
    by_call: Mapping[Call, Sequence[Piece]] = field(default_factory=dict)  # all that its rows were taken from

    def piece(self, side: str) -> Piece:
        """The first piece of the copy that is furthest from the other run."""
        return self.pieces[side][self.fit.side(side).whole.ranks[0]]

    def ranks(self, side: str) -> list[int]:
        return [piece.run.rank for piece in self.pieces[side]]

    def has_unlike_copies(self, side: str) -> bool:
        own = self.fit.side(side)
        first, *others = assembled(own.parts, own.layout, self.fit.shape)
        return not all(np.array_equal(first.data, other.data, equal_nan=True) for other in others)

    def operands(self) -> Operands:
        rows = () if self.numbers is None else (len(self.numbers),)
        wholes = [Part(self.fit.shape, side.whole.data, self.fit.form) for side in (self.fit.a, self.fit.b)]
        if (
            wholes[0].data.size > _MOST_COMPARED_EXACTLY
            and wholes[0].data.dtype.kind == "f"
            and 0 < self.fit.error < inf
        ):
            wholes = _folded_if_finite(wholes)
        operands = []
        for side, whole in zip("AB", wholes, strict=True):
            part = part_of(self.pieces[side][0].operand, whole.data if rows else whole.data[0])
            slot = part.slot._replace(name=self.name, shape=(*rows, *self.fit.shape), note=Note.NONE)
            operands.append(replace(part, slot=slot, is_estimate=whole.form is not Form.FULL))
        return Operands(*operands)


def _folded_if_finite(parts: list[Part]) -> list[Part]:
    """A masked score would drown all the others in its sums."""
    folded = [part.folded() for part in parts]
    return folded if all(np.isfinite(part.data).all() for part in folded) else parts

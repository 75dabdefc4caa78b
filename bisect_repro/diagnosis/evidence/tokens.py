"""Which tokens differ between runs that feed them in differently, and what those have in common."""

from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.overlap import Overlap
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.diagnosis.evidence.pieces import Beyond
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Role
from bisect_repro.trace.layout import Form

_MOST_EXPERTS = 1024
_MOST_CHOSEN = 8
_LAYERS_BACK = 8


class Positions(NamedTuple):
    """What each run gives the model as the position of one token. None where it gives none."""

    a: int | None
    b: int | None


def takes_positions(beyond: Beyond) -> bool:
    """Whether the layer is given whole numbers other than the tokens, and nothing else that differs."""
    if beyond.overlap is None or not all(match.a.are_tokens for match in beyond.overlap.matches):
        return False
    piece = beyond.tensor.pieces["A"][0]
    tokens = {share.argument.digest for call in beyond.overlap.by_call for share in call.shares}
    given = [each for each in piece.event.of_role(Role.INPUT) if "int" in each.slot.dtype and each.digest not in tokens]
    earlier = next(beyond.earlier_layers(), None)
    within = f"{piece.event.site.module}."
    has_layers = earlier is not None and (earlier.pieces["A"][0].event.site.module or "").startswith(within)
    return any("mask" not in each.slot.name for each in given) and not has_layers and not beyond.tensor.decides


def positions_given(overlap: Overlap, number: int) -> Positions:
    given = []
    for side in "AB":
        call, row, column = overlap.places[side][number]
        positions = overlap.calls[side][call].positions
        given.append(None if positions is None else int(positions[row, column]))
    return Positions(*given)


def _only_these_fail(beyond: Beyond, suspects: Array) -> bool:
    """Whether there are other tokens too, and all of those agree."""
    numbers, failing = beyond.tensor.numbers, beyond.failing()
    return bool(len(failing) and suspects[failing].all() and not suspects[numbers].all())


def run_that_packs(beyond: Beyond) -> str | None:
    """The run in which only tokens differ that have another sequence before them in their row."""
    overlap = beyond.overlap
    for side in "BA" if overlap else "":
        assert overlap is not None
        firsts = np.array([match.places(side)[0] for match in overlap.matches])
        earliest: dict[tuple[int, int], int] = {}
        for call, row, column in firsts.tolist():
            earliest[call, row] = min(earliest.get((call, row), column), column)
        follows = np.array([column > earliest[call, row] for call, row, column in firsts.tolist()])
        if _only_these_fail(beyond, follows[overlap.match_numbers]):
            return side
    return None


def run_with_a_stale_cache(beyond: Beyond) -> str | None:
    """The run that generates, if the tokens of its first call agree and only later ones differ."""
    overlap = beyond.overlap
    for side in "AB" if overlap else "":
        assert overlap is not None
        calls = overlap.places[side][:, 0]
        generates = any((match.a if side == "A" else match.b).is_generated for match in overlap.matches)
        if generates and _only_these_fail(beyond, calls > calls.min()):
            return side
    return None


def scores_that_swap_places(beyond: Beyond) -> Tensor | None:
    """A layer just before whose values agree, and yet rank its few outputs otherwise for just the rows that differ."""
    failing = beyond.failing()
    for scores, _ in zip(beyond.earlier_layers(), range(_LAYERS_BACK), strict=False):
        shape = scores.fit.shape
        if (
            scores.fit.form is Form.FULL
            and len(shape) == 1
            and shape[0] <= _MOST_EXPERTS
            and scores.numbers is not None
        ):
            a, b = (
                np.argsort(-side.whole.data, 1, "stable")[:, : _MOST_CHOSEN + 1]
                for side in (scores.fit.a, scores.fit.b)
            )
            swapped = scores.numbers[(a != b).any(1)]
            if len(failing) and np.isin(failing, swapped).all() and not len(beyond.failing(scores)):
                return scores if 2 * len(swapped) < len(scores.numbers) else None
    return None

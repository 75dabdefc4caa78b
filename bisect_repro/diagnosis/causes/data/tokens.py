"""The same tokens score differently, because a run gives them other positions or lets them see other tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import tokens
from bisect_repro.diagnosis.evidence.pieces import beyond_the_limit
from bisect_repro.diagnosis.excess_openings import excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Kind

_KEEP_APART = "Start the positions again at each sequence, and mask attention so that none sees the one before."


class OtherPositions(NamedTuple):
    given: tokens.Positions
    packs: str | None

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            *excess_opening(symptom),
            f"The tokens agree, and {wording.layer(symptom.layer)} takes other whole numbers.",
        ]
        for side, position in zip("AB", self.given, strict=True):
            gives = (
                "no positions, so the model counts for itself"
                if position is None
                else f"that token position {position}"
            )
            evidence += [f"Run {side} gives {gives}."] if self.given != (None, None) else []
        fix = "Give both runs positions that count only the real tokens of each sequence, those in the cache included."
        return Story("the same tokens get other positions", evidence, [_KEEP_APART if self.packs else fix])


class AttendsAcross(NamedTuple):
    side: str

    def tell(self, symptom: Symptom) -> Story:
        seen = f"Run {self.side} packs several sequences into a row. Only the first of each row agrees."
        return Story("a packed sequence sees the one before it", [*excess_opening(symptom), seen], [_KEEP_APART])


@rule(Shape.ERROR_JUMPS)
def tokens_are_placed_otherwise(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond = beyond_the_limit(symptom)
    if (
        beyond is None
        or beyond.overlap is None
        or symptom.kind is not Kind.LAYER
        or not len(failing := beyond.failing())
    ):
        return
    packs, origin = tokens.run_that_packs(beyond), symptom.pair.b.site.stack
    if tokens.takes_positions(beyond):
        facts = OtherPositions(tokens.positions_given(beyond.overlap, int(failing[0])), packs)
        yield Hypothesis(Cause.DATA, Support.OBSERVED, facts, origin, "positions")
    elif packs:
        yield Hypothesis(Cause.DATA, Support.CONSISTENT, AttendsAcross(packs), symptom.event_in(packs).site.stack)


RULES = (tokens_are_placed_otherwise,)

"""Runs that must round differently, and whose error grows, or tips a choice, until it is beyond the limit.

This gives `kernel-choice` for other batches, and `platform` for a port.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import pieces
from bisect_repro.diagnosis.evidence.tokens import scores_that_swap_places
from bisect_repro.diagnosis.excess_openings import amplifier_of, excess_of, excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Event, Kind, bare_path

_CHOOSES = re.compile(r"topk|top_k|argmax|sort|\.max$")


class AmplifiedRounding(NamedTuple):
    what: str

    def tell(self, symptom: Symptom) -> Story:
        no_jump = "The error jumps at no single tensor. A slightly different constant would grow in the same way."
        summary = f"the error grows slowly, as when {amplifier_of(excess_of(symptom).drift)} amplifies {self.what}"
        return Story(summary, [*excess_opening(symptom), no_jump], ["Compare fewer steps, or in float64."])


@rule(Shape.ERROR_GROWS)
def rounding_is_amplified(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.port:
        yield Hypothesis(Cause.PLATFORM, Support.BARE, AmplifiedRounding("a difference in rounding"), partial=True)
    elif symptom.rebatched:
        facts = AmplifiedRounding("the rounding of other batches")
        origin = pieces.line_of_the_loss(symptom)
        yield Hypothesis(Cause.KERNEL_CHOICE, Support.BARE, facts, origin, partial=True)


class NearTie(NamedTuple):
    scores: str  # the layer
    choice: Event

    def tell(self, symptom: Symptom) -> Story:
        seen = (
            f"The output of {wording.layer(self.scores)} agrees within rounding. Just for the rows that differ, its "
            f"largest values come in another order, so {wording.op_at(self.choice.site.op, self.choice.site.stack)} "
            "chooses otherwise. That is a near-tie, and no fault."
        )
        fix = "Compute those scores in a wider dtype, or have one run reuse the other's choices."
        return Story(
            "rounding tips a choice between scores that are nearly equal", [*excess_opening(symptom), seen], [fix]
        )


@rule(Shape.ERROR_JUMPS)
def rounding_tips_a_choice(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond, runs = pieces.beyond_the_limit(symptom), symptom.rebatched
    scores = scores_that_swap_places(beyond) if beyond else None
    if scores is None or runs is None:
        return
    piece = scores.pieces["A"][0]
    later = (op for op in piece.run.events(piece.event.step, Kind.OP) if op.site.module is not None)
    within = (symptom.layer or "").rpartition(".")[0]
    choices = (
        op for op in later if _CHOOSES.search(op.site.op) and (bare_path(op.site.module) or "").startswith(within)
    )
    if choice := next(choices, None):
        yield Hypothesis(
            Cause.KERNEL_CHOICE, Support.OBSERVED, NearTie(runs.layer_of(scores), choice), choice.site.stack
        )


class FewOtherPicks:
    def tell(self, symptom: Symptom) -> Story:
        seen = "Only a few of them differ, and all before them agrees within rounding. That fits a near-tie."
        fix = "Compute its scores in a wider dtype, or use check --tolerant, which judges each layer by itself."
        return Story(
            "rounding tips a choice between scores that are nearly equal", [*excess_opening(symptom), seen], [fix]
        )


@rule(Shape.ERROR_JUMPS)
def layer_picks_otherwise(symptom: Symptom) -> Iterator[Hypothesis]:
    if excess_of(symptom).measured.is_a_tipped_choice and not symptom.rebatched:
        yield Hypothesis(Cause.KERNEL_CHOICE, Support.OBSERVED, FewOtherPicks(), partial=True, any_size=True)


RULES = (layer_picks_otherwise, rounding_is_amplified, rounding_tips_a_choice)

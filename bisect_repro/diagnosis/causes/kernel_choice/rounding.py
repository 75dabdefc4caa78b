"""Runs that must round differently, and whose error grows until it is beyond the limit.

This gives `kernel-choice` for other batches, and `platform` for a port.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import shared_rows
from bisect_repro.diagnosis.excess_openings import excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom


class AmplifiedRounding(NamedTuple):
    what: str

    def tell(self, symptom: Symptom) -> Story:
        no_jump = "The error jumps at no single tensor. A slightly different constant would grow in the same way."
        summary = f"the error grows slowly, as when training amplifies {self.what}"
        return Story(summary, [*excess_opening(symptom), no_jump], ["Compare fewer steps, or in float64."])


@rule(Shape.ERROR_GROWS)
def rounding_is_amplified(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.port:
        yield Hypothesis(Cause.PLATFORM, Support.BARE, AmplifiedRounding("a difference in rounding"), partial=True)
    elif symptom.rebatched:
        facts = AmplifiedRounding("the rounding of other batches")
        origin = shared_rows.line_of_backward_pass(symptom)
        yield Hypothesis(Cause.KERNEL_CHOICE, Support.BARE, facts, origin, partial=True)


RULES = (rounding_is_amplified,)

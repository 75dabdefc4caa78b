"""An error is beyond the limit, and the recordings say where but not why."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.regions import Regions, first_new_work, line_of, regions_before
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening, tensor_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Event

_JUMPS = "the error jumps here"


class OtherFirstWeights:
    def tell(self, symptom: Symptom) -> Story:
        fix = "Give both runs the same weights: seed them alike, or load one checkpoint."
        return Story("the runs begin with different weights", excess_opening(symptom), [fix])


@rule(Shape.OTHER_FIRST_WEIGHTS)
def begin_with_other_weights(symptom: Symptom) -> Iterator[Hypothesis]:
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, OtherFirstWeights(), also_fits=(Cause.RNG,))


class ErrorGrows:
    def tell(self, symptom: Symptom) -> Story:
        return Story("the error grows slowly", excess_opening(symptom))


@rule(Shape.ERROR_GROWS)
def error_grows(symptom: Symptom) -> Iterator[Hypothesis]:
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, ErrorGrows())


class ErrorJumps:
    def tell(self, symptom: Symptom) -> Story:
        fix = f"Compare how each run computes {tensor_of(excess_of(symptom).measured)}"
        fix += "." if symptom.rebatched else ": its arguments, constants and weights."
        return Story(_JUMPS, excess_opening(symptom), [fix])


class JumpsInPort(NamedTuple):
    regions: Regions

    def tell(self, symptom: Symptom) -> Story:
        evidence = excess_opening(symptom)
        for side, region in self.regions.items():
            if region:
                evidence.append(f"From the tensors that agree, run {side} gets there by {_by_line(region)}.")
        tensor = tensor_of(excess_of(symptom).measured)
        fix = f"Compare how each run computes {tensor}: its constants and weights, and any unpaired work before it."
        return Story(_JUMPS, evidence, [fix])


def _by_line(region: list[Event]) -> str:
    lines = defaultdict(list)
    for op in region:
        lines[wording.line(line_of(op))].append(op.site.op)
    return wording.listing((f"{line} ({wording.listing(ops, 3)})" for line, ops in lines.items()), 6)


@rule(Shape.ERROR_JUMPS)
def error_jumps(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.port is None:
        yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, ErrorJumps())
        return
    regions = regions_before(symptom.port, excess_of(symptom).measured)
    hypothesis = Hypothesis(Cause.UNEXPLAINED, Support.BARE, JumpsInPort(regions))
    if new_work := first_new_work(regions):
        hypothesis = replace(hypothesis, origin=new_work.site.stack, arose_in=new_work.site.library, side="B")
    yield hypothesis


RULES = (begin_with_other_weights, error_grows, error_jumps)

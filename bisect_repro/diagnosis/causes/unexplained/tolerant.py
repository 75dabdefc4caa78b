"""An error is beyond the limit, and the recordings say where but not why."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.regions import Regions, first_new_work, regions_before
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening, last_op, tensor_of, ways_there
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import OwnError, Shape, Symptom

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
        evidence = [*excess_opening(symptom), *ways_there(self.regions)]
        tensor = tensor_of(excess_of(symptom).measured)
        fix = f"Compare how each run computes {tensor}: its constants and weights, and any unpaired work before it."
        return Story(_JUMPS, evidence, [fix])


class AddsAnError(NamedTuple):
    own: OwnError

    def tell(self, symptom: Symptom) -> Story:
        last = last_op(self.own)
        layer = wording.layer(last.site.module if last else symptom.layer)
        if last and last.site.module is None:
            layer = "the code outside the model"
        before = {op.site.module for op in self.own.departure.computing(self.own.host)} - {last and last.site.module}
        if before:
            layer += ", or the work just before it,"
        fix = f"Compare how each run computes {tensor_of(excess_of(symptom).measured)}: its constants and weights."
        return Story(f"{layer} adds an error of its own", excess_opening(symptom), [fix])


@rule(Shape.ERROR_JUMPS)
def error_jumps(symptom: Symptom) -> Iterator[Hypothesis]:
    if own := excess_of(symptom).own:
        yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, AddsAnError(own), shown_at=last_op(own), side=own.host)
        return
    if symptom.port is None:
        yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, ErrorJumps())
        return
    regions = regions_before(symptom.port, excess_of(symptom).measured)
    hypothesis = Hypothesis(Cause.UNEXPLAINED, Support.BARE, JumpsInPort(regions))
    if new_work := first_new_work(regions):
        hypothesis = replace(hypothesis, origin=new_work.site.stack, arose_in=new_work.site.library, side="B")
    yield hypothesis


RULES = (begin_with_other_weights, error_grows, error_jumps)

"""A fit goes on from an earlier one that only one run made, as with `warm_start` or `partial_fit`."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.estimators import is_estimator_call
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Role


class AlreadyFitted(NamedTuple):
    side: str
    attribute: str
    earlier_fit: Event

    def tell(self, symptom: Symptom) -> Story:
        side, earlier = self.side, self.earlier_fit.site
        evidence = [
            f"In run {side}, {symptom.op} starts from a fitted {self.attribute}. "
            f"In run {OTHER[side]} the estimator has none yet.",
            f"Only run {side} called {earlier.op} at {wording.lines(earlier.stack)}, which left it.",
        ]
        fix = f"Give the call at {wording.line(earlier.stack)} an estimator of its own, as sklearn.base.clone makes."
        return Story(f"the estimator is already fitted in run {side}", evidence, [fix])


@rule(Shape.UNTRACED)
def fitted_in_one_run(symptom: Symptom) -> Iterator[Hypothesis]:
    if not symptom.is_estimator_call:
        return
    for side, operand in symptom.pair.unmatched(Role.INPUT):
        if operand.slot.holds is not Holds.FITTED or operand.source == NO_EVENT:
            continue
        writer = symptom.run(side).event(operand.source)
        if is_estimator_call(writer) and symptom.runs.partner(side, writer.index) is None:
            facts = AlreadyFitted(side, operand.slot.name, writer)
            yield Hypothesis(Cause.STATE_REUSE, Support.OBSERVED, facts, writer.site.stack, operand.slot.name)
            return


RULES = (fitted_in_one_run,)

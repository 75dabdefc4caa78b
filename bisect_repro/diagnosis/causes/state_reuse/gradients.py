"""A gradient still holds the result of an earlier backward pass, in only one run."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from bisect_repro.comparison.roots import Fork
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Phase
from bisect_repro.trace.reader import Reader


class StaleGradient(NamedTuple):
    side: str
    earlier_pass: Event

    def tell(self, symptom: Symptom) -> Story:
        name = symptom.state or "a parameter's gradient"
        where = f"{wording.lines(self.earlier_pass.site.stack)}, in step {self.earlier_pass.step}"
        holds = "still holds the result of an earlier backward pass, and the new one is added to it"
        evidence = [f"In run {self.side}, {name} {holds}.", f"That pass ran at {where}."]
        return Story(f"run {self.side} has stale gradients", evidence, symptom.advice.fix(Topic.STALE_GRADIENTS))


@rule(*AT_A_ROOT)
def stale_gradients(symptom: Symptom) -> Iterator[Hypothesis]:
    fork = symptom.fork
    is_gradient = symptom.state is not None and symptom.state.holds is Holds.GRADIENT
    if fork is None or not (is_gradient or symptom.phase is Phase.BACKWARD):
        return
    # With gradient accumulation both runs add to an earlier pass, and then it takes an extra pass.
    for find in (_earlier_pass_in_gradient, _extra_pass_in_gradient):
        found = [StaleGradient(side, start) for side in "AB" if (start := find(symptom, fork, side))]
        if len(found) == 1:
            origin = found[0].earlier_pass.site.stack
            yield Hypothesis(Cause.STATE_REUSE, Support.OBSERVED, found[0], origin, "gradients")
            return


def _passes_before(run: Reader, event: Event) -> list[Event]:
    """The start of each backward pass in an event's step, up to that event."""
    return [loss for loss in run.events(event.step, Kind.LOSS) if loss.index < event.index]


def _earlier_pass_in_gradient(symptom: Symptom, fork: Fork, side: str) -> Event | None:
    """The start of a backward pass before the current one, if its result is still in the gradient."""
    run = symptom.run(side)
    passes = _passes_before(run, symptom.event_in(side))
    if not passes:
        return None
    candidates = _added_to(run, fork.unpaired[side], since=passes[-1])
    writer = fork.writers[side]
    if writer.site.derived and writer.site.phase is Phase.BACKWARD:
        candidates.insert(0, writer)
    for event in candidates:
        if event.index < passes[-1].index:
            return next(reversed(_passes_before(run, event)), event)
    return None


def _added_to(run: Reader, ops: list[Event], since: Event) -> list[Event]:
    """The earlier writers of the tensors that these ops change in place."""
    in_place = [op for op in ops if op.index > since.index and op.site.writes_in_place()]
    return [run.event(op.operands[0].source) for op in in_place if op.operands[0].source != NO_EVENT]


def _extra_pass_in_gradient(symptom: Symptom, fork: Fork, side: str) -> Event | None:
    """The start of a backward pass that only this run made, and whose result a later pass adds to."""
    backward = [event.index for event in fork.unpaired[side] if event.site.phase is Phase.BACKWARD]
    for start, following in pairwise(_passes_before(symptom.run(side), fork.writers[side])):
        contributes = any(start.index < index < following.index for index in backward)
        if contributes and symptom.is_extra(side, start):
            return start
    return None


RULES = (stale_gradients,)

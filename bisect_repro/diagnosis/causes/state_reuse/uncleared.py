"""One run starts a model call from state that an earlier call left, and the other from none."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.state_reuse.carried import own_way_to_put_back, put_it_back
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import undone_call
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.events import Event, Look
from bisect_repro.trace.reader import Reader


class NotCleared(NamedTuple):
    state: NamedState
    side: str  # the run that has it
    left_by: Event | None

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            f"As this call begins, run {self.side} has values in {self.state}. Run {OTHER[self.side]} has none."
        ]
        if self.left_by:
            where = f"{wording.lines(self.left_by.site.stack)}, in step {self.left_by.step}"
            evidence.append(f"The last call that used it was at {where}.")
        summary = f"run {self.side} starts from state that an earlier call left"
        return Story(summary, evidence, put_it_back(symptom.advice, self.state))


@rule(*AT_A_ROOT)
def state_was_not_cleared(symptom: Symptom) -> Iterator[Hypothesis]:
    state, operands = symptom.state, symptom.operands
    if state is None or operands is None or symptom.op != Look.MODEL:
        return
    holders = [side for side, operand in zip("AB", operands, strict=True) if 0 not in operand.slot.shape]
    if len(holders) != 1:
        return
    side = holders[0]
    left_by = _last_look_at(symptom.run(side), state.name, before=symptom.event_in(side))
    origin = left_by.site.stack if left_by else ()
    clearing = " ".join(own_way_to_put_back(symptom.advice, state))
    remedies = undone_call(symptom.run(OTHER[side]), origin, in_own_words=clearing)
    yield Hypothesis(
        Cause.STATE_REUSE, Support.OBSERVED, NotCleared(state, side, left_by), origin, str(state), remedies
    )


def _last_look_at(run: Reader, name: str, before: Event) -> Event | None:
    """Each call begins with a look at the state that it uses."""
    uses_it = [site.op == Look.MODEL and any(slot.name == name for slot in site.slots) for site in run.sites]
    looks = np.flatnonzero(np.array(uses_it)[run.sites_of_events()[: before.index]])
    return run.event(int(looks[-1])) if len(looks) else None


RULES = (state_was_not_cleared,)

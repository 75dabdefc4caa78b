"""A resumed run's optimizer is set differently from the other run's at the same step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.config.hyperparameters import values_of
from bisect_repro.diagnosis.causes.config.lost_state import how_it_went
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.checkpoints import Loss, overwritten
from bisect_repro.diagnosis.evidence.hyperparameters import changed_hyperparameters
from bisect_repro.diagnosis.evidence.restoring import last_act
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Holds, Setting
from bisect_repro.trace.notes import Act


class ScheduleLost(NamedTuple):
    changes: Sequence[Change]
    loss: Loss | None

    def tell(self, symptom: Symptom) -> Story:
        evidence = values_of(self.changes)
        if self.loss:
            how, fix = how_it_went(symptom, self.loss, f"`{self.loss.held_in}`")
            return Story(f"{self.loss.held_in} is restored and then overwritten", [*evidence, how], [fix])
        evidence.append(f"Run {symptom.resumed} was resumed, and its schedule did not go on from where it had been.")
        optimizer, schedule = (last_act(symptom, act) for act in (Act.OPTIMIZER_LOADED, Act.SCHEDULE_LOADED))
        if optimizer and schedule:
            lines = wording.listing(wording.line(each.stack) for each in (optimizer, schedule))
            evidence.append(f"It does load the optimizer and the scheduler, at {lines}.")
            fix = "Save them after scheduler.step(), and build the same schedule, of the same length, in both runs."
            return Story("the schedule differs after the resume", evidence, [fix])
        fixes = symptom.advice.fix(Topic.RESTORE_SCHEDULE)
        if optimizer:
            evidence.append(f"It loads the optimizer at {wording.line(optimizer.stack)}, and no scheduler.")
            fixes = ["Save and load the scheduler's state_dict() too, or the count that the rate is computed from."]
        return Story("the checkpoint did not restore the schedule", evidence, fixes)


@rule(*AT_A_ROOT)
def schedule_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    changes = changed_hyperparameters(symptom).real if symptom.resumed else []
    if not changes or (symptom.state and symptom.state.holds is Holds.OPTIMIZER):
        return
    losses = (overwritten(symptom, each.name.rpartition(".")[2], repr(_right_value(symptom, each))) for each in changes)
    loss = next(filter(None, losses), None)
    facts, origin = ScheduleLost(changes, loss), loss.at if loss else ()
    yield Hypothesis(
        Cause.CONFIG, Support.OBSERVED, facts, origin, "schedule", sign=Sign.NAMED_SETTING, independent=True
    )


def _right_value(symptom: Symptom, change: Change) -> Setting:
    return change.a if symptom.resumed == "B" else change.b


RULES = (schedule_not_restored,)

"""A resumed run's optimizer is set differently from the other run's at the same step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.config.hyperparameters import values_of
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.hyperparameters import changed_hyperparameters
from bisect_repro.diagnosis.evidence.restoring import acts_of_resuming, last_act
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Holds, Stack
from bisect_repro.trace.notes import Act


class RateOverwritten(NamedTuple):
    changes: Sequence[Change]
    loaded_at: Stack
    built_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        loaded, built = wording.line(self.loaded_at), wording.line(self.built_at)
        how = f"Run {symptom.resumed} loads the right rate at {loaded}. The scheduler built at {built} then resets it."
        fix = f"Build the scheduler before loading the optimizer at {loaded}, and load the scheduler's state after it."
        return Story("the restored learning rate was overwritten", [*values_of(self.changes), how], [fix])


class ScheduleLost(NamedTuple):
    changes: Sequence[Change]

    def tell(self, symptom: Symptom) -> Story:
        evidence = values_of(self.changes)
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
    overwritten = _overwritten(symptom, changes)
    facts: Facts = overwritten or ScheduleLost(changes)
    origin = overwritten.built_at if overwritten else ()
    yield Hypothesis(
        Cause.CONFIG, Support.OBSERVED, facts, origin, "schedule", sign=Sign.NAMED_SETTING, independent=True
    )


def _overwritten(symptom: Symptom, changes: Sequence[Change]) -> RateOverwritten | None:
    """Find a scheduler that was built after the right learning rate was loaded, and so overwrote it."""
    right_values = {change.a if symptom.resumed == "B" else change.b for change in changes}
    loaded = None
    for each in acts_of_resuming(symptom):
        if each.act is Act.OPTIMIZER_LOADED:
            loaded = each
        elif each.act is Act.SCHEDULE_BUILT and loaded and not right_values.isdisjoint(loaded.rates):
            return RateOverwritten(changes, loaded.stack, each.stack)
    return None


RULES = (schedule_not_restored,)

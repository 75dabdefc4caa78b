"""Threads add or write to the same memory in no fixed order."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence.settings import device_of, may_lie_in_kernel
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import cudnn_not_involved
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.remedy import from_recipe
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Stack, Tag
from bisect_repro.trace.facts import Fact

# Racing writes to one element, unlike racing additions, give errors of any size.
INFO = CauseInfo(Cause.ATOMIC_REDUCTION, "a race between threads")


class Race(NamedTuple):
    event: Event
    inner_op: str | None  # the op that races, if the event is a compiled call
    inner_line: Stack

    def tell(self, symptom: Symptom) -> Story:
        on_cpu = device_of(self.event) == "cpu"
        workers = f"{self.event.setting(Fact.THREADS)} threads" if on_cpu else "many GPU threads"
        who = f"It holds {self.inner_op} at {wording.line(self.inner_line)}, which" if self.inner_op else "It"
        race = f"{who} adds or writes from {workers} in no fixed order."
        evidence = [same_inputs(symptom), race, *cudnn_not_involved(symptom)]
        return Story("threads race inside one kernel", evidence, symptom.advice.fix(Topic.RACE, _starter(self.event)))


def _starter(event: Event) -> str | None:
    """The setting that starts the threads, where the adapter has a fix for each."""
    setting = event.setting(Fact.THREADS_FROM)
    return None if setting is None else str(setting)


@rule(*AT_A_ROOT)
def kernel_known_to_race(symptom: Symptom) -> Iterator[Hypothesis]:
    racing = [event for event in symptom.events if Tag.RACING in event.site.tags]
    if not racing or not may_lie_in_kernel(symptom):
        return
    inner = racing[0].setting(Fact.RACING_OP)
    inner_op = None if inner is None else str(inner)
    inner_line = symptom.noted.inner_op(inner_op) if inner_op else ()
    starter = _starter(racing[0])
    recipes = symptom.advice.recipes(Topic.RACE.about(starter) if starter else INFO.name, device_of(racing[0]))
    yield Hypothesis(
        Cause.ATOMIC_REDUCTION,
        Support.CONSISTENT,
        Race(racing[0], inner_op, inner_line),
        origin=inner_line,
        subject=racing[0].site.op,
        remedies=tuple(from_recipe(INFO.name, recipe) for recipe in recipes),
        partial=symptom.shape is not Shape.SAME_INPUTS,
    )


RULES = (kernel_known_to_race,)

"""Work on a GPU runs behind the program, and something used its memory without waiting for it."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import RunBefore
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.remedy import Remedy, rewrite
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import NO_EVENT, Event, Role, Stack
from bisect_repro.trace.facts import Fact


class ReadTooEarly(NamedTuple):
    writer: Event
    on_host: bool

    def tell(self, symptom: Symptom) -> Story:
        written = f"{wording.work(self.writer)} at {wording.lines(self.writer.site.stack)}"
        if self.on_host:
            summary = "the host reads a copy before the GPU has made it"
            how, topic = "copies to the host without blocking", Topic.WAIT_ON_HOST
        else:
            summary = "one stream reads what another is still writing"
            how, topic = "runs on another stream", Topic.WAIT_FOR_STREAM
        evidence = [
            f"{wording.work(symptom.event)} read other values in each run, though {written} had the same to write.",
            f"That {how}, so its result is there only after a wait.",
        ]
        return Story(summary, evidence, symptom.advice.fix(topic))


class SourceOverwritten:
    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            same_inputs(symptom),
            "It copies from the host without blocking, so it reads its source only later.",
        ]
        summary = "the host changes memory that the GPU is still copying"
        return Story(summary, evidence, symptom.advice.fix(Topic.WAIT_FOR_COPY))


@rule(*AT_A_ROOT)
def read_before_it_was_written(symptom: Symptom) -> Iterator[Hypothesis]:
    read = symptom.untraced
    if read is None or read.a.source == NO_EVENT or read.a.slot.role is not Role.INPUT:
        return
    writer, on_host = symptom.run().event(read.a.source), read.a.slot.device == "cpu"
    if _copies_later(writer) if on_host else writer.setting(Fact.STREAM) != symptom.event.setting(Fact.STREAM):
        yield _propose(ReadTooEarly(writer, on_host), writer.site.stack, _wait_before(symptom))


@rule(*AT_A_ROOT)
def source_changed_during_a_copy(symptom: Symptom) -> Iterator[Hypothesis]:
    from_host = any(read.slot.device == "cpu" for read in symptom.event.of_role(Role.INPUT))
    if symptom.shape is Shape.SAME_INPUTS and from_host and _copies_later(symptom.event):
        yield _propose(SourceOverwritten(), (), ())


def _copies_later(event: Event) -> bool:
    return ("non_blocking", "True") in event.site.arguments


def _wait_before(symptom: Symptom) -> tuple[Remedy, ...]:
    recipes = symptom.advice.recipes(Topic.WAIT)
    if not (recipes and symptom.stack):
        return ()
    code, line = recipes[0].paste, wording.line(symptom.stack)
    advice = f"Call {code.splitlines()[-1]} before {line}."
    return (
        rewrite(Cause.CORRUPTION, f"{recipes[0].name} before {line}", RunBefore(symptom.stack[0][:2], code), advice),
    )


def _propose(facts: Facts, origin: Stack, remedies: tuple[Remedy, ...]) -> Hypothesis:
    return Hypothesis(Cause.CORRUPTION, Support.OBSERVED, facts, origin, remedies=remedies)


RULES = (read_before_it_was_written, source_changed_during_a_copy)

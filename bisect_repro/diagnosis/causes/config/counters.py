"""A resumed run has lost a count that is kept in Python, such as that of an average's updates."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.through_python import entry_points
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Role, Stack
from bisect_repro.trace.notes import Count


class CountLost(NamedTuple):
    a: Count
    b: Count

    def tell(self, symptom: Symptom) -> Story:
        values = (
            f"After the first step from the checkpoint, {self.a.name} is {wording.both(self.a.value, self.b.value)}."
        )
        why = f"Run {symptom.resumed} was resumed, and a state dict holds no plain Python number."
        fix = f"Save {self.a.name} in the checkpoint, and load it."
        return Story(f"the checkpoint did not restore {self.a.name}", [*opening(symptom), values, why], [fix])


def _lost_counts(symptom: Symptom) -> list[CountLost]:
    """The counts that fell behind in the resumed run, in the classes whose code decides the symptom."""
    of_a, of_b = _counts_after_resume(symptom, "A"), _counts_after_resume(symptom, "B")
    lines = [frame for stack in entry_points(symptom) for frame in stack]
    lost = []
    for name in sorted(of_a.keys() & of_b.keys()):
        a, b = of_a[name], of_b[name]
        fell_behind = a.value < b.value if symptom.resumed == "A" else b.value < a.value
        if fell_behind and any(line.file == a.file and line.line in a.lines for line in lines):
            lost.append(CountLost(a, b))
    return lost


def _counts_after_resume(symptom: Symptom, side: str) -> dict[str, Count]:
    """One run's counts, one step after the checkpoint."""
    steps_before = 0 if side == symptom.resumed else abs(symptom.runs.offset)
    return symptom.run(side).noted.counts(steps_before + 1)


@rule(*AT_A_ROOT)
def count_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    if not symptom.resumed:
        return
    for facts in _lost_counts(symptom)[:1]:
        yield Hypothesis(Cause.CONFIG, Support.CONSISTENT, facts, subject=facts.a.name, sign=Sign.NAMED_SETTING)


class NumberLost(NamedTuple):
    stack: Stack

    def tell(self, symptom: Symptom) -> Story:
        resumed = f"Run {symptom.resumed} was resumed just before. A state dict holds no plain Python number."
        fix = f"If the value at {wording.line(self.stack)} comes from a counter, save that counter and load it too."
        return Story("a plain number differs after the resume", [*opening(symptom), resumed], [fix])


@rule(Shape.OTHER_ARGUMENT)
def number_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    """Guess at a count that the checkpoint lacks, when a number differs just after a resume.

    A warm-up or an average's decay is often computed from a count, which may be a local variable.
    """
    arguments = symptom.arguments
    if arguments is None or not symptom.just_resumed:
        return
    if arguments.work.differing(Role.SCALAR) and not symptom.by_hand:
        stack = arguments.work.a.site.stack
        subject = arguments.names[0]
        yield Hypothesis(Cause.CONFIG, Support.GUESSED, NumberLost(stack), stack, subject, sign=Sign.PLAIN_NUMBER)


RULES = (count_not_restored, number_not_restored)

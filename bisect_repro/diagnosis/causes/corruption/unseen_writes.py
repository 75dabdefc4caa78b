"""A tensor changed between two reads, and no op wrote to it."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.events import NO_EVENT, Entry, Event, Kind, Operand, Role
from bisect_repro.trace.reader import Reader

_FIX = (
    "Look for a NumPy view, an extension or another thread that writes to it. "
    "If there is none, test the machine's memory."
)


class ChangedUnseen(NamedTuple):
    side: str | None  # None if it changed in both runs
    operand: Operand
    last_touched: Event | None

    def name(self, symptom: Symptom) -> str:
        return str(symptom.state or f"a {wording.tensor_type(self.operand.slot)} tensor")

    def tell(self, symptom: Symptom) -> Story:
        name, run = self.name(symptom), f"run {self.side}" if self.side else "each run"
        evidence = [f"In {run}, {name} changed between two reads, and no op wrote to it."]
        if event := self.last_touched:
            where = f"{wording.lines(event.site.stack)}, in step {event.step}"
            evidence.append(f"It was last touched by {wording.work(event)} at {where}.")
        return Story(f"{name} changed with no op writing to it", evidence, [_FIX])


@rule(*AT_A_ROOT)
def changed_with_no_op(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame a tensor that changed with no op, in one run only or in the model's own state.

    Any other buffer that both runs refill from NumPy is data.
    """
    if symptom.fork:
        changes = [(side, writer) for side, writer in symptom.writers.items() if _is_change(writer)]
        if len(changes) == 1:
            side, change = changes[0]
            yield _propose(symptom, _facts_of(symptom.run(side), change, side))
    elif _is_change(symptom.event) and symptom.state:
        yield _propose(symptom, _facts_of(symptom.run(), symptom.event, None))


def _is_change(event: Event) -> bool:
    return event.site.kind is Kind.ENTRY and event.site.op == Entry.CHANGED


def _facts_of(run: Reader, change: Event, side: str | None) -> ChangedUnseen:
    last_touched = None if change.link == NO_EVENT else run.event(change.link)
    return ChangedUnseen(side, change.operands[0], last_touched)


@rule(*AT_A_ROOT)
def unlike_what_was_written(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame a tensor that, in one run, is not what its last writer left.

    A digest from a device cannot be checked as the run goes, so there the change shows only now.
    """
    read = symptom.untraced
    if read is None or not read.a.slot.digest or not symptom.has_ops:
        return
    if NO_EVENT in (read.a.source, read.b.source):
        return
    changed = []
    for side, operand in zip("AB", read, strict=True):
        writer = symptom.run(side).event(operand.source)
        if all(written.digest != operand.digest for written in writer.of_role(Role.OUTPUT)):
            changed.append(ChangedUnseen(side, operand, writer))
    if len(changed) == 1:
        yield _propose(symptom, changed[0])


def _propose(symptom: Symptom, facts: ChangedUnseen) -> Hypothesis:
    origin = facts.last_touched.site.stack if facts.last_touched else ()
    return Hypothesis(Cause.CORRUPTION, Support.OBSERVED, facts, origin, facts.name(symptom))


RULES = (changed_with_no_op, unlike_what_was_written)

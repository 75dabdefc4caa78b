"""An op reads memory that was allocated and never, or only partly, written."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence.settings import device_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import Remedy, ZerosAt
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Note, Operand, Role, Tag
from bisect_repro.trace.reader import Reader

INFO = CauseInfo(Cause.UNINITIALIZED, "uninitialised memory")
_MAX_WRITERS = 100_000


class UnwrittenRead(NamedTuple):
    reader: Event
    operand: Operand
    allocation: Event | None
    partly_written: bool

    def tell(self, symptom: Symptom) -> Story:
        how = "was only partly" if self.partly_written else "was never"
        tensor = wording.tensor_type(self.operand.slot)
        evidence = [f"{wording.work(self.reader)} read a {tensor} tensor that {how} written."]
        fix = symptom.advice.fix(Topic.UNINITIALIZED)
        if self.allocation and _enlarges(self.allocation):
            site = self.allocation.site
            enlarged = f"{site.op} made it larger at {wording.lines(site.stack)}."
            evidence.append(f"{enlarged} The new elements hold whatever the memory held before.")
            fix = [f"Fill the new elements after {wording.line(site.stack)}, for example with zeros."]
        elif self.allocation:
            site = self.allocation.site
            allocated = f"{site.op} allocated it at {wording.lines(site.stack)}."
            evidence.append(f"{allocated} It holds whatever the memory held before.")
        if device_of(self.reader) != "cpu":
            evidence.append("A custom kernel could have filled it without being observed.")
        return Story("memory is read before it is written", evidence, fix)


@rule(*AT_A_ROOT)
def reads_unwritten_memory(symptom: Symptom) -> Iterator[Hypothesis]:
    readers = [*zip("AB", symptom.events, strict=True), *symptom.unpaired_work]
    for side, reader in readers:
        if operand := _unwritten_input(reader):
            allocation, partly_written = _find_allocation(symptom.run(side), operand)
            yield _propose(symptom, UnwrittenRead(reader, operand, allocation, partly_written))
            return


def _unwritten_input(event: Event) -> Operand | None:
    if event.site.kind is not Kind.OP or Tag.VIEW in event.site.tags:
        return None
    return next((read for read in event.of_role(Role.INPUT) if read.slot.note is Note.UNWRITTEN), None)


def _find_allocation(run: Reader, operand: Operand) -> tuple[Event | None, bool]:
    """The op that allocated a tensor, and whether anything has written to it since."""
    partly_written = False
    for _ in range(_MAX_WRITERS):
        if operand.source == NO_EVENT:
            break
        writer = run.event(operand.source)
        tags = writer.site.tags
        inputs = [read for read in writer.of_role(Role.INPUT) if read.source != NO_EVENT]
        if Tag.ALLOCATION in tags or not inputs:
            return writer, partly_written
        if _enlarges(writer):
            return writer, partly_written or 0 not in inputs[0].slot.shape
        copies_it_whole = Tag.COPY in tags and Tag.PARTIAL not in tags
        if Tag.VIEW not in tags and not copies_it_whole:
            partly_written = True
        operand = inputs[0]
    return None, partly_written


def _enlarges(event: Event) -> bool:
    """Whether an op that only changes a shape has made unwritten memory out of a tensor that had none."""
    if Tag.VIEW not in event.site.tags:
        return False
    roles = {operand.slot.role for operand in event.operands if operand.slot.note is Note.UNWRITTEN}
    return roles == {Role.OUTPUT}


def _propose(symptom: Symptom, read: UnwrittenRead) -> Hypothesis:
    origin = read.allocation.site.stack if read.allocation else ()
    remedies = []
    if stack := origin or symptom.stack:
        name = f"zeros in the memory allocated at {wording.line(stack)}"
        remedies.append(Remedy(Cause.UNINITIALIZED, name, ZerosAt(stack[0][:2])))
    on_device = device_of(read.reader) != "cpu"
    return Hypothesis(Cause.UNINITIALIZED, Support.OBSERVED, read, origin, remedies=tuple(remedies), partial=on_device)


RULES = (reads_unwritten_memory,)

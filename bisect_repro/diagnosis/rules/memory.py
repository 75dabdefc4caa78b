"""Memory that was read before it was written, or that changed with no op."""

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.influences import device_of
from bisect_repro.trace.events import NO_EVENT, Entry, Event, Kind, Note, Operand, Role, Tag
from bisect_repro.trace.reader import Reader

_MAX_CHAIN = 100_000


def uninitialized(case: Case) -> Explanation | None:
    if case.pair.kind is not Kind.OP and not case.fork:
        return None
    readers = [("A", case.pair.a), ("B", case.pair.b), *(case.fork.events() if case.fork else ())]
    for side, event in readers:
        for operand in event.of_role(Role.INPUT):
            if operand.slot.note is Note.UNWRITTEN and Tag.VIEW not in event.site.tags and event.site.kind is Kind.OP:
                return _explain_read(case, case.runs.side(side), event, operand)
    return None


def _explain_read(case: Case, run: Reader, event: Event, operand: Operand) -> Explanation:
    allocation, partly = _allocation(run, operand)
    stack = allocation.site.stack if allocation else ()
    evidence = [
        (
            f"{wording.work(event)} read a {wording.tensor_type(operand.slot)} "
            f"tensor that {'was only partly' if partly else 'was never'} written."
        )
    ]
    if allocation:
        evidence.append(
            f"{allocation.site.op} allocated it at {wording.lines(stack)}. It holds whatever the memory held before."
        )
    off_host = device_of(event) != "cpu"
    if off_host:
        evidence.append("A custom kernel could have filled it without being observed.")
    return Explanation(
        Cause.UNINITIALIZED,
        "memory is read before it is written",
        evidence,
        case.fix("uninitialized"),
        stack,
        uncertain=off_host,
    )


def _allocation(run: Reader, operand: Operand) -> tuple[Event | None, bool]:
    partly = False
    for _ in range(_MAX_CHAIN):
        if operand.source == NO_EVENT:
            break
        event = run.event(operand.source)
        inputs = [read for read in event.of_role(Role.INPUT) if read.source != NO_EVENT]
        if Tag.ALLOCATION in event.site.tags or not inputs:
            return event, partly
        partly |= Tag.VIEW not in event.site.tags and (
            Tag.PARTIAL in event.site.tags or Tag.COPY not in event.site.tags
        )
        operand = inputs[0]
    return None, partly


def corruption(case: Case) -> Explanation | None:
    """Only in one run: a buffer that both runs refill from NumPy is data."""
    writers = case.fork.writers.items() if case.fork else ()
    changed = [
        (side, event) for side, event in writers if event.site.kind is Kind.ENTRY and event.site.op == Entry.CHANGED
    ]
    if stale := _unlike_what_was_written(case):
        return stale
    if case.pair.a.site.op == Entry.CHANGED and case.state and not case.fork:
        changed, who = [("A", case.pair.a)], "each run"
    elif len(changed) == 1:
        who = f"run {changed[0][0]}"
    else:
        return None
    side, event = changed[0]
    touched = case.runs.side(side).event(event.link) if event.link != NO_EVENT else None
    return _explain_change(case, who, event.operands[0], touched)


def _unlike_what_was_written(case: Case) -> Explanation | None:
    """Digests from a device cannot be checked as the run goes, so the change shows only now."""
    read = case.root.untraced
    if read is None or not read.a.slot.digest or not case.runs.traced or NO_EVENT in (read.a.source, read.b.source):
        return None
    writers = {side: case.runs.side(side).event(operand.source) for side, operand in zip("AB", read, strict=True)}
    changed = [
        side
        for side, operand in zip("AB", read, strict=True)
        if all(written.digest != operand.digest for written in writers[side].of_role(Role.OUTPUT))
    ]
    return _explain_change(case, f"run {changed[0]}", read.a, writers[changed[0]]) if len(changed) == 1 else None


def _explain_change(case: Case, who: str, operand: Operand, touched: Event | None) -> Explanation:
    what = str(case.state) if case.state else f"a {wording.tensor_type(operand.slot)} tensor"
    evidence = [f"In {who}, {what} changed between two reads, and no op wrote to it."]
    if touched:
        evidence.append(
            f"It was last touched by {wording.work(touched)} at "
            f"{wording.lines(touched.site.stack)}, in step {touched.step}."
        )
    fix = [
        (
            "Look for a NumPy view, an extension or another thread that writes to it. "
            "If there is none, test the machine's memory."
        )
    ]
    origin = touched.site.stack if touched else ()
    return Explanation(
        Cause.CORRUPTION, f"{what} changed with no op writing to it", evidence, fix, origin, subject=what
    )

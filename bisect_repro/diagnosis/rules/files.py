"""A file that one run leaves and the next one reads. Only `check` notes which files a run reads."""

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, link_between
from bisect_repro.trace.definitions import decode_stack

# What a file's contents can pass for. A cache that holds the right values explains no draw and no race.
_LOOK_ALIKES = (Cause.DATA, Cause.CONFIG, Cause.CONTROL_FLOW, Cause.STATE_REUSE)


def left_by_earlier_run(case: Case, explanation: Explanation) -> Explanation | None:
    if explanation.cause not in _LOOK_ALIKES:
        return None
    target = explanation.origin or case.pair.a.site.stack
    reads = [(str(note["path"]), decode_stack(note["stack"])) for note in case.runs.b.notes("leftover file")]
    links = [(link_between(case.runs.b, stack, target), path, stack) for path, stack in reads]
    link, path, stack = max(links, default=(Link.NONE, "", ()))
    if link is Link.NONE and not (reads and case.inheritance):
        return None
    evidence = [f"Run B read {path} at {wording.lines(stack)}, and an earlier run wrote it.", *explanation.evidence]
    fix = [f"Remove {path} before each run, or give each run a folder of its own."]
    alternatives: list[Cause] = (
        [] if link >= Link.REACHES or explanation.cause is Cause.STATE_REUSE else [explanation.cause]
    )
    return Explanation(
        Cause.STATE_REUSE,
        f"one run reads the {path} that another left",
        evidence,
        fix,
        stack,
        alternatives,
        subject=path,
    )

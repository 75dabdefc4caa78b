"""A result that differs outside the steps chosen with --steps, where nothing shows how it came to."""

from dataclasses import replace

from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Confidence, Finding


def outside_the_window(runs: Runs, findings: list[Finding]) -> list[Finding]:
    """Replace the findings with one that names no cause, if the first lies in a step that was not recorded."""
    first = findings[0]
    if runs.a.wants_step(first.step) and runs.b.wants_step(first.step - runs.offset):
        return findings
    what = first.difference["tensor"] if first.difference else "a result"
    unexplained = replace(
        first,
        cause=Cause.UNEXPLAINED,
        confidence=Confidence.POSSIBLE,
        summary="the difference began in a step that was not recorded",
        evidence=[f"The recorded steps before it agree, but at step {first.step} {what} differs."],
        fix=["Capture both runs with --level steps and without --steps, to find the step at which they part."],
        origin=(),
        alternatives=[],
        subject="",
        suspects=[],
        remedies=(),
        settings=(),
        inside_one_op=False,
    )
    return [unexplained]

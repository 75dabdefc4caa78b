"""Proves that a run depends on files that an earlier one wrote."""

import os
from collections.abc import Sequence
from dataclasses import replace

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.remedy import Remedy, StartClean
from bisect_repro.experiments.trials import Trial
from bisect_repro.trace.notes import LeftoverFile

START_AFRESH = "Give each run a folder of its own, or start each from the same files."


def blame_leftovers(trial: Trial, written: Sequence[str], *, repeats: bool) -> tuple[Finding, Remedy]:
    """The finding and the remedy for a run that depends on the files that another left.

    In the trial, a run differed from the one whose files it started on, though runs from the same files agree.
    `written` are those files, which only the runs' view held. Unless that `repeats`, a rare difference of another
    kind could have done the same.
    """
    finding = trial.finding
    assert finding is not None
    with trial.readers(finding.rank) as (a, b):
        read = b.noted.files_left_by(a.noted)
    paths = [file.path for file in read] or list(written)
    is_known_which = bool(read) or len(paths) == 1
    if finding.cause is not Cause.STATE_REUSE:
        finding = _as_effect_of_files(finding, read, wording.listing(paths), is_known_which)
    fix = START_AFRESH
    # No run was tried without a file that the user already had, and it may hold weeks of training.
    if is_known_which and not any(map(os.path.lexists, paths)):
        fix = f"Remove {wording.listing(paths)} before each run, or give each run a folder of its own."
    shown = "Runs that start from the same files agree, and one that starts from what another left does not."
    finding = replace(
        finding,
        cause=Cause.STATE_REUSE,
        confidence=Confidence.PROVEN if repeats else Confidence.POSSIBLE,
        alternatives=[],
        evidence=[*finding.evidence, shown],
        fix=[fix],
    )
    return finding, Remedy(Cause.STATE_REUSE, "the same files at each start", StartClean(fix))


def _as_effect_of_files(finding: Finding, read: list[LeftoverFile], files: str, is_known_which: bool) -> Finding:
    """Retell a finding of another cause as what the leftover files led to."""
    how = [f"Run B reads {file.path} at {wording.lines(file.stack)}, and run A wrote it." for file in read[:3]]
    evidence = [*(how or [f"Run A left {files}."]), f"As a result, {finding.summary}:", *finding.evidence[:2]]
    summary = "a run depends on a file that an earlier one left"
    if is_known_which:
        summary = f"a run depends on {files}, which an earlier one left"
    origin = read[0].stack if read else finding.origin
    return replace(
        finding, summary=summary, evidence=evidence, origin=origin, origin_library=None, subject=files, suspects=[]
    )

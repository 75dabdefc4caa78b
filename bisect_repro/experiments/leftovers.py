"""Proves that a run depends on files that an earlier one wrote."""

import os
from collections.abc import Sequence
from dataclasses import replace

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.remedy import Remedy, StartClean
from bisect_repro.experiments.trials import Trial

START_AFRESH = "Give each run a folder of its own, or start each from the same files."


def blame_leftovers(trial: Trial, written: Sequence[str], *, repeats: bool) -> tuple[Finding, Remedy]:
    """The finding and the remedy for a run that depends on the files that another left.

    In the trial, a run differed from the one whose files it started on, though runs from the same files agree.

    `written` are those files, which have been put back since. Unless that `repeats`, a rare difference of another kind
    could have done the same.
    """
    finding = trial.finding
    assert finding is not None
    with trial.readers(finding.rank) as (a, b):
        read = b.noted.files_left_by(a.noted)
    paths = [file.path for file in read] or list(written)
    files = wording.listing(paths)
    is_known_which = bool(read) or len(paths) == 1
    # No run was tried without a file that the user already had, and it may hold weeks of training.
    can_be_removed = is_known_which and not any(map(os.path.lexists, paths))
    fix = f"Remove {files} before each run, or give each run a folder of its own." if can_be_removed else START_AFRESH
    if finding.cause is Cause.STATE_REUSE:
        evidence = finding.evidence
    else:
        how = [f"Run B reads {file.path} at {wording.lines(file.stack)}, and run A wrote it." for file in read[:3]]
        evidence = [*(how or [f"Run A left {files}."]), f"As a result, {finding.summary}:", *finding.evidence[:2]]
        origin = read[0].stack if read else finding.origin
        summary = f"a run depends on {files}, which an earlier one left"
        summary = summary if is_known_which else "a run depends on a file that an earlier one left"
        finding = replace(finding, summary=summary, origin=origin, origin_library=None, subject=files, suspects=[])
    shown = "Runs that start from the same files agree, and one that starts from what another left does not."
    finding = replace(
        finding,
        cause=Cause.STATE_REUSE,
        confidence=Confidence.PROVEN if repeats else Confidence.POSSIBLE,
        alternatives=[],
        evidence=[*evidence, shown],
        fix=[fix],
    )
    return finding, Remedy(Cause.STATE_REUSE, "the same files at each start", StartClean(fix))

"""Proves that a run depends on files that an earlier one wrote."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import Remedy, StartClean
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.experiments.trials import Trial
from bisect_repro.trace.notes import LeftoverFile

START_AFRESH = "Give each run a folder of its own, or start each from the same files."


class EffectOfFiles(NamedTuple):
    """A difference of another cause, as what the leftover files led to."""

    effect: Facts
    read: list[LeftoverFile]
    files: str
    is_known_which: bool

    def tell(self, symptom: Symptom) -> Story:
        effect = self.effect.tell(symptom)
        how = [f"Run B reads {file.path} at {wording.lines(file.stack)}, and run A wrote it." for file in self.read[:3]]
        evidence = [*(how or [f"Run A left {self.files}."]), f"As a result, {effect.summary}:", *effect.evidence[:2]]
        if self.is_known_which:
            return Story(f"a run depends on {self.files}, which an earlier one left", evidence)
        return Story("a run depends on a file that an earlier one left", evidence)


def blame_leftovers(trial: Trial, written: Sequence[str], *, repeats: bool) -> tuple[Finding, Remedy]:
    """The finding and the remedy for a run that depends on the files that another left.

    In the trial, a run differed from the one whose files it started on, though runs from the same files agree.
    `written` are those files, which only the runs' view held. Unless that `repeats`, a rare difference of another
    kind could have done the same.
    """
    finding = trial.finding
    assert finding is not None
    symptom = case_of(finding).symptom
    read = symptom.run("B").noted.files_left_by(symptom.noted)
    paths = [file.path for file in read] or list(written)
    is_known_which = bool(read) or len(paths) == 1
    case = case_of(finding)
    hypothesis = case.best
    if finding.cause is not Cause.STATE_REUSE:
        facts = EffectOfFiles(hypothesis.facts, read, wording.listing(paths), is_known_which)
        origin = read[0].stack if read else hypothesis.origin
        hypothesis = Hypothesis(
            Cause.STATE_REUSE, Support.TESTED, facts, origin, facts.files, shown_at=hypothesis.shown_at
        )
    tested = replace(hypothesis, support=Support.TESTED, partial=not repeats, also_fits=())
    finding = revised(finding, case.with_hypothesis(tested))
    fix = START_AFRESH
    # No run was tried without a file that the user already had, and it may hold weeks of training.
    if is_known_which and not any(map(os.path.lexists, paths)):
        fix = f"Remove {wording.listing(paths)} before each run, or give each run a folder of its own."
    shown = "Runs that start from the same files agree, and one that starts from what another left does not."
    finding = replace(finding.saying(shown), fix=[fix])
    return finding, Remedy(Cause.STATE_REUSE, "the same files at each start", StartClean(fix))

"""Diagnoses a finding again, once experiments have shown which remedies help."""

from bisect_repro.analysis.lining_up import line_up
from bisect_repro.analysis.outcome import root_of
from bisect_repro.comparison.scan import Scanner
from bisect_repro.diagnosis.decide import decide
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.remedy import Tested
from bisect_repro.trace.reader import Reader


def rethink(a: Reader, b: Reader, offset: int, finding: Finding, tested: Tested) -> Finding:
    """Decide a finding again in the light of experiments. It comes back as it is if its cause still leads."""
    runs, inheritance = line_up(a, b, offset, None)
    scan = Scanner(runs).run()
    symptom = observe(runs, scan, root_of(runs, scan, finding), inheritance)
    before, after = decide(symptom), decide(symptom, tested=tested)
    if (before.best.cause, before.best.subject, before.best.origin, before.alternatives) == (
        after.best.cause,
        after.best.subject,
        after.best.origin,
        after.alternatives,
    ):
        return finding
    return describe(symptom, after, finding.loss_step)

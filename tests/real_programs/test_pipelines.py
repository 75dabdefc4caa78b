"""Faults that start outside the model, on real libraries: in a thread, a process or a library.

The two that resume from a checkpoint are recipes of docs/guide.md, and run with its others.
"""

from pathlib import Path

import pytest
from support import capture, evidence, sources

import bisect_repro

PIPELINES = Path(__file__).resolve().parent / "pipelines"
# Without tests/quick_start on the path, garbage is collected as usual.
AS_FOR_A_USER = {"PYTHONPATH": "", "NO_ALBUMENTATIONS_UPDATE": "1"}


@pytest.mark.parametrize(
    ("name", "cause", "says", "fix"),
    [
        ("augmented_under_hydra", "rng", "inside albumentations", "Give albumentations a seed"),
        ("folds_in_threads", "rng", "thread 3 of 3", "Pass the same seed"),
        ("second_stage", "rng", "training process 2 of 2", "Pass random_state=0 to RandomForestClassifier"),
    ],
)
def test_the_fault_is_named_with_its_line_and_fix(name, cause, says, fix):
    for side in "ab":
        capture(f"{side}.h5", PIPELINES / f"{name}.py", env=AS_FOR_A_USER)
    report = bisect_repro.compare("a.h5", "b.h5")
    finding = report.findings[0]
    assert finding.cause == cause, str(report)
    assert "# fault" in sources(finding), str(report)
    assert says in evidence(finding), str(report)
    assert finding.fix[0].startswith(fix), str(report)

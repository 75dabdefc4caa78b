"""The capture file: what plain h5py can read, and that old ones still open."""

import re
import shutil
import sys

import h5py
import numpy as np
import pytest
from support import FIXTURES, ROOT, capture, fit, run, script

import bisect_repro
from bisect_repro.trace.layout import FORMAT_VERSION

pytestmark = pytest.mark.quick


def test_the_documented_h5py_lines_read_a_tensor(record):
    shutil.copy(record(fit), "a.h5")
    code, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing/format.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    with h5py.File("a.h5"), bisect_repro.load("a.h5") as trace:  # both can have it open at once
        assert np.array_equal(names["tensor"], trace.activation(0, "0"))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_capture_of_every_format_version_opens_whole(version):
    a, b = (FIXTURES / "captures" / f"format{version}-{side}.h5" for side in "ab")
    (finding,) = bisect_repro.compare(a, b).findings
    assert (finding.cause, finding.step, finding.op, finding.module) == ("rng", 2, "aten.bernoulli_", "2")
    assert finding.origin[0].source.startswith('print("sample"')
    assert (finding.difference["differing"], finding.difference["size"]) == (57, 384)
    with bisect_repro.load(a) as trace:
        assert (trace.steps, trace.environment["torch"]) == ([0, 1, 2, 3, 4, 5], "2.13.0+cpu")
        assert np.array_equal(trace.activation(1, "1"), trace.activation(1, "0").clip(0))
        assert trace.parameter_gradient(1, "3.weight").shape == (3, 24)


def test_the_digest_of_a_step_does_not_depend_on_when_commits_fell(record, monkeypatch):
    usual = record(fit)
    monkeypatch.setattr("bisect_repro.recording.core.commits._MAX_PENDING_EVENTS", 3)
    eager = record(fit)
    with h5py.File(usual) as a, h5py.File(eager) as b:
        assert len(b["commits"]) > len(a["commits"])
        assert dict(a["steps"]["step", "digest"].tolist()) == dict(b["steps"]["step", "digest"].tolist())


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("", "", 0), ("weights.sum()", "weights.sum() + 1", 1), ("weights.max()", "weights.min()", 1)],
)
def test_stored_output_and_statements_compare_with_a_new_run(old, new, status):
    """The program only adds and halves, so its bits are the same on every machine."""
    stored = FIXTURES / "captures"
    program = script((stored / "with-output.py").read_text().replace(old, new))
    capture("new.h5", sys.executable, program, options=["--lines"])
    compared = run("compare", stored / "with-output.h5", "new.h5")
    verified = run("verify", stored / "with-output-baseline.h5", "--", sys.executable, program)
    for done in (compared, verified):
        assert done.returncode == status
        assert new in done.stdout

"""The capture file: what plain h5py can read, and what a damaged one does."""

import re
import shutil

import h5py
import numpy as np
from support import ROOT, fit

import bisect_repro


def test_the_documented_h5py_lines_read_a_tensor(record):
    shutil.copy(record(fit), "a.h5")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    with h5py.File("a.h5"), bisect_repro.load("a.h5") as trace:  # both can have it open at once
        assert np.array_equal(names["tensor"], trace.activation(0, "0"))


def test_the_digest_of_a_step_does_not_depend_on_when_commits_fell(record, monkeypatch):
    usual = record(fit)
    monkeypatch.setattr("bisect_repro.recording.recorder.MAX_PENDING_EVENTS", 3)
    eager = record(fit)
    with h5py.File(usual) as a, h5py.File(eager) as b:
        assert len(b["commits"]) > len(a["commits"])
        assert dict(a["steps"]["step", "digest"].tolist()) == dict(b["steps"]["step", "digest"].tolist())

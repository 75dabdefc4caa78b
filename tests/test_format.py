"""The capture file: what plain h5py can read, and what a damaged one does."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import ROOT, fit

import bisect_repro
from bisect_repro.errors import CaptureFileError, UsageError


def test_the_documented_h5py_lines_read_a_tensor(record):
    shutil.copy(record(fit), "a.h5")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    with bisect_repro.load("a.h5") as trace:
        assert np.array_equal(names["tensor"], trace.activation(0, "0"))


def damage_truncated(path):
    path.write_bytes(path.read_bytes()[:100_000])


def damage_digest(path):
    with h5py.File(path, "r+") as file:
        row = file["operands"][0]
        row["digest"] ^= 1
        file["operands"][0] = row


def damage_version(path):
    with h5py.File(path, "r+") as file:
        del file["format"]
        file["format"] = np.frombuffer(b"bisect-repro 99", np.uint8)


def damage_link(path):
    with h5py.File(path, "r+") as file:
        del file["heap"]
        file["heap"] = h5py.ExternalLink("other.h5", "heap")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: h5py.File(path, "w").close(), "not a bisect-repro capture"),
        (lambda path: (path.unlink(), path.mkdir()), "is a folder"),
        (damage_truncated, "truncated"),
        (damage_digest, "fails its checksum"),
        (damage_version, "Upgrade bisect-repro"),
        (damage_link, "is a link"),
    ],
)
def test_a_bad_file_is_refused_by_name(record, damage, message):
    good = record(fit, 2)
    bad = Path(shutil.copy(good, "bad.h5"))
    damage(bad)
    with pytest.raises(CaptureFileError, match=f"bad.h5.*{message}"):
        bisect_repro.compare(good, bad)


def test_the_same_file_twice(record):
    path = record(fit, 1)
    with pytest.raises(UsageError, match="same file"):
        bisect_repro.compare(path, path)


def test_the_digest_of_a_step_does_not_depend_on_when_commits_fell(record, monkeypatch):
    usual = record(fit)
    monkeypatch.setattr("bisect_repro.recording.recorder.MAX_PENDING_EVENTS", 3)
    eager = record(fit)
    with h5py.File(usual) as a, h5py.File(eager) as b:
        assert len(b["commits"]) > len(a["commits"])
        assert dict(a["steps"]["step", "digest"].tolist()) == dict(b["steps"]["step", "digest"].tolist())

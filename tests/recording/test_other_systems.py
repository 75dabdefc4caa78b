"""Clusters, and systems that cannot record."""

import os
import platform
import sys

import pytest
import typer.testing
from support import fit

import bisect_repro
from bisect_repro.cli.main import app
from bisect_repro.errors import UsageError
from bisect_repro.plan import process_name
from bisect_repro.trace import journal

pytestmark = pytest.mark.quick


def test_processes_with_one_id_on_two_nodes_have_two_names(monkeypatch):
    names = set()
    for node in ("node1", "node2"):
        monkeypatch.setattr(platform, "node", lambda node=node: node)
        names.add(process_name())
    assert len(names) == 2
    assert all(name.endswith(f"-{os.getpid()}") and "node" not in name for name in names)


@pytest.mark.parametrize(("seconds", "syncs"), [(0, True), (3600, False)])
def test_commits_reach_the_disk_from_time_to_time(record, monkeypatch, seconds, syncs):
    synced = []
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_SYNCS", seconds)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    path = record(fit)
    assert (path.stat().st_ino in synced) == syncs


def test_windows_is_refused_before_anything_runs(monkeypatch):
    monkeypatch.setattr("bisect_repro.outputs.sys", type("Windows", (), {"platform": "win32"}))
    for words in (["capture", "-o", "a.h5"], ["check"]):
        error = typer.testing.CliRunner().invoke(app, [*words, "--", sys.executable, "-V"]).exception
        assert (type(error), "WSL" in str(error)) == (UsageError, True)
    with pytest.raises(UsageError, match="WSL"), bisect_repro.capture("a.h5"):
        pass
    assert os.listdir() == []

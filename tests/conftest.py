import gc
import itertools
import os
import sys
from pathlib import Path

import pytest

import bisect_repro

# Idle threads spin, which slows the other worker. A test that needs threads sets their number itself.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "quick_start")
pytest.register_assert_rewrite("support", "report_support", "kills", "faults", "bystanders", "capture_damage")


@pytest.hookimpl(tryfirst=True)  # before the marks select
def pytest_collection_modifyitems(items):
    slow = tuple(f"tests/{line}" for line in Path(__file__).with_name("slow.txt").read_text().splitlines()[1:])
    for item in items:
        if item.nodeid.startswith(slow):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    # Each capture searches the heap for its model. This keeps the libraries, which some tests import late, out of that
    # search and out of every later collection.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("stand_in"):
        from support import require_stand_in  # not at the top, where torch would load before the settings above

        require_stand_in()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("BISECT_REPRO_DEBUG", "1")
    monkeypatch.setenv("COLUMNS", "100")  # reports wrap to the terminal that runs the tests otherwise


@pytest.fixture
def record(tmp_path):
    """Capture one call of a function in this process, and return the file."""
    numbers = itertools.count()

    def record(function, *args, **options):
        path = tmp_path / f"run{next(numbers)}.h5"
        with bisect_repro.capture(path, **options):
            function(*args)
        return path

    return record


@pytest.fixture
def contrast(record):
    """Compare `train(False)` with `train(True)`."""

    def contrast(train, *, compare=None, **options):
        paths = [record(train, faulty, **options) for faulty in (False, True)]
        return bisect_repro.compare(*paths, **(compare or {}))

    return contrast


@pytest.fixture(params=["this Python", "another Python"])
def python(request):
    if request.param == "this Python":
        return sys.executable
    other = os.environ.get("OTHER_PYTHON")
    if not other:
        reason = "set OTHER_PYTHON to a Python 3.12 or later that has bisect-repro and coverage"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return other

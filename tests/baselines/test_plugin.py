"""The pytest plugin, in suites of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT, capture, script

IN_NUMPY = """
    import numpy as np
    import pytest

    @pytest.mark.xdist_group("one")
    @pytest.mark.parametrize("name", ["a", "A", "x/y"])
    def test_scaled(repro_baseline, name, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        with repro_baseline() as run:
            run.record("values", np.linspace(0, 1, 50) * ord(name[0]) * 1.0)

    class TestTwoBlocks:
        def test_named(self, repro_baseline):
            for name in ("first", "second"):
                with repro_baseline(name) as run:
                    run.record("values", np.ones(3) * len(name))
"""


def pytest_run(*options, program=None):
    program = [program] if program else [sys.executable, "-m", "pytest"]
    done = subprocess.run([*program, "-q", "-p", "no:cacheprovider", *options], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def baselines():
    return {path.name: path.read_bytes() for path in Path("baselines").rglob("*.h5")}


def test_the_example_in_the_docs_fails_at_a_changed_epsilon():
    page = (ROOT / "docs/verify.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(import torch[^`]*repro_baseline[^`]*)```", page)
    script(example, "test_model.py")
    status, output = pytest_run("--repro-update")
    assert status == 0 and "wrote baselines/test_model/test_training.h5" in output, output

    edited = "# A comment.\n" + example.replace("eps=1e-5", "eps=1e-3")
    line = 1 + edited[: edited.index("eps=1e-3")].count("\n")
    script(edited, "test_model.py")
    status, output = pytest_run()
    assert status == 1 and f"`eps` is 1e-3 at test_model.py:{line}" in output, output
    assert "run pytest with --repro-update" in output and "contextlib" not in output


def test_under_xdist_the_baselines_are_those_of_a_plain_run():
    script(IN_NUMPY, "test_it.py")
    status, output = pytest_run("--repro-update", "-n", "2", "--dist", "loadgroup")
    assert (status, output.count("wrote baselines/test_it/")) == (0, 5), output
    written = baselines()
    assert len({name.lower() for name in written}) == 5

    for path in Path("baselines").rglob("*.h5"):
        path.unlink()
    assert pytest_run("--repro-update", program=Path(sys.executable).with_name("pytest"))[0] == 0
    assert baselines() == written

    script(
        "    # A comment, which moves the test that passes.\n" + IN_NUMPY.replace("1.0", "(1 + 1e-13)"), "test_it.py"
    )
    status, output = pytest_run("-n", "2")
    assert "3 failed, 1 passed" in output and "Runs diverge" in output, output
    assert pytest_run("--repro-tolerant")[0] == 0


def test_nothing_passes_unseen():
    script(
        """
        import numpy as np

        def test_with_no_baseline(repro_baseline):
            with repro_baseline() as run:
                run.record("values", np.ones(3))

        def test_with_no_with(repro_baseline):
            repro_baseline()

        def test_with_its_own_failure(repro_baseline):
            with repro_baseline() as run:
                run.record("values", np.ones(3))
                assert 1 + 1 == 3

        def test_with_two_blocks_of_one_name(repro_baseline):
            for size in (3, 4):
                with repro_baseline() as run:
                    run.record("values", np.ones(size))
        """,
        "test_it.py",
    )
    _, output = pytest_run("-k", "no_baseline or no_with")
    assert "There is no baseline at baselines/test_it/test_with_no_baseline.h5" in output
    assert "verifies nothing by itself" in output
    _, output = pytest_run("--repro-update", "-k", "own_failure or two_blocks")
    assert ">           assert 1 + 1 == 3" in output and "Give each a name of its own" in output, output
    assert "test_with_its_own_failure.h5" not in baselines()


def test_a_suite_that_does_not_use_it_imports_nothing_for_it():
    script(
        """
        import sys

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("bisect_repro.pytest_plugin")
            assert not {"numpy", "h5py", "msgspec", "torch", "typer", "xxhash"} & sys.modules.keys()
            assert len([name for name in sys.modules if name.startswith("bisect_repro")]) == 4
        """,
        "test_it.py",
    )
    command = [sys.executable, "-m", "pytest", "-p", "bisect_repro.pytest_plugin"]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # other plugins import what they like
    done = subprocess.run(command, capture_output=True, text=True, env=alone)
    assert done.returncode == 0, done.stdout


def test_pytest_can_still_be_captured_with_warnings_as_errors():
    test = "import bisect_repro\ndef test_it():\n    with bisect_repro.capture() as run:\n        run.record('x', 1.0)"
    capture("a.h5", sys.executable, "-m", "pytest", "-W", "error", script(test, "test_it.py"))

"""Results of whole commands: further training processes, global variables, and captures of the first format."""

import sys
from pathlib import Path

import pytest
from support import FIXTURES, capture, compare_json, script

TWO_STAGES = """
    import os, subprocess, sys
    if len(sys.argv) == 1:
        for stage in os.environ["STAGES"].split():
            subprocess.run([sys.executable, __file__, stage], check=True)
    else:
        import numpy as np, bisect_repro
        with bisect_repro.capture() as run:
            for step in range(3):
                run.step({"weights": np.arange(4.0) * step * float(sys.argv[1])})
"""
GLOBAL_AVERAGE = """
    import os, numpy as np, bisect_repro
    weights, average = np.ones((3, 4)), {"weights": np.zeros((3, 4))}
    with bisect_repro.capture() as run:
        for step in range(3):
            weights = weights / 2
            run.step({"weights": weights})
            average["weights"] += float(os.environ["RATE"]) * (weights - average["weights"])
"""


def stages(name, factors):
    capture(name, sys.executable, script(TWO_STAGES), env={"STAGES": factors})


def test_every_training_process_is_compared():
    for name, factors in {"a.h5": "1 2", "again.h5": "1 2", "other.h5": "1 3", "longer.h5": "1 2 2"}.items():
        stages(name, factors)

    status, report = compare_json("a.h5", "again.h5")
    assert (status, report["verdict"], report["compared"]["processes"]) == (0, "identical", 2)

    status, report = compare_json("a.h5", "other.h5")
    assert (status, report["compared"]["process"]) == (1, 2)
    assert [Path(run["path"]).name for run in report["runs"]] == ["a.process2.h5", "other.process2.h5"]

    status, report = compare_json("a.h5", "longer.h5")
    assert (status, [entry["reason"] for entry in report["missing"]]) == (2, ["process"])

    for name in ("a.process2.h5", "again.process2.h5"):
        Path(name).unlink()
        status, report = compare_json("a.h5", "again.h5")
        assert (status, [entry["reason"] for entry in report["missing"]]) == (2, ["process"])


def test_an_average_in_a_global_variable_counts():
    for name, rate in {"a.h5": "0.1", "again.h5": "0.1", "other.h5": "0.2"}.items():
        capture(name, sys.executable, script(GLOBAL_AVERAGE), env={"RATE": rate})

    assert compare_json("a.h5", "again.h5")[0] == 0
    status, report = compare_json("a.h5", "other.h5")
    assert status == 1
    assert "average.weights" in report["findings"][0]["difference"]["tensor"]


@pytest.mark.parametrize("level", ["ops", "steps"])
def test_looks_that_the_first_format_lacks_are_no_difference(level):
    old = FIXTURES / "captures" / "format1-results.h5"
    capture("new.h5", sys.executable, old.with_suffix(".py"), options=["--level", level])

    for order in ((old, "new.h5"), ("new.h5", old)):
        status, report = compare_json(*order)
        assert (status, report["harmless"], report["missing"]) == (0, [], [])

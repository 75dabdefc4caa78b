"""Small programs on real libraries: recording changes no bit, warns of nothing, and finds equal runs identical.

To add one, put a seeded script in `programs/` that needs no download and ends with `fingerprint.show(...)`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import capture, compare_json, script

import bisect_repro
from bisect_repro.trace.reader import Reader

HERE = Path(__file__).resolve().parent
PROGRAMS = sorted((HERE / "programs").glob("*.py"))
# Without tests/quick_start on the path, garbage is collected as usual, which decides when a model's last state is read.
AS_FOR_A_USER = {"PYTHONPATH": str(HERE), "HF_HUB_OFFLINE": "1"}
# One program for each framework also runs at a coarser level.
COARSER = {
    "lightning_trainer": {"layers": "equivalent"},
    "stable_baselines": {"steps": "equivalent"},
    "keras_fit": {"steps": "equivalent"},
    "flax_nnx": {"layers": "equivalent"},
    "sklearn_pipeline": {"steps": "equivalent"},
}


def result_in(output):
    """Libraries also print times, which differ."""
    (line,) = [line for line in output.splitlines() if line.startswith("result ")]
    return line


def plain_result(program):
    """No recording depends on the garbage collector here, so this run may start quickly."""
    variables = os.environ | AS_FOR_A_USER | {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ["PYTHONPATH"]])}
    plain = subprocess.run([sys.executable, program], capture_output=True, text=True, env=variables)
    assert plain.returncode == 0, plain.stderr
    return result_in(plain.stdout)


def recorded_result(program, file, level):
    recorded = capture(file, program, env=AS_FOR_A_USER, options=["--level", level])
    (our_only_line,) = [line for line in recorded.stderr.splitlines() if "bisect-repro: " in line]
    assert "bisect-repro: recorded" in our_only_line
    with Reader(file) as run:
        assert (run.ending["status"], run.last_step >= 3) == ("complete", True), level
    return result_in(recorded.stdout)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_recording_leaves_the_program_alone(program):
    expected = plain_result(program)
    assert recorded_result(program, "first.h5", "ops") == expected

    for level, verdict in {"ops": "identical", **COARSER.get(program.stem, {})}.items():
        assert recorded_result(program, f"{level}.h5", level) == expected, level
        report = bisect_repro.compare("first.h5", f"{level}.h5")
        assert report.verdict == verdict, str(report)


def test_a_fault_inside_the_compiled_gpt_is_found_at_its_line():
    text = (HERE / "programs" / "compiled_gpt.py").read_text()
    capture("a.h5", script(text), env=AS_FOR_A_USER)
    capture("b.h5", script(text.replace("is_causal=True", "is_causal=True, scale=0.3")), env=AS_FOR_A_USER)
    status, report = compare_json("a.h5", "b.h5")
    finding = report["findings"][0]
    assert (status, finding["cause"], finding["module"]) == (1, "config", "block")
    assert "scaled_dot_product_attention" in finding["origin"][0]["source"]

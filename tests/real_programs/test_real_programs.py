"""Small programs on real libraries: recording changes no bit, warns of nothing, and finds equal runs identical.

To add one, put a seeded script in `programs/` that needs no download and ends with `fingerprint.show(...)`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import capture, compare_json, script

from bisect_repro.trace.reader import Reader

HERE = Path(__file__).resolve().parent
PROGRAMS = sorted((HERE / "programs").glob("*.py"))


def result_in(output):
    """Libraries also print times, which differ."""
    (line,) = [line for line in output.splitlines() if line.startswith("result ")]
    return line


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_recording_leaves_the_program_alone(program):
    environment = {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ["PYTHONPATH"]]), "HF_HUB_OFFLINE": "1"}
    plain = subprocess.run([sys.executable, program], capture_output=True, text=True, env=os.environ | environment)
    assert plain.returncode == 0, plain.stderr

    for level in ("ops", "layers", "steps"):
        files = f"{level}-a.h5", f"{level}-b.h5"
        for file in files:
            recorded = capture(file, program, env=environment, options=["--level", level])
            assert result_in(recorded.stdout) == result_in(plain.stdout), level
            (our_only_line,) = [line for line in recorded.stderr.splitlines() if "bisect-repro: " in line]
            assert "bisect-repro: recorded" in our_only_line
            with Reader(file) as run:
                assert (run.ending["status"], run.last_step >= 3) == ("complete", True), level
        status, report = compare_json(*files)
        assert (status, report["verdict"]) == (0, "identical"), report


def test_a_fault_inside_the_compiled_gpt_is_found_at_its_line():
    environment = {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ["PYTHONPATH"]])}
    text = (HERE / "programs" / "compiled_gpt.py").read_text()
    capture("a.h5", script(text), env=environment)
    capture("b.h5", script(text.replace("is_causal=True", "is_causal=True, scale=0.3")), env=environment)
    status, report = compare_json("a.h5", "b.h5")
    finding = report["findings"][0]
    assert (status, finding["cause"], finding["module"]) == (1, "config", "block")
    assert "scaled_dot_product_attention" in finding["origin"][0]["source"]

"""What every adapter must do, tried on one small program for each framework.

A program in contract/ trains for five steps and prints a digest of its final weights. Its one argument is `clean`,
or a fault to commit in step 2: `layer` changes what its layer `hidden` computes, `rng` changes a generator's state,
`data` reorders the batch, and `state` does extra work that leaves state behind.
"""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ON_STAND_IN, capture, toolchain

import bisect_repro

PROGRAMS = sorted(Path(__file__).with_name("contract").glob("[wW]ith*.*"))
FAULTY_STEP = 2
STAND_IN = pytest.param(Path("on_stand_in"), marks=pytest.mark.stand_in)


@pytest.fixture(params=[*PROGRAMS, STAND_IN], ids=lambda program: program.stem)
def command(request):
    program = request.param
    if program.stem == "on_stand_in":
        return [*ON_STAND_IN, Path(__file__).with_name("contract") / "with_pytorch.py"]
    return [sys.executable, program] if program.suffix == ".py" else toolchain(program)


def test_contract(command):
    """One test for each framework, since starting one takes seconds and every part needs the clean capture."""
    plain = subprocess.run([*command, "clean"], capture_output=True, text=True, check=True).stdout
    assert plain.startswith("result ")
    assert capture("a.h5", *command, "clean").stdout == plain
    capture("b.h5", *command, "clean")
    assert bisect_repro.compare("a.h5", "b.h5").verdict == "identical"

    for fault, cause in {"rng": "rng", "data": "data", "state": "state-reuse"}.items():
        assert capture(f"{fault}.h5", *command, fault).stdout != plain
        finding = bisect_repro.compare("a.h5", f"{fault}.h5").findings[0]
        assert (finding.cause, finding.step) == (cause, FAULTY_STEP), finding

    assert capture("inside.h5", *command, "clean", options=["--inside"]).stdout == plain
    capture("layer.h5", *command, "layer", options=["--inside"])
    finding = bisect_repro.compare("inside.h5", "layer.h5").findings[0]
    assert (finding.step, finding.module) == (FAULTY_STEP, "hidden"), finding

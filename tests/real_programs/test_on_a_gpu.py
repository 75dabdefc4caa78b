"""The recipes in `gpu/` on a real GPU: recording changes no bit, and equal runs are identical. Skipped without one."""

import pytest
import torch
from test_real_programs import HERE, plain_result, recorded_result

import bisect_repro

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("program", sorted((HERE / "gpu").glob("*.py")), ids=lambda program: program.stem)
def test_recording_leaves_a_recipe_alone(program, monkeypatch):
    monkeypatch.setenv("DETERMINISTIC_KERNELS", "1")
    expected = plain_result(program)
    assert recorded_result(program, "first.h5", "ops") == expected
    assert recorded_result(program, "second.h5", "ops") == expected
    report = bisect_repro.compare("first.h5", "second.h5")
    assert report.verdict == "identical", str(report)

"""Our CUDA branches, on a device that stands in for a GPU. This shows how we react to a fault, not what a GPU does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from check_support import check, verdicts
from support import ON_STAND_IN, ROOT, STAND_IN, lacking_for_stand_in, script

pytestmark = pytest.mark.stand_in

# Apart from the other packages, since torch behaves otherwise once it finds Triton.
TRITON = Path(sys.prefix, "triton", "site-packages")


def run_on_stand_in(tests, *more_folders):
    """In a process of its own, since the device must be there before torch is imported."""
    path = os.pathsep.join(map(str, [STAND_IN, *more_folders, os.environ["PYTHONPATH"]]))
    command = [sys.executable, "-m", "pytest", "-p", "stand_in_cuda", "-q", "--tb=short", "--basetemp=inner", tests]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("subject", ["neutrality", "custom_kernels", "training", "streams"])
def test_on_the_stand_in(subject):
    run_on_stand_in(STAND_IN / f"{subject}.py")


def test_triton_in_its_interpreter():
    if not TRITON.is_dir():
        lacking_for_stand_in(f"Triton is not installed in {TRITON}")
    run_on_stand_in(STAND_IN / "triton_kernels.py", TRITON)


def test_the_benchmark_counts_few_launches_whatever_the_size():
    benchmark = ROOT / "tests" / "benchmarks" / "device_cost.py"
    printed = subprocess.check_output([*ON_STAND_IN, benchmark, "--largest", "64"], text=True)
    table = [line.strip("| ").split(" | ") for line in printed.splitlines()[2:]]
    rows = {name: list(map(float, figures)) for name, *figures in table}
    launches, traffic, waits = rows["A digest of 64 MiB"]
    assert (launches <= 4, traffic < 1.05, waits) == (True, True, 0), printed
    assert rows["A look at 200 small tensors"][0] == 1, printed
    assert rows["A digest of a wrapper tensor"][2] == 0, printed


def test_the_command_for_a_real_gpu_prints_its_table():
    """Its own child has no device, so that test is skipped."""
    printed = subprocess.check_output([*ON_STAND_IN, ROOT / "tests" / "on_a_gpu.py", "-k", "index_add"], text=True)
    assert printed.startswith("Stand-in, torch")
    assert "| test_index_add | skipped | 0 | `needs a CUDA device` |" in printed


def test_check_turns_benchmarking_off_where_the_script_turns_it_on():
    script("""
        import torch
        from stand_in_cuda import jitter, replace_kernel

        ALGORITHM = torch.from_numpy(jitter((2, 4, 6, 6)))

        @replace_kernel("convolution")
        def _(x, weight, bias, *rest):
            y = torch.convolution(x.cpu(), weight.cpu(), bias.cpu(), *rest)
            return (y * ALGORITHM if torch.backends.cudnn.benchmark else y).cuda()

        torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        torch.nn.Conv2d(3, 4, 3).cuda()(torch.randn(2, 3, 8, 8).cuda())
    """)
    report = check("--", *ON_STAND_IN, "train.py")[1]
    assert verdicts(report) == [("cudnn-algorithm", "proven")]
    assert report["findings"][0]["origin"][0]["line"] == 12
    assert report["check"]["edits"] == [
        "Replace the script's own setting at train.py:12 with: torch.backends.cudnn.benchmark = False"
    ]
    assert "with the names of kernels" in report["check"]["experiments"][1]["what"]


def test_a_stop_that_falls_inside_the_capture_of_a_graph_comes_a_step_later():
    script("""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8).cuda()
        for step in range(6):
            torch.cuda.is_current_stream_capturing = lambda: False
            batch = torch.ones(4, 8).cuda()
            torch.cuda.is_current_stream_capturing = lambda: step == 2
            model(batch)
    """)
    status, report = check("--max-steps", "3", "--", *ON_STAND_IN, "train.py")
    assert (status, [run["steps"] for run in report["runs"]]) == (0, [4, 4]), report

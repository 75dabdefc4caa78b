"""One process against four real gloo ranks, by values and by folds."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from programs import layouts
from support import ROOT, evidence, only_finding

import bisect_repro
from bisect_repro.adapters.pytorch.device.formulas import fold_sums
from bisect_repro.trace.fold import fold, moved

pytestmark = pytest.mark.xdist_group("layouts")
WITH_VALUES, WITHOUT = "100000000", "1"
BUDGETS = pytest.mark.parametrize("budget", [WITH_VALUES, WITHOUT])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=4",
    ]
    command = [*launch, ROOT / "tests" / "programs" / "layouts.py", WITH_VALUES, WITHOUT]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr
    for budget in (WITH_VALUES, WITHOUT):
        for name, clip in (("one", None), ("clipped", layouts.clip_whole)):
            with bisect_repro.capture(folder / f"{name}-{budget}.h5", budget=int(budget)):
                layouts.train(*layouts.start(), clip=clip)
    return folder


def compared(jobs, name, budget=WITH_VALUES, against="one", **options):
    return bisect_repro.compare(
        jobs / f"{against}-{budget}.h5", jobs / f"{name}-{budget}.h5", **{"tolerant": True} | options
    )


@BUDGETS
@pytest.mark.parametrize("name", ["ddp", "fsdp", "hsdp", "tensor", "sequence", "mixed", "by_hand", "pipeline"])
def test_a_right_layout_passes(jobs, name, budget):
    report = compared(jobs, name, budget)
    assert report.verdict == "equivalent", str(report)
    assert report.to_dict()["compared"]["layers"] > 30


@pytest.mark.parametrize(
    ("name", "against"), [("fsdp", "ddp"), ("tensor", "mixed"), ("pipeline", "ddp"), ("one", "hsdp")]
)
def test_any_two_layouts_pass(jobs, name, against):
    assert compared(jobs, name, against=against).verdict == "equivalent"


@BUDGETS
@pytest.mark.parametrize(
    ("name", "cause", "step", "said"),
    [
        ("scaled", "config", 0, "it is divided by the number of ranks once too often"),
        ("undivided", "config", 0, "it is multiplied by the number of ranks or of accumulated parts"),
        ("idle", "collective", 1, "rank 1 never updates its weights"),
        ("faster", "config", 1, "the runs differ in the learning rate"),
        ("unsynced", "collective", 0, "the gradient of head.bias is never averaged"),
        ("own_tokens", "config", 0, "count 0.8 times as much as they should, and those of another 1.6 times"),
        ("own_norm", "config", 0, "each rank clips by the norm of its own shards"),
        ("drifting", "collective", 1, "after the update of step 0, embed.weight on rank 2 is no longer"),
        ("no_forward", "collective", 0, "the output of layer blocks.1.down is never added up"),
        ("two_forward", "collective", 0, "the output of layer blocks.1.down is added up over the ranks wrongly"),
        ("no_backward", "collective", 0, "the gradient of blocks.1.norm.bias is never added up"),
        ("two_backward", "collective", 0, "the gradient of blocks.1.down.weight is 4 times too large"),
    ],
)
def test_a_fault_is_known_by_its_arithmetic(jobs, name, budget, cause, step, said):
    report = compared(jobs, name, budget, against="clipped" if name == "own_norm" else "one")
    assert said in evidence(only_finding(report, cause, step))


def test_a_wrong_scale_is_reported_at_the_line_of_the_loss(jobs, tmp_path):
    report = compared(jobs, "scaled")
    assert report.findings[0].origin[0].source.endswith("# the loss")
    report.save(tmp_path / "report.html")
    assert "number of ranks" in (tmp_path / "report.html").read_text()


def test_bits_are_not_compared_between_other_numbers_of_ranks(jobs):
    report = compared(jobs, "ddp", tolerant=False)
    assert (report.verdict, "--tolerant" in str(report)) == ("incomplete", True)


def test_stages_whose_weights_cannot_be_named_are_no_agreement_and_no_fault(jobs):
    assert compared(jobs, "pipeline", against="by_hand").verdict == "incomplete"


def test_a_missing_rank_is_no_agreement(jobs, tmp_path):
    for name in ("one-1.h5", "ddp-1.h5", "ddp-1.rank1.h5", "ddp-1.rank3.h5"):
        shutil.copy(jobs / name, tmp_path)
    assert compared(tmp_path, "ddp", WITHOUT).verdict == "incomplete"


@pytest.mark.parametrize(
    ("name", "only", "verdict"),
    [
        ("fsdp", "loss", "equivalent"),
        ("accumulated", "loss", "equivalent"),
        ("mixed", "weights", "equivalent"),
        ("ddp", "head", "equivalent"),
        ("drifting", "weights", "diverged"),
    ],
)
def test_only_one_name_on_ranks(jobs, name, only, verdict):
    assert compared(jobs, name, only=[only]).verdict == verdict


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(40,), (23, 31), (9, 11, 3)])
def test_the_folds_of_pieces_add_up_on_the_host_and_on_a_device(shape):
    values = np.random.default_rng(0).normal(size=shape)
    assert np.allclose(moved(fold(values[:4], 0), 0, 0) + moved(fold(values[4:], 0), 4, 0), fold(values, 0))
    if len(shape) > 1:
        right = moved(fold(values[:, 5:], 0), 0, values[0, :5].size)
        assert np.allclose(fold(values[:, :5], 0) + right, fold(values, 0))
    for kept in range(len(shape)):
        assert np.allclose(fold_sums(torch.tensor(values), kept).numpy().ravel(), fold(values, kept).ravel())

"""Triton's launches, with its interpreter."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
import triton
import triton.language as tl
from pieces import around, train
from stand_in_cuda import jitter
from support import only_finding

import bisect_repro
from bisect_repro.trace.reader import Reader

NOISE = [1.0]


@triton.jit
def scale(source, target, factor, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(target + places, tl.load(source + places) * factor * NOISE[0])


@triton.jit
def add_up(source, target, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.atomic_add(target + places, tl.load(source + places) * NOISE[0])


def scaled(values, factor=2.0, kernel=scale):
    result = torch.empty_like(values)
    kernel[(1,)](values.detach(), result, factor, SIZE=values.numel())  # launched here
    return result * values


@pytest.fixture
def varying(record):
    def compare(function, device):
        paths = []
        for noise in (1.0, 1 + 2**-22):
            NOISE[0] = noise
            paths.append(record(lambda: train(lambda: around(function), device=device)))
        NOISE[0] = 1.0
        return bisect_repro.compare(*paths)

    return compare


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_equal_runs_agree_and_keep_their_bits(record, device):
    plain, models = train(lambda: around(scaled), device=device), []
    paths = [record(lambda: models.append(train(lambda: around(scaled), device=device))) for _ in range(2)]
    assert bisect_repro.compare(*paths).verdict == "identical"
    assert torch.equal(plain[0].weight, models[0][0].weight)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_kernel_is_named_with_its_line(varying, device):
    finding = only_finding(varying(scaled, device), "unexplained", 0)
    assert (finding.op, finding.module, "launched here" in finding.stack[0].source) == ("scale", "1", True)


def test_another_argument(contrast):
    report = contrast(lambda faulty: train(lambda: around(lambda values: scaled(values, 2.0 + faulty))))
    assert "factor" in " ".join(only_finding(report, "config", 0).evidence)


def test_a_kernel_with_atomics_races_and_deterministic_mode_is_not_advised(varying):
    def summed(values):
        total = torch.zeros_like(values)
        add_up[(1,)](values.detach(), total, SIZE=values.numel())
        return total * values

    finding = only_finding(varying(summed, "cuda"), "atomic-reduction", 0)
    assert (finding.op, finding.remedies, "atomics" in finding.fix[0]) == ("add_up", (), True)


def test_an_autotuners_trial_runs_are_one_event(record):
    def measure(launch, quantiles):
        for _ in range(1 + int(jitter((1,))[0] > 1)):
            launch()
        return [1.0] * len(quantiles)

    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    tuned = triton.autotune(configs, key=[], do_bench=measure)(scale)
    with Reader(record(lambda: scaled(torch.ones(64), kernel=tuned))) as run:
        (launch,) = run.events(0, "call")
        assert "num_warps: 2" in launch.setting("Triton's autotuning")

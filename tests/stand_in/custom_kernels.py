"""Kernels that write through pointers, and memory that is never read."""

import pytest
import torch
from pieces import Double, Layer, around, train
from stand_in_cuda import jitter, raw, replace_kernel
from support import evidence, sources
from torch import nn

import bisect_repro


@pytest.fixture
def twice(record):
    return lambda *args, **options: bisect_repro.compare(*(record(lambda: train(*args, **options)) for _ in range(2)))


def first_finding(report):
    assert report.verdict == "diverged", str(report)
    finding = report.findings[0]
    assert (finding.cause, finding.confidence) == ("unexplained", "possible"), str(report)
    assert "custom kernel" in finding.summary, str(report)
    return finding


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("races", ["forward", "backward"])
def test_a_custom_function_is_named(twice, races, device):
    finding = first_finding(twice(lambda: around(lambda values: Double.apply(values, races).relu()), device=device))
    assert (finding.module, finding.phase, finding.op.split(".")[0]) == ("1", races, "Double")
    assert f"fresh in {races}" in sources(finding)


def test_the_last_kernel_of_an_inference(record):
    def infer():
        torch.manual_seed(0)
        with torch.no_grad():
            nn.Sequential(nn.Linear(64, 64), Layer(fill)).cuda()(torch.randn(32, 64).cuda())

    finding = first_finding(bisect_repro.compare(record(infer), record(infer)))
    assert (finding.module, "uninitialized" in finding.alternatives) == ("1", True)


def fill(values):
    result = torch.empty_like(values)
    raw(result)[...] = raw(values) * jitter(values.shape)
    return result


def rotate(values):
    raw(values)[...] *= jitter(values.shape)
    return values


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.mark_dirty(values)
        return rotate(values)

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("kernel", [rotate, lambda values: Rotate.apply(values).relu()])
def test_a_change_in_place_is_laid_to_its_layer(twice, kernel, device):
    finding = first_finding(twice(lambda: around(kernel), device=device))
    assert finding.module == "1"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_fused_optimizer(twice, device):
    class Fused(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            for each in self.param_groups[0]["params"]:
                raw(each)[...] -= raw(each.grad.contiguous()) * jitter(each.shape)

    finding = first_finding(twice(lambda: around(torch.relu), optimize=Fused, device=device))
    assert (finding.op, finding.step, finding.phase) == ("Fused.step", 0, "optimizer")


def test_a_sound_kernel_is_not_blamed_for_what_it_is_given(twice):
    def noisy(values):
        return Double.apply(torch.from_numpy(jitter((64, 64))).cuda(), None) * values

    assert twice(lambda: around(noisy)).findings[0].cause in ("data", "rng")


def garbage(*shape):
    unfilled = torch.empty(shape, device="cuda")
    raw(unfilled)[...] = jitter(shape)  # whatever the allocator left there
    return unfilled


@pytest.mark.parametrize(
    "warm_up",
    [
        lambda model: model(garbage(8, 64)),
        lambda model: torch.autograd.grad(model(torch.ones(8, 64).cuda()), list(model.parameters()), garbage(8, 4)),
    ],
)
def test_a_warm_up_on_unfilled_buffers_is_harmless(twice, warm_up):
    report = twice(lambda: around(torch.relu), before=warm_up)
    assert (report.verdict, "warm-up" in str(report)) == ("equivalent", True), str(report)


def test_a_warm_up_that_moves_running_statistics_is_not(twice):
    def build():
        return around(nn.InstanceNorm1d(64, track_running_stats=True).requires_grad_())

    def warm_up(model):
        model[1].function(model[0](garbage(64, 64)))

    assert twice(build, before=warm_up).findings[0].cause == "uninitialized"


@replace_kernel("_grouped_mm")
def _(rows, weights, offs=None, bias=None, out_dtype=None):
    result = garbage(len(rows), weights.shape[-1])
    used = int(offs.cpu()[-1])
    result[:used] = rows[:used] @ weights[0]
    return result


@pytest.mark.parametrize(("rows_read", "verdict"), [(48, "equivalent"), (64, "diverged")])
def test_the_unfilled_tail_of_a_grouped_product_counts_only_if_it_is_read(twice, rows_read, verdict):
    def experts(values):
        weights, offsets = torch.eye(64).cuda()[None], torch.tensor([48], dtype=torch.int32).cuda()
        return values[:rows_read] * torch._grouped_mm(values.detach(), weights, offsets).tanh()[:rows_read]

    report = twice(lambda: around(experts))
    assert report.verdict == verdict, str(report)
    assert verdict == "equivalent" or "_grouped_mm" in evidence(report.findings[0])

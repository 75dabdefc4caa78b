"""Autograd's device thread, steps, cuDNN and advice."""

import gc
import itertools
import weakref
from pathlib import Path

import pytest
import torch
from neutrality import with_a_scaler
from pieces import Layer, around, train
from stand_in_cuda import jitter, raw, replace_kernel
from support import evidence, only_finding, sources
from torch import nn
from torch.utils.checkpoint import checkpoint

import bisect_repro
from bisect_repro.adapters.pytorch.learning.learner import Learner
from bisect_repro.adapters.pytorch.ops.any_op import AnyOp
from bisect_repro.trace.reader import Reader


@replace_kernel("_adaptive_avg_pool2d_backward")
def _(gradient, values):
    result = torch.ops.aten._adaptive_avg_pool2d_backward(gradient.cpu(), values.cpu())
    return (result * torch.from_numpy(jitter(result.shape))).cuda()


def pool(values):
    return nn.functional.adaptive_avg_pool2d(values[None], (63, 64))[0]  # races in backward


def race_in(record, program):
    report = bisect_repro.compare(record(program), record(program))
    finding = only_finding(report, "atomic-reduction", 0)
    assert (finding.phase, finding.op) == ("backward", "aten._adaptive_avg_pool2d_backward")
    assert "races in backward" in finding.stack[0].source, str(report)
    return finding


def test_the_engine_called_directly(record):
    def backward(loss):
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)

    finding = race_in(record, lambda: train(lambda: around(pool), backward=backward))
    assert (finding.module, finding.remedies) == ("1", ())
    assert "no deterministic GPU kernel" in finding.fix[0]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_reentrant_checkpointing_keeps_lines_and_layers(record, device):
    def build():
        inner = nn.Sequential(nn.Tanh(), Layer(pool))
        model = around(lambda values: checkpoint(inner, values, use_reentrant=True))
        model[1].inner = inner
        return model

    with Reader(record(lambda: train(build, device=device))) as run:
        ops = [site for site in run.sites if site.kind == "op"]
        assert all(site.stack for site in ops)
        (racing,) = [site for site in ops if site.op == "aten._adaptive_avg_pool2d_backward"]
        assert (racing.module, "races in backward" in racing.stack[0].source) == ("1.inner.1", True)


def test_an_optimizer_that_steps_in_a_hook(contrast):
    def program(faulty):
        torch.manual_seed(0)
        model = nn.Linear(4, 4, bias=False).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2 if faulty else 0.1)
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        for _ in range(3):
            model(torch.ones(4).cuda()).sum().backward()

    report = contrast(program)
    finding = only_finding(report, "config", 0)
    assert (finding.op, finding.phase, bool(finding.stack)) == ("aten._foreach_add_", "optimizer", True), str(report)
    assert report.to_dict()["runs"][0]["steps"] == 3


def test_an_update_that_the_scaler_skips_is_a_step(record):
    with Reader(record(with_a_scaler)) as run:
        skipped = run.notes("hookless step")
        assert (run.last_step, 0 < len(skipped) < 6) == (6, True)
        run.count_steps_as_format_1()
        assert run.last_step == max(run.steps) == 6 - len(skipped)


class Graph:
    """As on a GPU, a replay runs no op."""

    capturing = False

    def __init__(self, kernels):
        self.kernels = kernels

    def capture_begin(self):
        Graph.capturing = True

    def capture_end(self):
        Graph.capturing = False

    def replay(self):
        self.kernels()


@pytest.fixture
def graphs(monkeypatch):
    def to_host(tensor, *_):
        assert not Graph.capturing, "a copy to the host breaks the capture of a graph"
        return tensor.to("cpu")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: Graph.capturing)
    monkeypatch.setattr(torch.Tensor, "cpu", to_host)


@pytest.mark.parametrize("trains", [True, False])
def test_each_replay_of_a_graph_is_a_step_with_its_results(contrast, record, graphs, trains):
    def program(faulty):
        def kernels():
            raw(model.weight if trains else output)[...] += 1 + (faulty and next(replays) == 2)

        torch.manual_seed(0)
        model, graph, replays = nn.Linear(4, 4).cuda(), torch.cuda.CUDAGraph(kernels), itertools.count()
        optimizer = torch.optim.SGD(model.parameters()) if trains else None
        batch, rows = torch.ones(4).cuda(), torch.tensor([0]).cuda()
        graph.capture_begin()
        torch.empty(4, device="cuda").index_fill_(0, rows, 1)
        output = model(batch)
        if trains:
            output.sum().backward()
            optimizer.step()
        graph.capture_end()
        for _ in range(4):
            graph.replay()

    report = contrast(program)
    assert [(each.step, each.op) for each in report.findings] == [(3, "CUDA graph replay")], str(report)
    assert [run["steps"] for run in report.to_dict()["runs"]] == [5, 5]
    assert bisect_repro.compare(record(program, False), record(program, False)).verdict == "identical"


def test_runs_that_agree_with_benchmarking_on_get_a_warning(record, monkeypatch):
    def program():
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        torch.manual_seed(0)
        nn.Conv1d(2, 2, 3).cuda()(torch.ones(1, 2, 8).cuda())

    report = bisect_repro.compare(record(program), record(program))
    (warning,) = report.to_dict()["warnings"]
    line = program.__code__.co_firstlineno + 1
    assert (report.exit_code, f"training.py:{line} turns cudnn.benchmark on" in warning) == (0, True)
    assert "by timing" in " ".join(str(report).split())


STATES = {}


@replace_kernel("_cudnn_init_dropout_state")
def _(dropout, train, dropout_seed, **_):
    STATES["dropout"] = torch.Generator().manual_seed(dropout_seed)
    return torch.empty(8, dtype=torch.uint8, device="cuda")


@replace_kernel("_cudnn_rnn")
def _(values, *_):
    kept = (torch.rand(values.shape, generator=STATES["dropout"]) > 0.5).cuda()
    return values * kept, *(torch.zeros(1, device="cuda") for _ in range(4))


def test_an_extra_call_moves_the_dropout_state_of_cudnns_rnns(contrast):
    def rnn(values):
        arguments = [], 4, None, values, None, 2, 4, 0, 2, False, 0.5, True, False, [], None
        return torch.ops.aten._cudnn_rnn(values, *arguments)[0]

    def program(faulty):
        torch.manual_seed(0)
        model = nn.Sequential(Layer(rnn), nn.Linear(64, 4)).cuda()
        torch._cudnn_init_dropout_state(0.5, True, 7, dtype=torch.uint8, device="cuda")
        if faulty:
            rnn(torch.ones(1, 1, 64).cuda())  # a probe
        model(torch.ones(3, 2, 64).cuda())

    finding = only_finding(contrast(program), "rng")
    assert "an extra draw in run B shifted cuDNN's dropout state" in evidence(finding)
    assert ("# a probe" in sources(finding), "eval()" in finding.fix[0]) == (True, True)


@replace_kernel("mm")
def _(left, right):
    shortened = torch.backends.cuda.matmul.fp32_precision == "tf32"
    factor = right.half().to(right.dtype) if shortened else right
    return (left.to("cpu") @ factor.to("cpu")).cuda()


@pytest.mark.parametrize("new_setters", [False, True])
def test_advice_on_tf32_keeps_to_the_scripts_own_way(contrast, new_setters):
    def program(faulty):
        if new_setters:
            torch.backends.cuda.matmul.fp32_precision = "tf32" if faulty else "ieee"
        else:
            torch.set_float32_matmul_precision("high" if faulty else "highest")
        torch.manual_seed(0)
        nn.Linear(64, 64, bias=False).cuda()(torch.randn(8, 64).cuda())

    (fix,) = only_finding(contrast(program), "precision").fix
    exec(fix)
    assert ("fp32_precision" in fix, torch.backends.cuda.matmul.fp32_precision) == (new_setters, "ieee")
    torch.set_float32_matmul_precision("highest")
    assert not torch.backends.cuda.matmul.allow_tf32  # which raises once the two ways disagree


@pytest.mark.parametrize("level", ["ops", "layers"])
def test_tf32_is_within_its_own_tolerance(contrast, level):
    def program(is_short):
        torch.set_float32_matmul_precision("high" if is_short else "highest")
        torch.manual_seed(0)
        nn.Linear(64, 64, bias=False).cuda()(torch.randn(8, 64).cuda())
        torch.set_float32_matmul_precision("highest")

    assert contrast(program, level=level, compare={"rtol": 1e-4}).verdict == "diverged"
    assert contrast(program, level=level, compare={"tolerant": True}).verdict == "equivalent"


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*(each.inner if isinstance(each, Wrapper) else each for each in args), **kwargs or {})


def test_a_wrapper_is_digested_on_its_device(contrast, record):
    def program(faulty):
        Wrapper(torch.full((8,), 1.0 + faulty).cuda()).sum()

    with Reader(record(program, False)) as run:
        (summed,) = [site for site in run.sites if site.op == "aten.sum"]
        assert [(slot.digest, slot.note) for slot in summed.slots] == [("row-sums-64", "")] * 2
    assert contrast(program).verdict == "diverged"


def test_no_tensor_is_kept_alive_while_it_waits_to_be_digested():
    with bisect_repro.capture("a.h5"):
        storage = weakref.ref(torch.ones(100, device="cuda").exp().untyped_storage())
        gc.collect()
        assert storage() is None
    assert Path("a.h5").exists()


def test_a_learned_step_on_the_device_has_the_events_of_one_recorded_in_full(record, monkeypatch):
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.LayerNorm(64), nn.Linear(64, 8)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(8):
            in_full.clear()
            optimizer.zero_grad()
            model(torch.ones(4, 8).cuda()).square().mean().backward()
            optimizer.step()

    in_full, end, paths, counts = [], AnyOp.end, [], []
    monkeypatch.setattr(AnyOp, "end", lambda *given: in_full.append(None) or end(*given))
    for _ in range(2):
        paths.append(record(program))
        counts.append(len(in_full))
        monkeypatch.setattr(Learner, "learn", lambda *_: None)
    assert counts[0] < counts[1] / 10
    with Reader(paths[0]) as learned, Reader(paths[1]) as general:
        assert list(map(learned.event, range(learned.count))) == list(map(general.event, range(general.count)))

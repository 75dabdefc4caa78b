"""The quick ways to record an op, a look or a sketch write just what the general ways do."""

import ctypes
import inspect
import math
import re
import sys
import types
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import batch, only_finding
from torch import nn

import bisect_repro
from bisect_repro.adapters.pytorch.learning.learner import Learner
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.ops.any_op import AnyOp
from bisect_repro.recording.core.sketches import Sketches
from bisect_repro.trace.events import Kind
from bisect_repro.trace.layout import Form
from bisect_repro.trace.notes import MadeNotFinite
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.sketch import BLOCK, WIDTH, sketch

pytestmark = pytest.mark.quick


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.attention = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
        self.convolution = nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU(True))
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        hidden = self.convolution(self.attention(self.embedding(tokens)).mT).mT.clone()
        hidden[:, 0] += 1
        half_filled = torch.empty(2, 3)
        half_filled[0] = 1
        scale = torch.addmm(torch.empty(1, 1), half_filled[:1], half_filled[:1].T, beta=0)
        return self.head(hidden) * scale


def train():
    """With views, partial writes, unfilled memory, autocast, new shapes, and changes that no op makes."""
    torch.manual_seed(0)
    model, lengths = Net(), np.random.default_rng(0)
    for optimizer in (torch.optim.AdamW(model.parameters()), torch.optim.SGD(model.parameters(), 0.01, foreach=True)):
        for step in range(7):
            tokens = torch.from_numpy(lengths.integers(50, size=(16, 9 + step % 2)))
            with torch.autocast("cpu", enabled=step == 5):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.attention.linear1.weight.detach().numpy()[0] += 1
            model.attention.linear2.weight.data = model.attention.linear2.weight.data.clone()
    with torch.inference_mode():
        model.eval()(tokens).argmax(-1).tolist()


def contents(path):
    with Reader(path) as run:
        yield list(run.noted.of(MadeNotFinite))
        for event in map(run.event, range(run.count)):
            places = range(len(event.operands) * (event.site.kind != "op"))  # an op keeps no values
            stored = [run.stored(event.index, place, form) for place in places for form in Form]
            yield event, [None if data is None else data.tobytes() for data in stored]


@pytest.fixture
def both_ways(record, monkeypatch):
    """Require the same capture with and without the quick ways. Returns the share of ops that took them."""

    def both_ways(function, *args, **options):
        in_full, end = [], AnyOp.end
        monkeypatch.setattr(AnyOp, "end", lambda *given: in_full.append(None) or end(*given))
        paths, counts = [], []
        for _ in range(2):
            paths.append(record(function, *args, **options))
            counts.append(len(in_full))
            in_full.clear()
            monkeypatch.setattr(Learner, "learn", lambda *_: None)
            monkeypatch.setattr(Digests, "reads_the_host_directly", lambda _: False)
        with Reader(paths[0]) as quick:
            assert quick.finished
        for first, second in zip(*map(contents, paths), strict=True):
            assert first == second
        return 1 - counts[0] / max(counts[1], 1)

    return both_ways


@pytest.mark.parametrize(("level", "digest"), [("ops", "auto"), ("ops", "device"), ("layers", "auto")])
def test_a_capture_is_the_same_without_them(both_ways, level, digest):
    assert both_ways(train, level=level, digest=digest, budget="200kB") > 0.5


class ZeroInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        ctypes.memset(values.data_ptr(), 0, 4)
        context.mark_dirty(values)
        return values

    @staticmethod
    def backward(context, gradient):
        return gradient


def helper(values):
    return nn.functional.softplus(values)


class Departing(nn.Module):
    """Its calls are all alike, but for one thing that `now` names and that the names of the ops do not show."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size, size))
        self.kept = types.SimpleNamespace(table=torch.randn(3, size, size), square=torch.randn(size, size))

    def forward(self, now):
        table, square = self.kept.table, self.kept.square
        first = self.weight * (2.0 if now == "a number's type" else 2)
        second, fresh = self.weight * (3 if now == "a number" else 4), square.neg()
        if now == "another tensor":
            first, second = second, first
        elif now == "between steps":
            ctypes.memset(square.data_ptr(), 1, 4)
        elif now == "through a pointer":
            ctypes.memset(first.data_ptr(), 0, 4)
        elif now == "a custom function":
            first = ZeroInPlace.apply(first)
        shared = fresh.detach()
        if now == "through NumPy":
            shared.numpy()[0] = 1
        transposed, of_the_model = first.T, second.detach()
        torch.set_num_threads(2 if now == "threads" else 1)
        mixed = (transposed if now == "strides" else first) + fresh
        torch.set_num_threads(1)
        torch.backends.mkldnn.enabled = now != "a kernel's setting"
        mixed = mixed @ second
        torch.backends.mkldnn.enabled = True
        calls = {
            False: lambda values: helper(values),
            True: lambda values: helper(values),
        }
        mixed = calls[now == "another line"](mixed)
        (of_the_model if now == "a model's tensor" else square).abs()
        torch.add(square, square, alpha=2 if now == "a keyword" else 1)
        torch.std(square, **({"keepdim": True} if now == "another keyword" else {"correction": True}))
        square.flip(1 if now == "an option" else 0)
        (square > (0 if now == "a result's shape" else -math.inf)).nonzero()
        square[0].split(2 if now == "more results" else len(square))
        torch.cat([square] * (3 if now == "a list's length" else 2))
        part, whole = table[0], square.clone()
        (part if now == "a part of a block" else whole).mul_(1.5)
        (part if now == "an overwritten part" else whole).copy_(square)
        table.transpose(0, 1 if now == "a view's axes" else 2)
        square.narrow(1, 0, 2 if now == "the size of a view with gaps" else 3)
        torch.full((2,), 0.0 if now == "an infinity" else 1.0).log()
        unfilled = torch.empty_like(square)
        (unfilled if now == "unfilled memory" else square).clone()
        with torch.inference_mode(now == "inference mode"):
            square @ square
        return mixed


CASES = dict.fromkeys(re.findall(r'now [=!]= "([^"]+)"', inspect.getsource(Departing)))


def depart_in_each_way(size, in_a_layer):
    torch.manual_seed(0)
    model = Departing(size)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for now in [None] + [each for case in CASES for each in (None, None, case)]:
        optimizer.zero_grad()
        (model if in_a_layer else model.forward)(now).mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("size", "in_a_layer"), [(4, False), (64, True)])  # a small tensor is read at each use
def test_an_op_that_departs_from_the_learned_step_is_recorded_as_it_is(both_ways, size, in_a_layer):
    assert both_ways(depart_in_each_way, size, in_a_layer) > 0.7


def test_a_run_may_have_several_kinds_of_step(record, monkeypatch):
    steps, end = [], AnyOp.end

    def train():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        optimizer, inputs = torch.optim.Adam(model.parameters()), [torch.ones(rows, 8) for rows in (3, 5)]
        for step in range(16):
            steps.append([])
            optimizer.zero_grad()
            model(inputs[step % 2]).sum().backward()
            optimizer.step()

    monkeypatch.setattr(AnyOp, "end", lambda *given: (steps and steps[-1].append(given[1].info.name)) or end(*given))
    record(train)
    assert len(steps[0]) > 50
    assert all(len(in_full) <= 3 for in_full in steps[8:])  # where the two kinds part ways


def test_sketches_made_together_equal_those_made_alone():
    kept = {}

    class Writer:
        def keep(self, event, position, form, array):
            kept[event] = array

        def keep_each(self, slots, form, arrays):
            kept.update((event, array) for (event, _), array in zip(slots, arrays, strict=True))

    values = np.random.default_rng(0).standard_normal(BLOCK + 1, np.float32)
    arrays = [values[:size] for size in (1, WIDTH - 1, WIDTH, 5000, BLOCK, BLOCK + 1)] * 9
    arrays += [values[:600].reshape(20, 30).T, values.astype(np.float64), np.full(5000, 3e38, np.float32)]
    arrays += [np.float32([np.nan, 1]), values[:7]]
    sketches = Sketches(Writer())
    for event, array in enumerate(arrays):
        sketches.add(event, 0, array)
    sketches.finish()
    for event, array in enumerate(arrays):
        np.testing.assert_allclose(kept[event], sketch(array), rtol=1e-5, atol=1e-4)


def interfere(step, model, optimizer):
    """Each of these makes an update depart from the one before it."""
    first, second = model[0], model[3]
    if step == 4:
        second.bias.grad = None
    elif step == 6:
        optimizer.param_groups[0]["weight_decay"] = 0.1
    elif step == 9:
        ctypes.memset(first.weight.data_ptr(), 0, 4)
    elif step == 11:
        second.weight.grad = second.weight.grad.T.contiguous().T
    elif step == 13:
        optimizer.register_step_pre_hook(partial(add_one, first.bias))


def add_one(parameter, *_):
    parameter.grad.add_(1)


def updates(kind, closure):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Dropout(), nn.Linear(300, 2))
    optimizer = kind(model.parameters())

    def compute():
        optimizer.zero_grad()
        inputs, labels = batch(step)
        nn.functional.cross_entropy(model(inputs), labels).backward()
        interfere(step, model, optimizer)

    for step in range(15):  # noqa: B007
        optimizer.param_groups[0]["lr"] *= 0.9
        if closure:
            optimizer.step(compute)
        else:
            compute()
            optimizer.step()


@pytest.mark.parametrize(
    ("kind", "closure"),
    [
        (torch.optim.Adam, False),
        (partial(torch.optim.AdamW, maximize=True), True),
        (torch.optim.RAdam, False),  # it changes its ops after five steps
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9), False),
        (partial(torch.optim.RMSprop, centered=True), False),
    ],
)
def test_an_update_is_recorded_alike_when_it_is_expected(both_ways, kind, closure):
    assert both_ways(updates, kind, closure) > 0.4


def test_an_update_that_raises_leaves_nothing_stale(both_ways, monkeypatch):
    def train():
        torch.manual_seed(0)
        model = nn.Linear(8, 300)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            model(batch(step)[0]).sum().backward()
            with suppress(ZeroDivisionError), monkeypatch.context() as patch:
                if step == 4:
                    second_fails = Mock(side_effect=[5.0, ZeroDivisionError])
                    patch.setattr(sys.modules[torch.optim.Adam.__module__], "_get_value", second_fails)
                optimizer.step()
            model.weight.detach().sum()

    assert both_ways(train) > 0.3


class Scale(nn.Module):
    def forward(self, values):
        return values * self.factors.pop()


def test_a_long_run_measures_inner_layers_only_now_and_then_and_still_names_the_op(record):
    def train(late_factor):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), Scale(), nn.Linear(16, 16))
        Scale.factors = [late_factor] * 9 + [1.0] * 103
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(112):
            optimizer.zero_grad()
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()

    a, b = (record(train, factor, budget=0) for factor in (1.0, 1.5))
    with Reader(a) as run:
        layers = {step: list(run.events(step, Kind.LAYER)) for step in (99, 101, 110)}
        measured = {step: [run.sketch(each.operands[-1]) is not None for each in layers[step]] for step in layers}
    assert measured == {99: [True] * 4, 101: [False, False, False, True], 110: [True] * 4}
    finding = only_finding(bisect_repro.compare(a, b), "config", 103)
    assert (finding.op, finding.module) == ("aten.mul", "1")
    tolerant = bisect_repro.compare(a, b, tolerant=True)
    assert tolerant.verdict == "diverged"
    assert "no measured tensor before it" in " ".join(tolerant.findings[0].evidence)

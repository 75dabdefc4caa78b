"""The quick ways to record an op, a look or a sketch write just what the general ways do."""

import ctypes
import sys
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import batch
from torch import nn

from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.common_ops import CommonOps
from bisect_repro.adapters.pytorch.ops.repeats import Repeat, Updates
from bisect_repro.recording.core.sketches import Sketches
from bisect_repro.trace.layout import Form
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
        for step in range(4):
            tokens = torch.from_numpy(lengths.integers(50, size=(16, 9 + step % 3)))
            with torch.autocast("cpu", enabled=step == 2):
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
        for event in map(run.event, range(run.count)):
            stored = [run.stored(event.index, place, form) for place in range(len(event.operands)) for form in Form]
            yield event, [None if data is None else data.tobytes() for data in stored]


@pytest.mark.parametrize("level", ["ops", "layers"])
def test_a_capture_is_the_same_without_them(record, monkeypatch, level):
    quick_ops, end = [], CommonOps.end
    monkeypatch.setattr(CommonOps, "end", lambda *given: quick_ops.append(None) or end(*given))
    paths = []
    for _ in range(2):
        paths.append(record(train, level=level, budget="200kB"))
        monkeypatch.setattr(OpInfo, "_is_common", lambda *_: False)
        monkeypatch.setattr(Digests, "reads_the_host_directly", lambda _: False)
        monkeypatch.setattr(Digests, "of_whole_block", lambda *_: None)
    quick, general = (list(contents(path)) for path in paths)
    for first, second in zip(quick, general, strict=True):
        assert first == second
    ops = sum(event.site.kind == "op" for event, _ in quick)
    assert len(quick_ops) >= 0.7 * ops


def test_sketches_made_together_equal_those_made_alone():
    kept = {}

    class Writer:
        def keep(self, event, position, form, array):
            kept[event] = array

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
def test_an_update_is_recorded_alike_with_and_without_a_routine(record, monkeypatch, kind, closure):
    followed, follow = [], Repeat.record
    monkeypatch.setattr(Repeat, "record", lambda *given: followed.append(None) or follow(*given))
    paths = []
    for _ in range(2):
        paths.append(record(updates, kind, closure))
        monkeypatch.setattr(Updates, "begin", lambda *_: None)
    for first, second in zip(*map(contents, paths), strict=True):
        assert first == second
    assert len(followed) > 30


def test_an_update_that_raises_leaves_nothing_stale(record, monkeypatch):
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

    paths = []
    for _ in range(2):
        paths.append(record(train))
        monkeypatch.setattr(Updates, "begin", lambda *_: None)
    assert list(contents(paths[0])) == list(contents(paths[1]))

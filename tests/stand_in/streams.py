"""Streams and copies that do not block. A late write is planted by hand, since the stand-in does all work at once."""

import itertools

import pytest
import torch
from stand_in_cuda import raw
from support import only_finding, sources
from torch import nn

import bisect_repro
from bisect_repro.adapters.pytorch import private
from bisect_repro.trace.reader import Reader


@pytest.fixture
def stream(monkeypatch):
    current = [0]
    monkeypatch.setattr(private, "current_stream", lambda _: current[0])
    return current


def seeded_model(device):
    torch.manual_seed(0)
    return nn.Linear(8, 2).to(device)


@pytest.mark.parametrize("waits", [False, True])
def test_a_batch_from_another_stream(record, stream, waits):
    garbage = itertools.count()

    def program():
        model = seeded_model("cuda")
        stream[0] = 1
        batch = torch.ones(4, 8).cuda()  # the writer
        stream[0] = 0
        raw(batch)[...] = next(garbage)
        rows = batch[1:]  # a view needs no wait
        if waits:
            raw(batch)[...] = 1
        model(rows)

    report = bisect_repro.compare(record(program), record(program))
    if waits:
        assert report.verdict == "identical", str(report)
        return
    finding = only_finding(report, "corruption")
    assert ("# the writer" in sources(finding), "wait_stream" in finding.fix[0]) == (True, True)


def into_new_memory(values):
    return values.to("cpu", non_blocking=True)


def into_a_buffer(values):
    return torch.empty(values.shape).copy_(values, non_blocking=True)


@pytest.mark.parametrize("copy", [into_new_memory, into_a_buffer, torch.inference_mode()(into_new_memory)])
@pytest.mark.parametrize("waits", [False, True])
def test_a_copy_to_the_host(record, copy, waits):
    garbage = itertools.count()

    def program():
        with torch.no_grad():
            copied = copy(seeded_model("cuda")(torch.ones(4, 8).cuda()))
        raw(copied)[...] = next(garbage)
        rows = copied[1:]
        if waits:
            raw(copied)[...] = 1
        rows.sum().item()

    report = bisect_repro.compare(record(program), record(program))
    if waits:
        assert report.verdict == "identical", str(report)
        return
    finding = only_finding(report, "corruption")
    assert (finding.op, "non_blocking=True" in sources(finding)) == ("aten.sum", True)


def test_a_difference_is_followed_through_such_a_copy(contrast):
    def program(faulty):
        torch.cuda.default_generators[0].manual_seed(int(faulty))
        seeded = torch.randn(4, 8, device="cuda").to("cpu", non_blocking=True)
        seeded_model("cpu")(seeded)

    only_finding(contrast(program), "rng")


def test_only_a_side_stream_is_numbered(record, stream):
    def program():
        for stream[0] in (0, 5000, 0):
            torch.ones(3, device="cuda")

    with Reader(record(program)) as run:
        assert [event.setting("stream") for event in run.events(0, "op")] == [None, 1, None]

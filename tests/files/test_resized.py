"""Runs whose shapes change at every step: their captures stay small, and every event keeps its own shapes."""

import json

import h5py
import numpy as np
import pytest
import torch
from capture_damage import rewrite
from support import batch, mlp, only_finding, update

import bisect_repro
from bisect_repro.comparison.runs import Runs
from bisect_repro.errors import CaptureFileError
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.quick

STEPS = 40


def train(rows_at=lambda step: 20 + step, before=None):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        if before:
            before(step, model)
        update(model, optimizer, *batch(step, rows_at(step)))


def size_without_values(path):
    with h5py.File(path) as file:
        return sum(file[name].nbytes for name in file if name != "heap")


def test_new_shapes_cost_less_than_the_events_do(record):
    fixed, changing = record(train, lambda step: 40), record(train)
    assert size_without_values(changing) < 1.5 * size_without_values(fixed)


def test_each_event_has_its_own_shapes_strides_and_sizes(record):
    with Reader(path := record(train)) as run:
        for step in (0, 1, STEPS - 1):
            sites = {(event.site.op, event.site.module): event.site for event in run.events(step)}
            rows = 20 + step
            assert dict(sites["aten.randn", None].arguments)["size"] == f"[{rows}, 8]"
            layouts = {(slot.shape, slot.strides) for slot in sites["aten.mm", "0"].slots}
            assert {((16, rows), (1, 16)), ((rows, 8), (8, 1))} <= layouts
    with bisect_repro.load(path) as trace:
        assert trace.activation(STEPS - 1, "0").shape == (19 + STEPS, 16)


def test_another_shape_is_found_at_its_step(record):
    report = bisect_repro.compare(record(train), record(train, lambda step: 20 + step + (step == 33)))
    assert only_finding(report, "config", 33).op == "aten.randn"


def log_a_norm(step, model):
    model[0].weight.detach().norm()


@pytest.fixture
def aligned(monkeypatch):
    """The steps that a comparison walks one by one."""
    steps, align = set(), Runs._align
    monkeypatch.setattr(Runs, "_align", lambda runs, step: steps.add(step) or align(runs, step))
    monkeypatch.setattr("bisect_repro.api.gather_details", lambda *_: None)
    return steps


def test_a_harmless_difference_is_cleared_in_bulk_whatever_the_shapes(record, aligned):
    paths = record(train), record(lambda: train(before=log_a_norm))
    assert bisect_repro.compare(*paths).verdict == "equivalent"
    assert len(aligned) < 6


def test_the_same_bytes_in_another_shape_are_not_cleared_with_it(contrast, aligned):
    def run(faulty):
        def before(step, model):
            shape = (8, 16) if faulty and step == 30 else (16, 8)
            torch.zeros(128).view(shape).add(model[0].weight.detach().view(shape))
            if faulty:
                log_a_norm(step, model)

        train(before=before)

    contrast(run)
    assert 30 in aligned and 20 not in aligned


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line | {"sites": [10**6] * len(line["sites"])},
        lambda line: line | {"fingerprints": "00"},
        lambda line: line | {"changes": line["changes"].replace("[[0,", "[[99,")},
        lambda line: line | {"changes": line["changes"].replace(",8]", ",-8]")},
        lambda line: [],
    ],
)
def test_damaged_sizes_are_refused(record, damage, tmp_path):
    def change(tables):
        lines = map(json.loads, tables["metadata"].tobytes().splitlines())
        changed = [[what, damage(value) if what == "resized" else value] for what, value in lines]
        tables["metadata"] = np.frombuffer("\n".join(map(json.dumps, changed)).encode(), np.uint8)

    rewrite(record(train), tmp_path / "damaged.h5", change)
    with pytest.raises(CaptureFileError, match="is damaged"), Reader("damaged.h5") as run:
        list(run.events(5))

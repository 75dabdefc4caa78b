"""Steps that repeat a harmless difference are cleared in bulk. That must never hide one that matters."""

import gc
import time
import weakref

import pytest
import torch
from support import batch, fit, mlp, only_finding, update

import bisect_repro
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scanner

STEPS = 40


def logging_run(extra, fault_at=None):
    def before(step, model):
        torch.tensor(time.perf_counter()).add(1)
        if extra:
            model[0].weight.detach().norm()
        if extra and step % 10 == 9:
            model[3].weight.detach().sum()

    fit(STEPS, before=before, prepare=lambda step, inputs: inputs * (2.0 if step == fault_at else 1.0))


def test_bulk_and_step_by_step_scans_agree(record, monkeypatch):
    paths = record(logging_run, False), record(logging_run, True)
    aligned, align = [], Runs._align
    monkeypatch.setattr(Runs, "_align", lambda runs, step: aligned.append(step) or align(runs, step))
    monkeypatch.setattr("bisect_repro.api.gather_details", lambda *_: None)
    quick = bisect_repro.compare(*paths).to_dict()
    assert len(set(aligned)) < 6
    monkeypatch.setattr(Scanner, "_skip_repeats", lambda *_: 0)
    assert quick == bisect_repro.compare(*paths).to_dict()
    assert (quick["verdict"], len(set(aligned)) >= STEPS) == ("equivalent", True)


@pytest.mark.parametrize("step", [2, 3, 19, 20, STEPS - 1])
def test_a_fault_among_repeats_is_found(record, step):
    only_finding(bisect_repro.compare(record(logging_run, False), record(logging_run, True, step)), "config", step)


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
@pytest.mark.parametrize("digest", ["host", "device"])
def test_no_tensor_is_kept_alive(level, digest):
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    model[0].register_forward_hook(lambda _, given, output: seen.extend(map(storage_ref, (*given, output))))
    gc.disable()  # reference counts alone must do it, as they do without us
    try:
        with bisect_repro.capture("a.h5", level=level, digest=digest):
            update(model, optimizer, *batch(0))
            seen.append(storage_ref(model[0].weight.grad))
            optimizer.zero_grad()
            assert [ref() for ref in seen] == [None] * 3
    finally:
        gc.enable()


def storage_ref(tensor):
    return weakref.ref(tensor.untyped_storage())


def test_a_wrong_permutation_is_blamed_on_its_argument(contrast):
    def train(faulty):
        def shuffle_axes(step, inputs):
            return inputs.view(12, 2, 2, 2).permute(*((0, 3, 2, 1) if faulty else (0, 2, 3, 1))).reshape(12, 8)

        fit(prepare=shuffle_axes)

    assert contrast(train).findings[0].op == "aten.permute"

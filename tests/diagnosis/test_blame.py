"""Reports name the line at fault, give a fix that fits it, and say whether the training itself is affected."""

import functools

import numpy as np
import pytest
import torch
from support import batch, capture, compare_json, evidence, fit, mlp, only_finding, script, update
from torch import nn
from torch.utils.checkpoint import checkpoint

import bisect_repro


def preview(step, model):
    if step == 1:
        with torch.no_grad(), torch.random.fork_rng():
            model(torch.tensor(np.random.default_rng().normal(size=(4, 8)), dtype=torch.float32))


@pytest.mark.parametrize("level", ["ops", "steps"])
def test_a_preview_that_differs_is_said_not_to_reach_the_training(contrast, level):
    report = contrast(lambda _: fit(before=preview), level=level)
    assert "every loss, gradient and update agrees through step 3" in evidence(only_finding(report, "rng", 1))


def test_a_preview_that_differs_hides_no_later_fault_in_the_training(contrast, tmp_path):
    report = contrast(lambda faulty: fit(before=preview, prepare=lambda step, x: x * (1 + (faulty and step == 3))))
    assert [(finding.cause, finding.step) for finding in report.findings] == [("rng", 1), ("config", 3)]
    assert "The training itself first differs at step 3" in evidence(report.findings[0])
    assert not any("same verdict" in line for line in report.save_bundle(tmp_path / "ticket.zip"))


def test_state_that_a_preview_leaves_does_reach_the_training(contrast):
    report = contrast(lambda _: fit(before=preview, build=lambda: nn.Sequential(nn.BatchNorm1d(8), mlp())))
    assert "does not reach" not in evidence(only_finding(report, "rng", 1))


def test_stale_gradients_under_accumulation(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model = mlp(0.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(6):
            model(batch(number)[0]).mean().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
            if faulty and number == 1:
                model(batch(9)[0]).max().backward()  # saliency

    assert only_finding(contrast(train), "state-reuse", 1).origin[0].source.endswith("# saliency")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_draws_anew(contrast, reentrant):
    def train(checkpointed, preserve):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        inputs, labels = batch(0)
        options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
        forward = (lambda x: checkpoint(model, x, **options)) if checkpointed else model
        update(forward, optimizer, inputs.requires_grad_(), labels)

    finding = only_finding(contrast(lambda faulty: train(faulty, False)), "rng", 0)
    assert "preserve_rng_state" in finding.fix[0]
    assert "draws anew" not in str(contrast(lambda faulty: train(faulty, True)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.scale = Doubled.scale
        return values * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.scale  # by hand


def test_an_op_in_the_users_own_backward_has_its_own_line(contrast):
    def train(faulty):
        Doubled.scale = 3 if faulty else 2
        torch.manual_seed(0)
        Doubled.apply(mlp()(batch(0)[0])).sum().backward()

    finding = only_finding(contrast(train), "config")
    assert (finding.phase, finding.stack[0].source.endswith("# by hand")) == ("backward", True)


def test_the_line_that_left_eval_mode_on(record):
    def validate(step, model):
        if step == 1:
            model.eval()
            model.train()
        if step == 2:
            model.eval()  # left on

    plain, left = record(fit), record(lambda: fit(before=validate))
    for paths in ((plain, left), (left, plain)):
        assert only_finding(bisect_repro.compare(*paths), "config", 2).origin[0].source.endswith("# left on")


def test_the_fix_fits_the_generator_on_that_line(contrast):
    def usual(_, inputs):
        return inputs + np.random.default_rng().random()

    def legacy(_, inputs):
        return inputs + np.random.RandomState().rand()

    fixes = [contrast(lambda _, each=each: fit(1, prepare=each)).findings[0].fix[0] for each in (usual, legacy)]
    assert (fixes[0], fixes[1].startswith("Use a fixed seed at ")) == ("numpy.random.default_rng(0)", True)


def test_rows_that_an_augmentation_spares_are_not_taken_for_a_shuffle(contrast):
    rows = np.random.default_rng(0).normal(size=(12, 8)).astype("float32")

    def train(faulty):
        def prepare(step, _):
            erased = rows.copy()
            erased[slice(4, 12) if faulty else slice(0, 8), int(faulty)] *= step == 0
            return torch.from_numpy(erased)

        fit(2, prepare=prepare)

    assert only_finding(contrast(train), "data", 1).summary == "the values that enter the run differ"


HELPER = """
    from collections import Counter

    def log_names(names):
        return list(set(names))

    def vocabulary(texts):
        counts = Counter()
        for text in texts:
            counts.update(set(text.split()))
        return {word: number for number, word in enumerate(counts)}
"""
TRAIN = """
    import os, bisect_repro, helper
    from helper import vocabulary as build
    os.environ["PYTHONHASHSEED"] = "0"
    print(helper.log_names("xyz"))
    text = "a b c d e f g h a b"
    numbers = build([text])
    with bisect_repro.capture() as run:
        run.data("tokens", [numbers[word] for word in text.split()])
"""


def test_a_set_in_a_helper_module_that_runs_no_op():
    script(HELPER, "helper.py")
    for name, seed in (("a.h5", "1"), ("b.h5", "2")):
        capture(name, script(TRAIN), env={"PYTHONHASHSEED": seed})
    (finding,) = compare_json("a.h5", "b.h5")[1]["findings"]
    assert (finding["cause"], finding["confidence"]) == ("hash-order", "possible")
    assert "helper.py:10" in " ".join(finding["evidence"])
    assert "set only after Python has started" in " ".join(finding["evidence"])


def test_a_cached_tensor_that_an_extra_call_changes_in_place(contrast):
    def train(faulty):
        offset = functools.cache(lambda: torch.linspace(0, 1, 2))

        def shift(layer, inputs, output):
            return output + offset().mul_(0.9)  # shared

        def build():
            model = mlp(0.0)
            model[-1].register_forward_hook(shift)
            return model

        def probe(step, model):
            if faulty and not step:
                model(batch(9)[0])  # extra

        fit(2, build=build, before=probe)

    origin = only_finding(contrast(train), "state-reuse", 0).origin
    assert [frame.source.rpartition("# ")[2] for frame in origin[:2]] == ["shared", "extra"]


class Unsharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (row * 2 for row in batch(0)[0])


def test_a_stream_that_every_worker_repeats(contrast):
    def train(faulty):
        torch.manual_seed(0)
        model = mlp(0.0)
        for rows in torch.utils.data.DataLoader(Unsharded(), batch_size=4, num_workers=2 * faulty):
            model(rows)

    report = contrast(train)
    assert "same num_workers" in only_finding(report, "data", 1).fix[0]
    assert "changes nothing" not in str(report)


def test_nothing_is_claimed_of_steps_that_were_not_recorded(contrast):
    report = contrast(lambda _: fit(6, before=preview), steps="0:3")
    assert "every recorded loss, gradient and update agrees through step 2" in evidence(report.findings[0])

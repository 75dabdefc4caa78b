"""A fault beside a difference that could pass for its cause."""

import argparse
import itertools
import random

import numpy as np
import pytest
import torch
from support import capture, compare_json, evidence, fit, mlp, only_finding, script
from torch import nn

pytestmark = pytest.mark.quick

LEVELS = ["ops", "layers", "steps"]


@pytest.fixture
def with_threads():
    """Run B gets two threads."""
    before = torch.get_num_threads()
    yield lambda second: torch.set_num_threads(1 + second)
    torch.set_num_threads(before)


def leaky(slope):
    return lambda: nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(slope), nn.Linear(16, 2))


@pytest.mark.parametrize("level", ["layers", "steps"])
def test_threads_do_not_explain_a_large_error(contrast, with_threads, level):
    def train(faulty):
        with_threads(faulty)
        fit(build=leaky(0.5 if faulty else 0.01))

    finding = only_finding(contrast(train, level=level), "unexplained", 0)
    assert "The thread count can only change the rounding" in evidence(finding)


def test_threads_that_do_round_differently_give_way_to_the_larger_fault(contrast, with_threads):
    def train(faulty):
        with_threads(faulty)

        def centred(_, inputs):
            return inputs - torch.stack([row.sum() for row in torch.randn(8, 200_000)]) / 500

        fit(1, build=leaky(0.5 if faulty else 0.01), prepare=centred)

    findings = contrast(train).findings
    assert [(finding.cause, finding.op) for finding in findings] == [
        ("config", "aten.leaky_relu"),
        ("threads", "aten.sum"),
    ]


def test_a_mean_that_cancels_to_nothing_is_still_rounding(contrast, with_threads):
    class Residue(nn.Module):
        def forward(self, _):
            return readings.sum()

    class Net(nn.Sequential):
        def forward(self, inputs):
            return self[1](inputs + self[0](inputs))

    half = torch.randn(100_000, generator=torch.Generator().manual_seed(0)) / 1e4
    readings = torch.cat([half, -half.flip(0)[1:], -half[-1:]])

    def train(faulty):
        with_threads(faulty)
        fit(1, build=lambda: Net(Residue(), mlp(0.0)))

    finding = only_finding(contrast(train), "threads", 0)
    assert finding.difference["relative_error"] > 0.01


def test_a_run_id_beside_a_changed_argument_in_one_record(contrast):
    def train(faulty):
        args = argparse.Namespace(run_id=random.Random().randrange(10**9), slope=0.5 if faulty else 0.01)
        fit(build=leaky(args.slope))

    assert only_finding(contrast(train), "config", 0).alternatives == []


@pytest.mark.parametrize("level", LEVELS)
def test_a_run_name_beside_other_initial_weights(contrast, level):
    def train(faulty):
        def build():
            torch.manual_seed(faulty)
            model = mlp()
            print(f"run-{random.Random().randrange(10**9)}")
            return model

        fit(build=build)

    assert only_finding(contrast(train, level=level), "rng", 0).subject == "PyTorch's CPU generator"


def test_a_mode_that_changes_nothing_beside_a_changed_argument(contrast):
    def train(faulty):
        fit(build=leaky(0.5 if faulty else 0.01), before=lambda _, model: model.train(not faulty))

    assert only_finding(contrast(train), "config", 0).subject == "negative_slope"


@pytest.mark.parametrize("level", LEVELS)
def test_labels_of_a_group_beside_a_changed_rate(contrast, level):
    jobs = itertools.count()

    def train(faulty):
        def optimize(parameters):
            group = {"params": parameters, "name": f"job-{next(jobs)}", "job": next(jobs)}
            return torch.optim.SGD([group], lr=0.2 if faulty else 0.1)

        fit(optimize=optimize)

    assert (
        only_finding(contrast(train, level=level), "config", 0).summary == "the runs differ in the learning rate (lr)"
    )


def test_a_link_by_names_alone_is_only_possible(contrast):
    def on_one_line(_, inputs):
        return inputs + torch.from_numpy(np.random.default_rng().random(8, dtype="float32"))

    def on_two_lines(_, inputs):
        noise = np.random.default_rng().random(8, dtype="float32")
        return inputs + torch.from_numpy(noise)

    findings = [contrast(lambda _, each=each: fit(1, prepare=each)).findings[0] for each in (on_one_line, on_two_lines)]
    assert [(each.cause, each.confidence) for each in findings] == [("rng", "likely"), ("rng", "possible")]


HELPERS = """
    import random
    import numpy as np

    def run_name():
        return f"run-{random.randrange(10**9)}"

    def noise():
        return np.random.default_rng().normal(size=(32, 4))

    def held_in(rows):
        return list(set(rows))
"""
TRAIN = """
    import os, numpy as np, bisect_repro, helpers
    name = helpers.run_name()
    rows = np.arange(128.0).reshape(32, 4)
    {fault}
    rows = rows[helpers.held_in(np.arange(32))]
    with bisect_repro.capture() as run:
        run.data("rows", rows)
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("if os.environ['SIDE'] == 'b': rows[[2, 7]] = rows[[7, 2]]", "data"), ("rows = rows + helpers.noise()", "rng")],
)
def test_draws_and_sets_in_a_helper_module(fault, cause):
    script(HELPERS, "helpers.py")
    for side in "ab":
        capture(f"{side}.h5", script(TRAIN.format(fault=fault)), env={"SIDE": side})
    (finding,) = compare_json("a.h5", "b.h5")[1]["findings"]
    assert finding["cause"] == cause
    assert cause != "rng" or finding["subject"] == "a private NumPy generator"


def test_a_value_on_the_command_line_is_configuration_whatever_the_names_say():
    source = """
        import random, sys, numpy as np, bisect_repro
        settings = [random.random(), float(sys.argv[1])]
        with bisect_repro.capture() as run:
            run.record("y", np.ones(3) * settings[1], inputs={"gain": settings[1]})
    """
    capture("a.h5", script(source), "0.5")
    capture("b.h5", script(source), "0.25")
    finding = compare_json("a.h5", "b.h5")[1]["findings"][0]
    assert (finding["cause"], finding["confidence"]) == ("config", "likely")

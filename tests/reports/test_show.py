"""`show`: what one capture holds, and the risks it already shows."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from report_support import SHOWN_MARKUP, program, write_hostile_pair
from support import FIXTURES, capture, fit, script

import bisect_repro


@pytest.fixture
def show(capsys):
    def show(*arguments):
        done = program(capsys, "show", *arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out, parse_constant=pytest.fail)

    return show


def record_arrays(**arrays):
    with bisect_repro.capture("a.h5") as run:
        for name, array in arrays.items():
            run.record(name, array)
    return "a.h5"


def test_what_a_capture_holds(record, show, capsys):
    path = record(fit)

    held, text = show(path)["capture"], program(capsys, "show", path).out

    assert (held["steps"], held["level"], held["status"], held["risks"]) == (4, "ops", "complete", [])
    assert sum(held["kinds"].values()) == held["events"] and held["kinds"]["loss"] == 4
    assert {"name": "2", "type": "Dropout"} in held["layers"]
    assert held["environment"]["torch"] == torch.__version__
    assert "in 4 steps" in text and "2 (Dropout)" in text and "No unseeded generator" in text


class Rooted(torch.nn.Linear):
    def forward(self, rows):
        masked = super().forward(rows).masked_fill(torch.eye(4, dtype=torch.bool), -torch.inf)
        return (masked.softmax(-1) + rows).sqrt()


def train_on(last_value):
    def train():
        torch.manual_seed(0)
        model = torch.nn.Sequential(Rooted(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for value in (1.0, 1.0, last_value, 1.0):
            optimizer.zero_grad()
            model(torch.full((4, 4), value)).sum().backward()
            optimizer.step()

    return train


@pytest.mark.parametrize("budget", [2**20, 1])
@pytest.mark.parametrize(("value", "loss_step", "op"), [(-2.0, 2, "aten.sqrt"), (0.0, 3, "aten.div")])
def test_the_op_that_makes_a_nan_is_named(record, show, capsys, value, loss_step, op, budget):
    path = record(train_on(value), budget=budget)

    found = show(path)["capture"]["not_finite"]

    assert (found["op"], found["step"]) == (op, 2), found["text"]
    assert "sqrt" in found["stack"][0]["source"]
    assert f"The loss has a NaN or an infinity at step {loss_step}" in program(capsys, "show", path).out


def softmax_by_hand(scores):
    powers = scores.exp()
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("compute", "op", "told"),
    [
        (lambda hidden: softmax_by_hand(hidden * 1e3), "aten.exp", "aten.div at "),
        (lambda hidden: hidden.half() * 6e4, "loss", "It comes from aten._to_copy at "),
    ],
)
def test_an_overflow_is_named_before_the_nan_that_it_becomes(record, show, compute, op, told):
    def train():
        torch.manual_seed(0)
        compute(torch.nn.Linear(4, 4)(torch.full((4, 4), 9.0))).sum().backward()

    found = show(record(train))["capture"]["not_finite"]
    assert found["op"] == op and told in found["text"], found["text"]


def test_an_update_that_divides_by_zero_is_named(record, show):
    def train():
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        for _ in range(2):
            model(torch.zeros(2, 4)).sum().backward()
            optimizer.step()

    found = show(record(train))["capture"]["not_finite"]
    assert (found["op"], found["step"]) == ("aten.addcdiv_", 0), found["text"]


class Masked(torch.nn.Module):
    def forward(self, rows):
        return rows.masked_fill(torch.arange(16) == 0, -torch.inf)


class Root(torch.nn.Module):
    def forward(self, rows):
        return (rows + self.shift).sqrt()


@pytest.mark.parametrize(("bad_step", "layer", "is_measured"), [(110, "3", True), (105, "", False)])
def test_a_late_nan_is_not_blamed_on_a_mask_that_was_seldom_measured(record, show, bad_step, layer, is_measured):
    def train():
        model = torch.nn.Sequential(torch.nn.Linear(16, 16), Masked(), torch.nn.Softmax(-1), Root())
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(bad_step + 1):
            model[3].shift = -2 if step == bad_step else 1
            model(torch.ones(8 + step, 16)).mean().backward()
            optimizer.step()

    found = show(record(train, level="layers", budget=0))["capture"]["not_finite"]
    assert (found["module"], found["step"]) == (layer, bad_step), found["text"]
    assert (f"--steps {bad_step}:" not in found["text"]) == is_measured


def test_the_infinities_of_a_mask_are_no_finding(record, show):
    assert show(record(train_on(1.0)))["capture"]["not_finite"] is None


def test_one_step(record, show, capsys, monkeypatch):
    path = record(fit)
    monkeypatch.setenv("COLUMNS", "40")

    step, text = show(path, "--step", 1), program(capsys, "show", path, "--step", 1).out

    tensors = {tensor["name"]: tensor for tensor in step["tensors"]}
    assert (tensors["activation/0"]["shape"], tensors["activation/0"]["kept"]) == ([12, 16], "values")
    assert {"activation/.", "activation-gradient/3", "parameter-gradient/0.bias", "loss/loss"} <= tensors.keys()
    assert [event["module"] for event in step["events"] if event["op"] == "aten.addmm"] == ["0", "3"]
    assert "aten.addmm" in text
    too_wide = [line for line in text.splitlines() if len(line) > 40]
    assert [line for line in too_wide if " " in line.strip()] == []  # a path stays whole, however long it is


def test_statistics_leave_out_what_is_not_finite(show, capsys):
    path = record_arrays(x=np.array([0, 3, -4, np.nan, np.inf]), empty=np.zeros(0), huge=np.array([1e308, 1e308]))

    x, empty, huge = (tensor["statistics"] for tensor in show(path, "--tensor", "*")["tensors"])

    measured = {"min": -4, "max": 3, "mean": pytest.approx(-1 / 3), "std": pytest.approx(np.std([0, 3, -4])), "norm": 5}
    assert x == measured | {"zeros": 1, "NaN": 1, "infinite": 1}
    assert empty == {"zeros": 0, "NaN": 0, "infinite": 0} and huge["max"] == 1e308
    assert "min -4, max 3" in program(capsys, "show", path, "--tensor", "x").out


def test_beyond_the_budget_only_the_norm_is_known(record, show, capsys):
    full, sketched = record(fit), record(fit, budget=0)

    exact, estimated = (show(path, "--step", 0, "--tensor", "activation/0")["tensors"][0] for path in (full, sketched))
    refused = program(capsys, "show", sketched, "--tensor", "activation/0", "--export", "x.npz")

    assert estimated["kept"] == "sketch"
    assert estimated["statistics"] == {"estimated norm": pytest.approx(exact["statistics"]["norm"], rel=0.5)}
    assert refused.status == 2 and "--budget" in refused.err and not Path("x.npz").exists()


def test_export(record, capsys):
    path = record(fit)

    done = program(capsys, "show", path, "--tensor", "activation/0", "--tensor", "3.w*", "--export", "x.npz")

    assert done.status == 0 and "wrote 8 tensors" in done.err
    assert done.out == ""
    with np.load("x.npz") as exported, bisect_repro.load(path) as trace:
        np.testing.assert_array_equal(exported["2/activation/0"], trace.activation(2, "0"))
        np.testing.assert_array_equal(
            exported["3/parameter-gradient/3.weight"], trace.parameter_gradient(3, "3.weight")
        )


def test_export_widens_bfloat16_and_keeps_names_from_becoming_paths(capsys):
    path = record_arrays(**{"../../x": torch.tensor([1.5], dtype=torch.bfloat16), ".._.._x": np.ones(1)})

    done = program(capsys, "show", path, "--step", 0, "--export", "x.npz")

    assert "1 widened to float32" in done.err
    with np.load("x.npz") as exported:
        assert {key: value.tolist() for key, value in exported.items()} == {
            "0/record/.._.._x": [1.5],
            "0/record/.._.._x_": [1.0],
        }


def test_only_unseeded_generators_that_are_drawn_from_are_risks(record, show):
    def train():
        np.random.default_rng()
        np.random.default_rng(3).random()
        random.seed(1)
        random.random()
        loose = np.random.default_rng()
        fit(before=lambda *_: loose.random())

    (risk,) = show(record(train))["capture"]["risks"]

    assert risk["cause"] == "rng" and "was given no seed" in risk["summary"]
    assert "loose.random()" in risk["stack"][0]["source"] and "loose = " in risk["origin"][0]["source"]


def test_a_generator_that_was_never_seeded_and_an_op_that_races(show, capsys):
    text = (FIXTURES / "atomic_reduction.py").read_text().replace("torch.manual_seed(0)", "")
    capture("a.h5", script(text))

    unseeded, racing = show("a.h5")["capture"]["risks"]

    assert "never seeded" in unseeded["summary"] and unseeded["fix"] == ["torch.manual_seed(0)"]
    assert racing["cause"] == "atomic-reduction" and racing["stack"][0]["source"].endswith("# fault")
    assert "torch.use_deterministic_algorithms(True)" in program(capsys, "show", "a.h5").out


def test_an_unseeded_generator_in_a_loader_worker(show):
    capture("a.h5", FIXTURES / "rng_in_worker.py")

    assert [risk["stack"][0]["source"].endswith("# fault") for risk in show("a.h5")["capture"]["risks"]] == [True]


@pytest.mark.parametrize("options", [[], ["--step", "0"], ["--tensor", "*"]])
def test_markup_stays_text(options, capsys):
    text = program(capsys, "show", write_hostile_pair()[0], *options).out

    assert SHOWN_MARKUP[:20] in " ".join(text.split())
    assert all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.h5"], "does not exist"),
        (["a.h5", "--step", "9"], "has no step 9"),
        (["a.h5", "--tensor", "y"], "There are record/x"),
        (["a.h5", "--export", "x.npz"], "Choose what to export"),
        (["a.h5", "--step", "0", "--export", "a.h5"], "must end with .npz"),
    ],
)
def test_bad_requests(arguments, says, capsys):
    record_arrays(x=np.ones(3))

    done = program(capsys, "show", *arguments)

    assert (done.status, done.out) == (2, "") and says in done.err and "Traceback" not in done.err

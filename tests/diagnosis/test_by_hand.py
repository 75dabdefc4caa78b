"""Causes told from what a NumPy script records itself."""

import dataclasses
import json
import random
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch
from support import FIXTURES, capture, evidence, only_finding, run, script, sources

import bisect_repro
from bisect_repro.errors import UsageError

TABLE = np.random.default_rng(1).normal(size=(64, 6)).astype("float32")


def train(run, fault="", start=None, steps=range(6)):
    """A recurrent cell. Most faults strike in step 3. Returns what a checkpoint would hold."""
    rng = np.random.default_rng(None if fault == "unseeded" else 0)
    print("run", random.randrange(10**6))
    weights = {"input": rng.normal(size=(6, 8)).astype("float32"), "loop": np.eye(8, dtype="float32")}
    weights, h = start or (weights, np.zeros((8, 8), "float32"))
    run.parameters(weights)
    for step in steps:
        now = fault if step == 3 else ""
        x = TABLE[step * 8 : step * 8 + 8]
        x = {"changed": x + np.eye(8, 6, dtype="float32"), "reversed": x[::-1], "double": x.astype(float)}.get(now, x)
        if now in ("predict", "preview"):
            h = np.tanh(h + 1)
        if now == "preview":
            run.record("preview", h)
        if now == "clip":
            weights = {name: value.clip(-0.1, 0.1) for name, value in weights.items()}
        if now == "extra draw":
            rng.integers(10)
        run.data("x", x)
        run.state("h", h)
        gain = 2.0 if now == "gain" else 1.0
        scaled = x * 3 if now == "unrecorded input" else x * 2
        h_in, h = h, np.tanh(gain * scaled @ weights["input"] + h @ weights["loop"])
        h = {"bug": h * 2, "rounding": np.nextafter(h, 2)}.get(now, h)
        run.record("cell", h, inputs={"x": scaled, "h": h_in, "gain": gain, **weights})
        error = h + (0 if start or fault == "quiet" else rng.normal(size=h.shape).astype("float32"))
        run.record("loss", np.square(error).mean())
        gradients = {"input": x.T @ error, "loop": h_in.T @ error}
        run.gradients(gradients)
        rate = 0.02 if now == "rate" else 0.01
        run.config(rate=rate)
        weights = {name: weights[name] - rate * gradients[name] for name in weights}
        run.step(weights)
    return weights, h


def recorded(path, function, *arguments, **options):
    with bisect_repro.capture(path) as run:
        return function(run, *arguments, **options)


def contrast(function, a, b, **options):
    recorded("a.h5", function, a)
    recorded("b.h5", function, b)
    return bisect_repro.compare("a.h5", "b.h5", **options)


@pytest.mark.parametrize(
    ("fault", "cause", "confidence", "says", "line"),
    [
        ("extra draw", "rng", "possible", "an extra draw in run B", "rng.integers(10)"),
        ("changed", "data", "likely", "changed values in 6 of 8 rows", 'run.data("x", x)'),
        ("reversed", "data", "likely", "same rows arrive in another order", 'run.data("x", x)'),
        ("double", "precision", "likely", "float32 in run A and float64 in run B", 'run.data("x", x)'),
        ("predict", "state-reuse", "likely", "In run A, the state h still holds", 'run.state("h", h)'),
        ("preview", "state-reuse", "likely", "holds what preview gave", 'run.record("preview", h)'),
        ("clip", "state-reuse", "likely", "run B changed the input input of cell", 'run.record("cell"'),
        ("gain", "config", "likely", "gain of cell is 1 in run A and 2 in run B", 'run.record("cell"'),
        ("rate", "config", "likely", "rate is 0.01 in run A and 0.02 in run B", "run.config(rate=rate)"),
        ("bug", "unexplained", "possible", "named inputs of cell are identical", 'run.record("cell"'),
        ("rounding", "unexplained", "possible", "of the size of rounding", 'run.record("cell"'),
        ("unrecorded input", "unexplained", "possible", "The input x of cell differs", 'run.record("cell"'),
    ],
)
def test_causes(fault, cause, confidence, says, line):
    finding = only_finding(contrast(train, "", fault), cause, 3)
    assert finding.confidence == confidence
    assert says in evidence(finding)
    assert line in sources(finding)


def test_an_unseeded_generator_is_named_and_a_bystander_is_not():
    finding = only_finding(contrast(train, "unseeded", "unseeded"), "rng", 0)
    assert (finding.confidence, finding.subject) == ("possible", "a private NumPy generator")  # tied by names alone
    assert "default_rng(None" in finding.origin[0].source


def test_equal_runs_agree_and_say_what_was_not_seen():
    report = contrast(train, "", "")
    assert (report.exit_code, report.findings) == (0, [])
    assert "compared only where the script recorded it" in str(report)


def test_a_run_that_starts_from_the_last_one():
    weights, h = recorded("a.h5", train, "quiet")
    recorded("b.h5", train, "quiet", (weights, h * 0))
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), "state-reuse", 0)
    assert "weights that run A ended with" in evidence(finding)


def test_a_resumed_run_is_lined_up_and_its_lost_state_is_named():
    recorded("whole.h5", train, "quiet")
    weights, h = recorded("half.h5", train, "quiet", steps=range(2))
    recorded("good.h5", train, "quiet", (weights, h), range(2, 6))
    recorded("bad.h5", train, "quiet", (weights, h * 0), range(2, 6))
    assert bisect_repro.compare("whole.h5", "good.h5").verdict == "equivalent"
    finding = only_finding(bisect_repro.compare("whole.h5", "bad.h5"), "config", 2)
    assert finding.fix == ["Save h in the checkpoint, and load it."]


@pytest.mark.parametrize(("fault", "cause"), [("rounding", "threads"), ("bug", "unexplained")])
def test_threads_are_blamed_for_rounding_and_for_nothing_larger(fault, cause):
    for path, threads, its_fault in (("a.h5", 1, ""), ("b.h5", 2, fault)):
        with threadpoolctl.threadpool_limits(threads, "blas"):
            recorded(path, train, its_fault)
    finding = only_finding(bisect_repro.compare("a.h5", "b.h5"), cause, 3)
    assert (finding.fix == ["threadpoolctl.threadpool_limits(1)"]) == (cause == "threads")


def test_a_tolerant_comparison_passes_rounding_and_names_a_jump():
    assert contrast(train, "", "rounding", tolerant=True).verdict == "equivalent"
    recorded("c.h5", train, "bug")
    assert bisect_repro.compare("a.h5", "c.h5", tolerant=True).findings[0].module == "cell"


def test_state_that_unrecorded_work_changed_is_only_possible():
    def count(run, faulty):
        total = np.zeros(3)
        for step in range(4):
            run.state("total", total)
            total = total + 1 + (faulty and step == 1)
            run.step()

    assert only_finding(contrast(count, False, True), "state-reuse", 2).confidence == "possible"


Point = namedtuple("Point", "x y")
Box = dataclasses.make_dataclass("Box", ["inside"])
CONTAINERS = {
    "long list": lambda last: [np.zeros(1)] * 5000 + [np.array([last])],
    "deep": lambda last: [[[[[[[[{"a": last}]]]]]]]],
    "tuple keys": lambda last: {("a", 1): last, 2.5: 0},
    "named tuple": lambda last: Point(np.zeros(2), last),
    "dataclass": lambda last: Box({"weight": last, "bias": None}),
    "other keys": lambda last: {"same": 0, f"key {last}": 0},
    "other length": lambda last: [np.zeros(2)] * last,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_no_part_of_a_container_is_passed_over(kind):
    assert contrast(lambda run, last: run.record("tree", CONTAINERS[kind](last)), 1, 2).verdict == "diverged"


def test_ops_behind_a_framework_tensor_are_still_followed():
    def work(run, seed):
        x = torch.rand(4, generator=torch.Generator().manual_seed(seed))
        run.record("double", x * 2, inputs={"x": x})

    assert only_finding(contrast(work, 1, 2), "rng").op == "aten.rand"


def test_bad_values_are_refused():
    loop = []
    loop.append(loop)
    with bisect_repro.capture("a.h5") as run:
        for call, message in (
            (lambda: run.record("y", 1, inputs=[1]), "inputs must be a dict"),
            (lambda: run.record("y", 1, phase="later"), "Unknown phase"),
            (lambda: run.record("y", None), "not numbers"),
            (lambda: run.state(np.zeros(2), "h"), "The name comes first"),
            (lambda: run.data("x", loop), "contains itself"),
            (lambda: run.parameters({"a.b": 1, "a": {"b": 2}}), "both called 'a.b'"),
        ):
            with pytest.raises(UsageError, match=message):
                call()


def test_with_no_path_and_no_launcher_nothing_is_written():
    with bisect_repro.capture() as run:
        train(run)
    assert not list(Path().iterdir())


def test_under_the_launcher_the_block_joins_its_recording():
    path = script("""
        import sys, bisect_repro
        with bisect_repro.capture("own.h5") as run:
            run.record("x", [1.0, 2.0])
        assert "torch" not in sys.modules
    """)
    assert "own.h5 is not written" in capture("a.h5", path).stderr
    with bisect_repro.load("a.h5") as trace:
        assert trace.recorded(0, "x").tolist() == [1, 2]
    assert not Path("own.h5").exists()
    subprocess.run([sys.executable, path], check=True)
    assert Path("own.h5").exists()


def test_check_proves_both_faults_of_a_numpy_script():
    path = FIXTURES / "numpy" / "two_faults.py"
    done = run("check", "--json", path)
    report = json.loads(done.stdout)
    found = [(each["cause"], each["confidence"], each["origin"][0]["source"][-7:]) for each in report["findings"]]
    assert found == [("hash-order", "proven", "# fault"), ("rng", "proven", "# fault")]
    assert (done.returncode, report["check"]["verified"]) == (1, True)

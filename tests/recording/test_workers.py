"""Which process of a command gets the output, where several have a model."""

import json
from pathlib import Path

import pytest
from support import capture, run, script

import bisect_repro
from bisect_repro.trace.reader import Reader

PARTS = """
import multiprocessing, time, torch, torch._dynamo
def score(calls):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    return [model(torch.ones(2)).item() for _ in range(calls)]
def train(steps, first=lambda: None):
    first()
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.randn(3, 2)).sum().backward()
        optimizer.step()
def started(target, *args):
    child = multiprocessing.get_context("fork").Process(target=target, args=args)
    child.start()
    return child
"""
SCORED = PARTS + "if __name__ == '__main__':\n with multiprocessing.get_context({!r}).Pool(1) as pool:\n"
SCORED += "  pool.map(score, [9, 9])\n train(3)"


def steps_by_file():
    found = {}
    for path in Path().glob("*.h5"):
        with Reader(path) as recorded:
            found[path.name] = recorded.last_step
    return found


def test_a_child_that_is_forked_after_torch_is_imported_and_trains_is_recorded():
    for name in ("a.h5", "b.h5"):
        capture(name, script(PARTS + "started(train, 3).join()"))
    report = bisect_repro.compare("a.h5", "b.h5")
    assert (report.verdict, report.to_dict()["compared"]["steps"]) == ("identical", 3)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_only_score_leave_the_output_to_the_training(method):
    capture("a.h5", script(SCORED.format(method)))
    assert steps_by_file() == {"a.h5": 3}
    with Reader("a.h5") as recorded:
        assert any("without training it" in note for note in recorded.notes("blind spot"))


def test_check_does_not_stop_a_worker_that_only_scores():
    done = run("check", "--json", "--max-steps", 2, script(SCORED.format("fork")))
    report = json.loads(done.stdout)
    assert (done.returncode, report["compared"]["steps"], report["missing"][0]["reason"]) == (2, 2, "worker")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("started(score, 4).join(); started(score, 5).join()", [4, 5]),
        ("score(7); started(train, 3).join()", [3, 7]),
        ("score(7); started(lambda: torch.nn.Linear(2, 1)(torch.ones(2)).backward()).join()", [1, 7]),
        (
            "go = multiprocessing.Event(); late = started(train, 2, go.wait)\n"
            "started(train, 3).join(); started(train, 4).join(); go.set(); late.join()",
            [2, 3, 4],
        ),
    ],
)
def test_names_go_by_training_and_the_order_of_starting(code, expected):
    capture("a.h5", script(PARTS + code))
    assert steps_by_file() == dict(zip(["a.h5", "a.process2.h5", "a.process3.h5"], expected, strict=False))


def test_the_capture_of_a_pools_worker_says_so():
    capture("a.h5", script(PARTS + "multiprocessing.get_context('fork').Pool(1).map(train, [2])"))
    capture("b.h5", script(PARTS + "started(train, 2).join()"))
    for name, says in (("a.h5", True), ("b.h5", False)):
        with Reader(name) as recorded:
            assert any("worker of a pool" in note for note in recorded.notes("blind spot")) == says

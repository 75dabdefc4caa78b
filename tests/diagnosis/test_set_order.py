"""Work that follows the order of a set is blamed on the set, and other faults beside a set are not."""

import ast

import pytest
import torch
from support import only_finding
from torch import nn

import bisect_repro
from bisect_repro.source.candidates import lines_that_order_a_set

pytestmark = pytest.mark.quick

NAMES = ["stem", "body", "neck", "head"]


class Towers(nn.ModuleDict):
    def __init__(self, fields):
        super().__init__({field: nn.Linear(4, 4) for field in fields})


def train(model, parameters, loss=lambda output: output.square().mean()):
    optimizer = torch.optim.SGD(parameters, 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        loss(nn.Sequential(*(model[name] for name in NAMES))(torch.randn(8, 4))).backward()
        optimizer.step()


def layers(set):
    model = Towers(set(NAMES))  # at fault
    train(model, model.parameters())


def groups(set):
    model = Towers(NAMES)
    by_depth = enumerate(set(NAMES))  # at fault
    train(model, [{"params": model[name].parameters(), "lr": 0.5**depth} for depth, name in by_depth])


def losses(set):
    def total(output):
        terms = {"abs": 1.0, "square": 1e3, "sin": 1 / 77, "cos": 3.0}
        return sum(getattr(output, name)().mean() * terms[name] for name in set(terms))  # at fault

    model = Towers(NAMES)
    train(model, model.parameters(), total)


@pytest.fixture
def under_two_seeds(record, monkeypatch):
    """One process has one hash seed. So the work is given a `set` that stands in for that of each run."""
    from bisect_repro.recording.machine import environment

    describe = environment.describe_environment

    def compare(work, orders):
        paths = []
        for seed, order in enumerate(orders):
            monkeypatch.setattr(environment, "describe_environment", lambda s=seed: describe() | {"string hash": s})
            paths.append(record(lambda order=order: (torch.manual_seed(0), work(order))))
        return bisect_repro.compare(*paths)

    return compare


@pytest.mark.parametrize("work", [layers, groups, losses])
def test_work_in_the_order_of_a_set(work, under_two_seeds):
    report = under_two_seeds(work, [list, lambda names: list(names)[::-1]])
    finding = only_finding(report, "hash-order")
    assert (finding.confidence, finding.origin[0].source.endswith("# at fault")) == ("possible", True)
    assert "Only run" not in str(report)


def test_other_work_is_not_taken_for_another_order(under_two_seeds):
    finding = only_finding(under_two_seeds(losses, [list, lambda names: list(names)[1:]]), "control-flow")
    assert (finding.confidence, finding.alternatives) == ("possible", ["hash-order"])


@pytest.mark.parametrize(
    ("code", "orders"),
    [
        ("for name in names: init(model[name])", True),
        ("number = {name: at for at, name in enumerate(names)}", True),
        ("Towers(1, names - {'head'})", True),
        ("Towers(1, sorted(names))", False),
        ("size = len(names) if 'a' in names else 0", False),
        ("rows = list(set(range(9)) - {1, 2})", False),
    ],
)
def test_the_lines_that_may_order_a_set(code, orders):
    assert lines_that_order_a_set(ast.parse("names = set(x)\n" + code)) == ({2} if orders else set())


def test_layers_built_in_another_order_under_one_hash_seed(contrast):
    def build(faulty):
        torch.manual_seed(0)
        model = Towers(NAMES[::-1] if faulty else NAMES)
        train(model, model.parameters())

    assert "same order" in only_finding(contrast(build), "control-flow").fix[0]

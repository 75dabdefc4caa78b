"""Work that follows the order of a set is blamed on the set, and other faults beside a set are not."""

import ast

import pytest
import torch
from bisect_repro.source.set_elements import Elements, ElementTypes
from bisect_repro.source.set_order import sets_put_in_order
from support import only_finding
from torch import nn

import bisect_repro

pytestmark = pytest.mark.quick

NAMES = ["stem", "body", "neck", "head"]


def lines_ordering_a_set(*trees):
    return [node.lineno for node in sets_put_in_order(*trees)]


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
    assert (finding.confidence, finding.origin[0].source.endswith("# at fault")) == ("likely", True)
    assert "Only run" not in str(report)


def test_other_work_is_not_taken_for_another_order(under_two_seeds):
    finding = only_finding(under_two_seeds(losses, [list, lambda names: list(names)[1:]]), "control-flow")
    assert (finding.confidence, finding.alternatives) == ("possible", ["hash-order"])


HELPER = """
class Kept:
    def __init__(self, size, names):
        self.names = names
    def forward(self):
        return list(self.names)
def known(word, names):
    return word in names
"""


@pytest.mark.parametrize(
    ("call", "orders"),
    [
        ("Kept(1, {'a', b})", True),
        ("helper.Kept(1, names=set(x))", True),
        ("Kept(set(x), [])", False),
        ("Kept(1, sorted(set(x)))", False),
        ("known('a', set(x))", False),
    ],
)
def test_a_set_that_is_passed_counts_where_its_order_is_used(call, orders):
    assert lines_ordering_a_set(ast.parse(call), (ast.parse(HELPER),)) == [1] * orders


@pytest.mark.parametrize(
    ("code", "orders"),
    [
        ("for name in names:\n if name: model[name].requires_grad_(False)", False),
        ("for name in names: model[name].frozen = True", False),
        ("for name in names: init(model[name])", True),
        ("for name in {'only'}: init(model[name])", False),
        ("width = {name: 1 for name in names}; width['a']", False),
        ("width = {name: 1 for name in names}; build(width)", True),
        ("number = {name: at for at, name in enumerate(names)}; number['a']", True),
        ("noise = {name: draw() for name in names}; noise['a']", True),
    ],
)
def test_a_loop_counts_only_if_its_order_can_show(code, orders):
    assert lines_ordering_a_set(ast.parse("names = set(x)\n" + code)) == [2] * orders


def test_layers_built_in_another_order_under_one_hash_seed(contrast):
    def build(faulty):
        torch.manual_seed(0)
        model = Towers(NAMES[::-1] if faulty else NAMES)
        train(model, model.parameters())

    assert "same order" in only_finding(contrast(build), "control-flow").fix[0]


def test_a_list_that_is_then_sorted_in_place_has_no_order_of_a_set():
    source = "a = list(set(x))\na.sort()\nb = list(enumerate(set(x)))\nb.sort()\nc = list(set(x))"
    assert lines_ordering_a_set(ast.parse(source)) == [3, 5]


def test_names_that_are_often_assigned_from_one_another_do_not_hang_the_recording():
    tree = ast.parse("terms = [term for term in terms]\n" * 200 + "terms = ['a']\nset(terms)")
    assert ElementTypes(tree, {}).of(tree.body[-1].value) is Elements.TEXT

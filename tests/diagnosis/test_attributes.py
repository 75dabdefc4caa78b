"""What an earlier call leaves in a plain attribute is named with that call, also when it only steers a branch."""

import sys

import pytest
import torch
from check_support import check, verdicts
from support import evidence, only_finding, script
from torch import nn

import bisect_repro


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.offsets, self.style = nn.Linear(4, 4), 0, None, "plain"

    def forward(self, rows):
        self.last_size = len(rows)  # which nothing reads
        return self.work(self.linear(rows))


class Counts(Gate):
    def work(self, hidden):
        self.calls += 1
        return hidden.relu() if self.calls > 2 else hidden.tanh()


class Remembers(Gate):
    def work(self, hidden):
        if self.offsets is None:
            self.offsets = torch.arange(4)
            return hidden
        return hidden + torch.arange(1, 5)


class Styled(Gate):
    def work(self, hidden):
        return hidden * (2 if self.style == "loud" else 3)


def predicting(kind, extra=lambda model, rows: model(rows[:1])):
    def predict(does_more):
        torch.manual_seed(0)
        model, rows = nn.Sequential(kind()), torch.randn(3, 4)
        if does_more:
            extra(model, rows)
        for _ in range(3):
            model(rows)

    return predict


@pytest.mark.quick
@pytest.mark.parametrize("level", ["ops", "layers"])
@pytest.mark.parametrize(
    ("kind", "values"), [(Counts, "`0.calls` is 1 in run A and 2"), (Remembers, "is None in run A")]
)
def test_the_attribute_and_its_writer_are_named(contrast, kind, values, level):
    finding = only_finding(contrast(predicting(kind), level=level), "state-reuse")
    assert values in evidence(finding)
    assert "last_size" not in evidence(finding)
    assert "model(rows[:1])" in finding.origin[0].source


@pytest.mark.quick
def test_an_attribute_that_is_set_for_one_call_and_not_put_back(contrast):
    def sample(model, rows):
        if sample.is_warm:
            model[0].style = "loud"
        sample.is_warm = True
        model(rows[:1])

    sample.is_warm = False
    twice = predicting(Styled, lambda model, rows: [sample(model, rows) for _ in range(2)])
    assert "'plain' in run A and 'loud' in run B" in evidence(only_finding(contrast(twice), "state-reuse"))


@pytest.mark.quick
def test_an_extra_call_that_leaves_nothing_of_use_is_harmless(contrast):
    assert contrast(predicting(Styled)).verdict == "equivalent"


@pytest.mark.quick
def test_one_block_leaves_state_for_the_next(record):
    model, rows = Remembers(), torch.ones(3, 4)
    finding = only_finding(bisect_repro.compare(record(model, rows), record(model, rows)), "state-reuse")
    assert "`offsets` is None in run A and a tensor in run B" in evidence(finding)


WARMED_UP = """
import sys, torch

class Gate(torch.nn.Linear):
    calls = 0

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows) * self.calls

torch.manual_seed(0)
model = Gate(4, 4)
if "--warm" in sys.argv:
    model(torch.ones(1, 4))
print(model(torch.ones(2, 4)).tolist())
"""


def test_check_proves_it_by_undoing_the_call():
    status, report = check("--against", f"{sys.executable} train.py --warm", script(WARMED_UP))
    assert (status, verdicts(report)) == (1, [("state-reuse", "proven")])
    assert report["findings"][0]["fix"][0].startswith("Save `calls` before the call at train.py:14")

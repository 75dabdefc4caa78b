"""Runs of code that was edited in between are put down to the edit, and never to chance."""

import sys

import pytest
from support import capture, compare_json, script

PROGRAM = """\
import numpy as np

def scaled(values):
    factor = 2
    return values * factor

values = np.arange(20.0)
for shift in range(3):
    values = scaled(values) + shift
total = np.sum(values)
print("total", total)
"""


def finding_between(before, after):
    for name, text in (("a.h5", before), ("b.h5", after)):
        capture(name, sys.executable, script(text), options=["--lines"])
    status, report = compare_json("a.h5", "b.h5")
    assert status == 1
    return report["findings"][0]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("np.sum", "np.max", 10),
        ("factor = 2", "factor = 3", 4),
        ("range(3)", "range(1, 4)", 8),
        (", total", ", -total", 11),
    ],
)
def test_a_rewritten_statement_is_named_though_the_lines_have_moved(old, new, line):
    finding = finding_between(PROGRAM, "# A comment.\n" + PROGRAM.replace(old, new))
    assert finding["cause"] == "unexplained"
    assert finding["summary"] == f"train.py:{line} was edited between the runs"
    assert new in finding["evidence"][-1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_statement_that_only_one_run_has_is_put_down_to_its_file(order):
    longer = PROGRAM.replace("total = ", "values = values + 1\ntotal = ")
    finding = finding_between(*(PROGRAM, longer)[::order])
    assert (finding["cause"], finding["summary"]) == ("unexplained", "train.py was edited between the runs")


def test_an_edit_that_changes_nothing_does_not_hide_a_draw():
    drawing = PROGRAM.replace("np.arange(20.0)", "np.random.default_rng().random(20)")
    finding = finding_between(drawing, drawing.replace("factor = 2", "factor = 1 + 1"))
    assert (finding["cause"], finding["origin"][0]["line"]) == ("rng", 7)

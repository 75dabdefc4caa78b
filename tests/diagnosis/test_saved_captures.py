"""The rules on saved captures of every fixture. These need no framework, and take seconds."""

import random

import pytest
from faults import FAULTS

import bisect_repro
from bisect_repro.analysis.lining_up import line_up
from bisect_repro.comparison.scan import Scanner
from bisect_repro.diagnosis.case import open_case
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.table import all_rules
from bisect_repro.trace.reader import Reader

pytestmark = [pytest.mark.quick, pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)]


def test_the_report_is_the_saved_one(fault):
    fault.unpack()

    report = bisect_repro.compare("a.h5", "b.h5")

    fault.assert_found(report)
    assert str(report) == fault.saved_report.read_text(encoding="utf-8"), "If it is right, run tests/faults.py"


def test_the_cause_is_the_same_with_the_runs_swapped(fault):
    fault.unpack()
    assert bisect_repro.compare("b.h5", "a.h5").findings[0].cause == fault.cause


def test_the_order_of_the_rules_does_not_matter(fault):
    fault.unpack()
    with Reader("a.h5") as a, Reader("b.h5") as b:
        runs, inheritance = line_up(a, b, None)
        scan = Scanner(runs).run()
        symptom = observe(runs, scan, scan.roots[0], inheritance)
        usual = describe(open_case(symptom))
        for seed in range(5):
            rules = all_rules()
            random.Random(seed).shuffle(rules)
            assert describe(open_case(symptom, rules)) == usual

"""How `decide` weighs hypotheses, whatever rules they come from."""

from dataclasses import replace

import pytest
from faults import FAULTS

from bisect_repro.analysis.lining_up import line_up
from bisect_repro.comparison.scan import Scanner
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import decide
from bisect_repro.diagnosis.evidence.size import Size
from bisect_repro.diagnosis.hypothesis import Hypothesis, Support
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.symptom import Shape
from bisect_repro.diagnosis.table import info_of
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.quick

REMOTE, BARE, GUESSED, CONSISTENT, OBSERVED = Support
ROUNDING, LARGE = Size(1e-7, 1e-4, after_update=False), Size(0.2, 1e-4, after_update=False)


def symptom_of(name):
    FAULTS[name].unpack()
    with Reader("a.h5") as a, Reader("b.h5") as b:
        runs, inheritance = line_up(a, b, None)
        scan = Scanner(runs).run()
        return observe(runs, scan, scan.roots[0], inheritance)


def weigh(proposed, size=ROUNDING, refuted=()):
    everything = {"unexplained": BARE} | proposed
    hypotheses = [Hypothesis(Cause(cause), support, facts=None) for cause, support in everything.items()]
    decision = decide(replace(symptom_of("thread_count"), size=size), refuted, [lambda _: hypotheses])
    return decision.best.cause, decision.confidence, decision.alternatives


@pytest.mark.parametrize(
    ("proposed", "expected"),
    [
        ({}, ("unexplained", "possible", [])),
        ({"data": BARE}, ("data", "likely", [])),
        ({"config": OBSERVED, "rng": GUESSED}, ("config", "likely", [])),
        ({"threads": CONSISTENT, "rng": GUESSED}, ("threads", "likely", [])),
        ({"data": BARE, "rng": GUESSED}, ("rng", "possible", ["data"])),
        ({"rng": GUESSED}, ("rng", "possible", [])),
        ({"config": BARE, "rng": REMOTE}, ("config", "possible", ["rng"])),
        ({"rng": REMOTE}, ("unexplained", "possible", ["rng"])),
        ({"threads": CONSISTENT, "platform": CONSISTENT}, ("platform", "possible", ["threads"])),
        ({"threads": OBSERVED, "platform": CONSISTENT}, ("threads", "likely", [])),
    ],
)
def test_support_decides_the_cause_and_the_confidence(proposed, expected):
    assert weigh(proposed) == expected


def test_a_cause_must_fit_the_size():
    assert weigh({"threads": OBSERVED, "config": BARE}, LARGE) == ("config", "likely", [])
    assert weigh({"atomic-reduction": CONSISTENT}, LARGE)[0] == "atomic-reduction"
    assert weigh({"precision": CONSISTENT, "threads": CONSISTENT}, LARGE._replace(relative=0.01))[::2] == (
        "precision",
        [],
    )


def test_rounding_of_unknown_size_is_only_possible():
    assert weigh({"threads": CONSISTENT}, size=None) == ("threads", "possible", [])


def test_a_refuted_cause_gives_way_to_the_next():
    assert weigh({"hash-order": CONSISTENT, "data": BARE}, refuted=[Cause.HASH_ORDER]) == ("data", "likely", [])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("thread_count", Shape.SAME_INPUTS),
        ("rng_extra_draw", Shape.OTHER_DRAW),
        ("jax-nnx_eval_mode", Shape.OTHER_ARGUMENT),
        ("data_order", Shape.FROM_OUTSIDE),
        ("state_recurrent", Shape.CARRIED_STATE),
        ("control_flow", Shape.OTHER_WORK),
        ("jax-traced_clock", Shape.OTHER_PROGRAM),
    ],
)
def test_the_shape_of_a_symptom(name, shape):
    assert symptom_of(name).shape is shape


def test_the_size_of_a_symptom_is_in_roundings():
    assert symptom_of("thread_count").size.units < 100 < 1e5 < symptom_of("control_flow").size.units


def test_each_cause_has_its_own_module():
    assert [info_of(cause).name for cause in Cause] == list(Cause)

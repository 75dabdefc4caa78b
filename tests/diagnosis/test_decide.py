"""How `decide` weighs hypotheses, whatever rules they come from."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from faults import FAULTS

from bisect_repro.analysis.lining_up import line_up
from bisect_repro.comparison.scan import Scanner
from bisect_repro.diagnosis.case import open_case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.config.needless_draws import weights_left_unloaded
from bisect_repro.diagnosis.decide import decide
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.size import Size
from bisect_repro.diagnosis.hypothesis import Hypothesis, Support
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.symptom import AT_A_ROOT, THROUGH_PYTHON, Shape
from bisect_repro.diagnosis.table import all_rules, info_of
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.experiments.replay import read_results
from bisect_repro.trace.reader import Reader

pytestmark = pytest.mark.quick

REMOTE, BARE, GUESSED, CONSISTENT, OBSERVED, TESTED = Support
ROUNDING, LARGE = Size(1e-7, 1e-4, after_update=False), Size(0.2, 1e-4, after_update=False)


@contextmanager
def case_in(name):
    FAULTS[name].unpack()
    with Reader("a.h5") as a, Reader("b.h5") as b:
        runs, inheritance = line_up(a, b, None)
        scan = Scanner(runs).run()
        yield open_case(observe(runs, scan, scan.roots[0], inheritance))


def symptom_of(name):
    with case_in(name) as case:
        return case.symptom


def weigh(proposed, size=ROUNDING, ruled_out=()):
    everything = {"unexplained": BARE} | proposed
    hypotheses = [Hypothesis(Cause(cause), support, facts=None) for cause, support in everything.items()]
    decision = decide(replace(symptom_of("thread_count"), size=size), hypotheses, ruled_out)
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
        ({"rng": OBSERVED, "data": TESTED}, ("data", "proven", [])),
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
    assert weigh({"hash-order": CONSISTENT, "data": BARE}, ruled_out=[Cause.HASH_ORDER]) == ("data", "likely", [])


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


def test_a_tie_goes_to_the_firmer_link_and_then_to_the_more_telling_sign():
    def winner(*ties):
        hypotheses = [Hypothesis(Cause(cause), GUESSED, None, link=link, sign=sign) for cause, link, sign in ties]
        return decide(symptom_of("data_order"), hypotheses).best.cause

    a_set = ("hash-order", Link.TRACED, Sign.STRING_HASH)
    assert winner(("rng", Link.TRACED, Sign.USUAL), a_set) == "rng"
    assert winner(("rng", Link.UNKNOWN, Sign.USUAL), a_set) == "hash-order"
    assert winner(("rng", Link.TRACED, Sign.SYSTEM_ENTROPY), a_set) == "hash-order"


@pytest.mark.parametrize(
    "shape", [shape for shape in Shape if shape not in THROUGH_PYTHON], ids=lambda shape: shape.name
)
def test_a_rule_about_differing_bits_is_not_asked_where_nothing_leads_back(shape):
    # That one reads the weights' names and digests, and follows no trail.
    asked = [rule for rule in all_rules() if shape in rule.shapes and rule is not weights_left_unloaded]
    assert asked
    assert all(rule.shapes.isdisjoint(AT_A_ROOT) for rule in asked)


def test_a_case_is_decided_again_from_what_it_holds():
    with case_in("atomic_reduction") as case:
        remedy = case.best.remedies[0]
        found = describe(case).saying("It begins on rank 1.")
        refuted = describe(found.case.with_failed(case.best.remedies))
        proven = describe(found.case.with_proof_of(case.behind(remedy)))
    outcomes = [(each.cause, each.confidence) for each in (found, refuted, proven)]
    assert outcomes == [("atomic-reduction", "likely"), ("unexplained", "possible"), ("atomic-reduction", "proven")]
    assert refuted.evidence[-1] == proven.evidence[-1] == "It begins on rank 1."


@pytest.mark.parametrize(
    ("is_known_to_race", "varies", "on_one_thread", "expected"),
    [
        (True, 1, 1, ("atomic-reduction", "likely", "does not rule out a race")),
        (False, 9, 1, ("atomic-reduction", "proven", "repeats exactly on 1 thread")),
        (False, 9, 9, ("unexplained", "possible", "9 different results")),
    ],
)
def test_what_a_replay_shows(is_known_to_race, varies, on_one_thread, expected):
    counts = {"as recorded": varies, "other threads": on_one_thread}
    results = {name: {"runs": 30, "results": count, "digest": "0", "error": None} for name, count in counts.items()}
    with case_in("atomic_reduction") as case:
        ruled_out = () if is_known_to_race else [Cause.ATOMIC_REDUCTION]
        standing = tuple(each for each in case.hypotheses if each.cause not in ruled_out)
        finding = read_results(describe(replace(case, hypotheses=standing)), results, 1)
    assert (finding.cause, finding.confidence) == expected[:2]
    assert expected[2] in " ".join(finding.evidence)

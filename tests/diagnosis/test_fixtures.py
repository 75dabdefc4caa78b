"""Each fixture, captured twice through the command line, gets its cause, step and line. So does its bundle."""

import platform
import subprocess
import sys

import pytest
from faults import FAULTS
from report_support import compared_again
from support import FIXTURES, capture, compare_json

import bisect_repro

# The other frameworks' fixtures run inside the tests of their adapters, which saves importing each twice more.
PYTORCH_FAULTS = {name: fault for name, fault in FAULTS.items() if fault.path.parent == FIXTURES}


@pytest.mark.parametrize("fault", PYTORCH_FAULTS.values(), ids=PYTORCH_FAULTS)
def test_fault_is_named(fault):
    if fault.machine not in ("", platform.machine()):
        pytest.skip(f"needs an {fault.machine} CPU")
    fault.capture()

    report = bisect_repro.compare("a.h5", "b.h5")

    fault.assert_found(report)
    confidence = "possible" if fault.cause in ("unexplained", "hash-order") else "likely"
    assert [finding.confidence for finding in report.findings] == [confidence]
    assert compared_again(report).findings[0].cause == fault.cause


def test_the_reproducible_fixture_agrees_and_is_not_disturbed():
    path = FIXTURES / "reproducible.py"
    printed = [capture(output, path).stdout for output in ("a.h5", "b.h5")]
    plain = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout

    status, report = compare_json("a.h5", "b.h5")

    assert printed == [plain, plain]
    assert (status, report["verdict"], report["findings"]) == (0, "equivalent", [])
    assert ["perf_counter" in entry["stack"][0]["source"] for entry in report["harmless"]] == [True]


def test_a_second_call_that_starts_from_trained_weights():
    subprocess.run([sys.executable, FIXTURES / "state_second_call.py"], capture_output=True, check=True)

    finding = compare_json("first.h5", "second.h5")[1]["findings"][0]

    assert (finding["cause"], finding["confidence"], finding["step"]) == ("state-reuse", "likely", 0)
    assert finding["origin"][0]["source"] == "optimizer.step()  # fault"


def test_every_fixture_is_tested():
    elsewhere = {"reproducible", "state_second_call", "cudnn_algorithm", "three_faults"}
    elsewhere |= {"collective_buckets", "ddp_one_rank_unseeded"}
    assert {path.stem for path in FIXTURES.glob("*.py")} == PYTORCH_FAULTS.keys() | elsewhere

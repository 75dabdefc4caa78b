"""Each fixture, captured twice through the command line, gets its cause, step and line. So does its bundle."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from report_support import compared_again
from support import FIXTURES, capture, compare_json

import bisect_repro


class Fault(NamedTuple):
    cause: str
    step: int
    a: str = ""
    b: str = ""
    says: str = ""
    env_b: dict | None = None


FAULTS = {
    "atomic_reduction": Fault("atomic-reduction", 0, says="2 threads"),
    "config_eval_mode": Fault("config", 3, b="--validate", says="train in run A and eval in run B"),
    "config_resume": Fault("config", 3, b="--resume", says="did not restore the optimizer's state"),
    "control_flow": Fault("control-flow", 2, b="--clip", says="Only run B ran aten.clamp"),
    "corruption": Fault("corruption", 3, b="--flip", says="0.weight"),
    "data_order": Fault("data", 2, a="1 2 3", b="1 3 2", says="reordered across batches"),
    "hash_order": Fault("hash-order", 0, says="relabelled"),
    "kernel_choice": Fault("kernel-choice", 0, b="--no-onednn", says="Mkldnn in run A"),
    "platform_instructions": Fault("platform", 0, env_b={"ATEN_CPU_CAPABILITY": "default"}, says="CPU capability"),
    "precision_autocast": Fault("precision", 0, b="--bfloat16", says="bfloat16 in run B"),
    "rng_extra_draw": Fault("rng", 2, b="--log-sample", says="an extra draw in run B"),
    "rng_in_worker": Fault("rng", 0, says="loader worker"),
    "rng_seeded_late": Fault("rng", 0, says="seeded too late"),
    "state_leftover_file": Fault("state-reuse", 0, says="weights that run A ended with"),
    "state_recurrent": Fault("state-reuse", 2, b="--predict", says="attribute hidden"),
    "thread_count": Fault("threads", 0, a="1", b="2", says="1 in run A and 2 in run B"),
    "unexplained": Fault("unexplained", 0, says="vendor.calibrate had identical inputs"),
    "uninitialized": Fault("uninitialized", 0, says="never written"),
}


def marked_lines(path):
    return {number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# fault")}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_named(name):
    fault, path = FAULTS[name], FIXTURES / f"{name}.py"
    if fault.cause == "platform" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs an x86 CPU")
    capture("a.h5", path, *fault.a.split())
    capture("b.h5", path, *fault.b.split(), env=fault.env_b)

    status, report = compare_json("a.h5", "b.h5")

    finding = report["findings"][0]
    assert (status, report["verdict"]) == (1, "diverged")
    assert [(each["cause"], each["step"]) for each in report["findings"]] == [(fault.cause, fault.step)]
    assert finding["confidence"] == ("possible" if fault.cause == "unexplained" else "likely")
    assert fault.says in " ".join([finding["summary"], *finding["evidence"]])
    named = {frame["line"] for frame in finding["stack"] + finding["origin"] if Path(frame["file"]).name == path.name}
    assert marked_lines(path) <= named
    assert compared_again(bisect_repro.compare("a.h5", "b.h5")).findings[0].cause == fault.cause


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
    assert {path.stem for path in FIXTURES.glob("*.py")} == FAULTS.keys() | elsewhere

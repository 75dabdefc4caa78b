"""Real gloo ranks over loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import FIXTURES, ROOT, capture, compare_json, evidence, only_finding, run, script, sources

import bisect_repro

pytestmark = pytest.mark.xdist_group("distributed")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
SHARDED_OR_NOT = ["ddp", "compressed", "fsdp", "tensor_parallel"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    program = ROOT / "tests" / "programs" / "ranks.py"
    done = subprocess.run([sys.executable, program, folder], capture_output=True, text=True, env=os.environ | LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert "recording stopped" not in done.stderr
    return folder


def against_fault(jobs, job):
    return bisect_repro.compare(jobs / job / "a.h5", jobs / job / "faulty.h5")


@pytest.mark.parametrize("job", [*SHARDED_OR_NOT, "ddp_at_layers", "slow_reduction", "arrival_order", "server"])
def test_recording_is_neutral_and_equal_runs_agree(jobs, job):
    for rank in ("", ".rank1", ".rank2"):
        assert (jobs / job / f"plain{rank}.txt").read_text() == (jobs / job / f"a{rank}.txt").read_text()
    report = bisect_repro.compare(jobs / job / "a.h5", jobs / job / "b.h5")
    assert report.verdict == "identical", str(report)
    assert (report.to_dict()["compared"]["ranks"], report.to_dict()["warnings"]) == (3, [])


@pytest.mark.parametrize("job", [*SHARDED_OR_NOT, "ddp_at_layers"])
def test_the_rank_where_it_began_is_blamed(jobs, job):
    report = against_fault(jobs, job)
    finding = only_finding(report, "rng", step=2)
    assert finding.rank == 1
    assert "It begins on rank 1, and reaches ranks 0 and 2 later." in finding.evidence
    assert "at step 2 on rank 1" in str(report)


def test_a_collective_is_digested_only_after_it_completes(jobs):
    assert against_fault(jobs, "slow_reduction").verdict == "identical"


@pytest.mark.parametrize(("job", "says"), [("buckets", "bucket_cap_mb"), ("arrival_order", "fixed order")])
def test_collective(jobs, job, says):
    finding = only_finding(against_fault(jobs, job), "collective", step=1)
    assert finding.confidence == "likely"
    assert says in finding.fix[0]


def test_a_sender_is_blamed_though_its_own_model_agrees(jobs):
    finding = only_finding(against_fault(jobs, "server"), "config", step=1)
    assert finding.rank == 2
    assert "2.0 if faulty" in sources(finding)


def test_one_rank_alone_cannot_convict_the_collective(jobs):
    report = bisect_repro.compare(jobs / "ddp/a.rank2.h5", jobs / "ddp/faulty.rank2.h5")
    assert only_finding(report, "collective").confidence == "possible"
    assert "Ranks 0 and 1 could not be compared" in str(report)


def test_replicas_that_drift_within_one_run(jobs):
    (warning,) = against_fault(jobs, "bypass").to_dict()["warnings"]
    assert warning.startswith("In run B, the replicas drift apart: from step 1")
    assert "ranks 1 and 2" in warning
    assert "replicas drift apart" in run("show", jobs / "bypass/faulty.h5").stdout
    assert json.loads(run("show", jobs / "bypass/a.h5", "--json").stdout)["capture"]["warnings"] == []


def test_nodes_are_gathered_by_a_folder_and_a_missing_rank_is_never_agreement(jobs):
    for side in ("a", "b", "faulty"):
        for node, name in enumerate([f"{side}.h5", f"{side}.rank1.h5", f"{side}.rank2.h5"]):
            Path(side, f"node{node}").mkdir(parents=True)
            shutil.copy(jobs / "ddp" / name, Path(side, f"node{node}"))
    assert bisect_repro.compare("a", "faulty").findings[0].rank == 1
    assert bisect_repro.compare("a", "b").verdict == "identical"
    assert bisect_repro.compare("a", "b", tolerant=True).exit_code == 0
    assert bisect_repro.compare("a", "faulty", tolerant=True).findings[0].rank == 1
    shutil.rmtree("b/node2")
    report = bisect_repro.compare("a", "b")
    assert report.verdict == "incomplete"
    assert "Rank 2 could not be compared" in str(report)
    assert bisect_repro.compare("a/node0/a.h5", "b/node0/b.h5").verdict == "incomplete"
    with pytest.raises(bisect_repro.BisectReproError, match="two captures of rank"):
        bisect_repro.compare(jobs / "ddp", "a")


def test_check_under_torchrun():
    fixture = FIXTURES / "ddp_one_rank_unseeded.py"
    done = run("check", "--json", "--folder", "work", "--", *TORCHRUN, "--nproc-per-node=2", fixture, env=LOOPBACK)
    report = json.loads(done.stdout)
    (finding,) = report["findings"]
    assert (finding["cause"], finding["confidence"], finding["rank"], finding["step"]) == ("rng", "proven", 1, 2)
    assert report["check"]["verified"]


def test_the_buckets_fixture():
    for output, flags in (("a.h5", []), ("b.h5", ["--small-buckets"])):
        capture(output, *TORCHRUN, "--nproc-per-node=3", FIXTURES / "collective_buckets.py", *flags, env=LOOPBACK)
    assert only_finding(bisect_repro.compare("a.h5", "b.h5"), "collective").confidence == "likely"


SPAWNED = """
    import os, sys, tempfile, torch
    from torch import distributed, nn

    def main(rank, meeting):
        distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        for step in range(2):
            model(torch.randn(3, 4) * (float(sys.argv[2]) if rank else 1.0)).sum().backward()
        distributed.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, (tempfile.mktemp(dir=os.getcwd()),), 2, start_method=sys.argv[1])
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing(method):
    train = script(SPAWNED)
    shutil.copy(FIXTURES / "captures" / "format2-a.h5", "a.rank7.h5")  # left by a run with more ranks
    assert "a.rank7.h5 already exists" in run("capture", "-o", "a.h5", train).stderr
    capture("a.h5", train, method, 1, env=LOOPBACK, options=["--force"])
    capture("b.h5", train, method, 2, env=LOOPBACK)
    assert sorted(path.name for path in Path().glob("a*")) == ["a.h5", "a.rank1.h5"]
    report = compare_json("a.h5", "b.h5")[1]
    assert (report["findings"][0]["rank"], report["findings"][0]["cause"]) == (1, "config")
    assert [run["status"] for run in report["runs"]] == ["complete", "complete"]
    assert "The second operand of aten.mul is 1 in run A" in evidence(bisect_repro.compare("a.h5", "b.h5").findings[0])

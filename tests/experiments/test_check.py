"""`bisect-repro check` and `assert_reproducible`."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from check_support import check, check_unprotected, loop, numpy_loop, verdicts
from support import FIXTURES, fit, mlp, run, script, start

import bisect_repro
from bisect_repro.errors import UsageError
from bisect_repro.experiments.bench import Bench
from bisect_repro.experiments.check import Investigation


def test_three_faults_are_proven_and_the_pasted_lines_mend_the_script():
    status, report = check_unprotected(FIXTURES / "three_faults.py")

    details = report["check"]
    assert (status, details["verified"]) == (1, True)
    assert verdicts(report) == [("rng", "proven"), ("hash-order", "proven"), ("atomic-reduction", "proven")]
    assert details["paste"] == [
        "import numpy.random",
        "import torch",
        "numpy.random.seed(0)",
        "torch.use_deterministic_algorithms(True)",
    ]
    assert (details["environment"], details["edits"]) == ({"PYTHONHASHSEED": "0"}, [])

    mended = script("\n".join([*details["paste"], (FIXTURES / "three_faults.py").read_text()]))
    results = {
        subprocess.check_output([sys.executable, mended], env=os.environ | details["environment"]) for _ in range(3)
    }
    assert len(results) == 1

    (reproducer,) = details["reproducers"]
    alone = (
        "import runpy, sys; sys.modules.update(numpy=None, bisect_repro=None); "
        "sys.argv = sys.argv[1:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    replayed = json.loads(subprocess.check_output([sys.executable, "-c", alone, reproducer["script"], "--json"]))
    assert replayed["as recorded"]["results"] > replayed["other threads"]["results"] == 1


def test_a_remedy_for_one_line_of_a_loaders_worker():
    report = check(FIXTURES / "rng_in_worker.py")[1]
    assert verdicts(report) == [("rng", "proven")]
    (edit,) = report["check"]["edits"]
    assert (report["check"]["paste"], "rng_in_worker.py:" in edit) == ([], True)


def test_no_difference_is_stated_with_its_extent_and_the_script_is_stopped():
    done = run("check", "--max-steps", 5, "--runs", 3, numpy_loop(10**9))
    assert done.returncode == 0
    assert "No difference in 3 runs of 5 steps" in done.stdout
    assert "deterministic" not in done.stdout
    (folder,) = Path().glob("bisect-repro-check-*")
    assert folder.name in done.stderr
    assert (folder / "run1.log").read_text().splitlines()[-1] == "step 4"


def test_a_script_whose_end_does_not_fit_in_the_time_limit_is_not_passed():
    slow = script("""
        import time, bisect_repro, numpy as np
        with bisect_repro.capture() as run:
            while True:
                time.sleep(0.1)
                run.record("weights", np.ones(3))
                run.step()
    """)
    status, report = check("--timeout", 12, slow)
    assert (status, report["verdict"], report["findings"]) == (2, "incomplete", [])


def test_start_up_is_not_counted_as_time_for_steps():
    late = "[noise.random() if step >= 300 else 1] * 4"
    status, report = check("--timeout", 60, numpy_loop(400, late, "time.sleep(4); noise = random.Random()"))
    assert (status, verdicts(report), report["findings"][0]["step"]) == (1, [("rng", "proven")], 300)
    assert (report["check"]["runs"], report["check"]["steps"]) == (len(list(Path("checked").glob("*.log"))), 400)
    assert report["check"]["runs"] <= 5


def test_a_run_ends_once_it_departs_from_the_first():
    report = check("--max-reruns", 2, numpy_loop(500, "[time.sleep(0.02) or random.random()]"))[1]
    assert [run["steps"] < 500 for run in report["runs"]] == [False, True]


def test_a_late_fault_in_a_long_job_is_found_cheaply_then_zoomed_in_on(monkeypatch):
    monkeypatch.setattr("bisect_repro.experiments.search.FIRST_SECONDS", 0.5)
    late = "torch.ones(4) * (time.sleep(0.01) or (noise.random() if step >= 100 else 1))"
    command = [sys.executable, str(loop(10**9, late, "noise = np.random.RandomState(time.time_ns() % 2**32)"))]
    Path("checked").mkdir()
    bench = Bench(Path("checked"), print, 600, 50)
    outcome = Investigation(bench, command, against=None, runs=2, max_steps=150).run()
    assert [(each.cause, each.confidence, each.step) for each in outcome.findings] == [("rng", "proven", 100)]
    experiments = " ".join(experiment["what"] for experiment in outcome.check["experiments"])
    assert "whole steps only" in experiments
    assert "in full detail from step 98" in experiments
    assert (outcome.check["verified"], outcome.check["steps"]) == (True, 150)


def test_a_long_job_that_passes_says_how_far_it_was_compared_in_detail(monkeypatch):
    monkeypatch.setattr("bisect_repro.experiments.search.FIRST_SECONDS", 0.2)
    command = [sys.executable, str(numpy_loop(100, "[time.sleep(0.02) or 1.0]"))]
    Path("checked").mkdir()
    outcome = Investigation(Bench(Path("checked"), print, 600, 50), command, against=None, runs=2, max_steps=None).run()
    assert outcome.check["summary"] == "No difference in 2 runs of 100 steps"
    assert outcome.unobserved[-1].endswith("also agreed in full detail.")


def test_only_the_generators_that_matter_are_credited():
    mixed = "np.random.rand() + 0 * random.random() + private.random()"
    report = check(numpy_loop(2, mixed, "private = random.Random()"))[1]
    assert verdicts(report) == [("rng", "proven")] * 2
    assert report["check"]["paste"] == ["import numpy.random", "numpy.random.seed(0)"]
    assert report["check"]["edits"] == ["Pass a fixed seed at train.py:4."]


def test_a_hash_that_no_set_gives_away_is_found_by_experiment():
    report = check(numpy_loop(2, "[hash('word') % 1000 / 1000] * 4"))[1]
    assert (verdicts(report), report["check"]["paste"]) == ([("hash-order", "proven")], [])


def test_what_no_remedy_removes_is_not_proven():
    report = check_unprotected(numpy_loop(2, "[os.getpid()] * 4"))[1]
    assert (verdicts(report), report["check"]["verified"]) == ([("data", "likely")], False)


def test_a_file_left_by_one_run_and_read_by_the_next():
    counter = (
        "count = int(open('count').read()) if os.path.exists('count') else 0\n"
        "print(count + 1, file=open('count', 'w'), flush=True)"
    )
    report = check(numpy_loop(2, "np.ones(4) * count", counter))[1]
    assert (verdicts(report), report["check"]["runs"]) == ([("state-reuse", "proven")], 8)
    assert not Path("count").exists()
    assert "Run B read count at train.py:4" in report["findings"][0]["evidence"][0]


def test_a_fixed_seed_in_a_loop_comes_with_a_warning():
    report = check(numpy_loop(2, "np.random.default_rng().random(2)"))[1]
    assert "train.py:8 gives the same numbers each time" in report["check"]["notes"][0]


def test_two_stages_are_compared_within_a_short_time_limit():
    path = numpy_loop("int(sys.argv[1])", "[time.sleep(0.05) or 1]")
    stages = f"{sys.executable} {path} 2 && {sys.executable} {path} 1000"
    assert check("--timeout", 10, "--", "sh", "-c", stages)[1]["verdict"] == "incomplete"


def test_a_script_that_resumes_its_finished_run_is_not_passed():
    status, report = check(numpy_loop("0 if os.path.exists('done') else not open('done', 'w').close()"))
    assert (status, report["verdict"]) == (2, "incomplete")
    assert "(done) does not train" in report["check"]["notes"][0]


def test_it_never_advises_removing_a_file_that_the_user_had():
    Path("last.pt").write_text("1")
    report = check(numpy_loop(1, "[last]", "last = int(open('last.pt').read()); open('last.pt', 'w').write('2')"))[1]
    assert verdicts(report) == [("state-reuse", "proven")]
    assert "Remove" not in report["findings"][0]["fix"][0]


def test_an_edit_by_the_user_meanwhile_stops_the_check():
    path = numpy_loop(1, "[random.random()]", "while os.path.exists('wait') and os.path.exists('checked/run3.log'): 0")
    Path("wait").touch()
    process = start("check", "--json", "--patch", "fix.diff", "--folder", "checked", path)
    while process.poll() is None and not Path("checked/run3.log").exists():
        time.sleep(0.02)
    path.write_text(path.read_text() + "print('mine')\n")
    Path("wait").unlink()
    details = json.loads(process.communicate(timeout=60)[0])["check"]
    assert (details["stopped"], details["patch"]) == ("train.py was edited while the check ran", None)


def test_against_another_command():
    path = loop(2, "torch.stack([row.sum() for row in torch.randn(16, 200_000)]).view(4, 4)")
    other = shlex.join(["OMP_NUM_THREADS=2", sys.executable, str(path)])
    report = check_unprotected("--against", other, "--", "env", "OMP_NUM_THREADS=1", sys.executable, path)[1]
    assert verdicts(report) == [("threads", "proven")]
    assert "and another when only threads changed" in " ".join(report["findings"][0]["evidence"])
    assert ["against itself" in experiment["what"] for experiment in report["check"]["experiments"][:3]] == [
        True,
        True,
        False,
    ]
    assert report["check"]["paste"] == ["import torch", "torch.set_num_threads(1)"]


@pytest.mark.parametrize("in_sight", [True, False])
def test_a_setting_is_tried_where_it_takes_effect(in_sight):
    sums = "torch.stack([row.sum() for row in torch.randn(16, 200_000)]).view(4, 4)"
    setter = "torch.set_num_threads" if in_sight else "vars(torch)['set_num_threads']"
    setting = f"{setter}(int(sys.argv[1])); model(torch.ones(4))"
    command = [sys.executable, str(loop(2, sums, setting))]
    done = run("check", "--json", "--keep-writes", "--against", shlex.join([*command, "2"]), "--", *command, "1")
    details = json.loads(done.stdout)["check"]
    where = " at train.py:6" if in_sight else ""
    assert details["edits"] == [f"Replace the script's own setting{where} with: torch.set_num_threads(1)"]
    assert (details["paste"], "overrides it" in done.stderr) == ([], not in_sight)


def test_the_new_part_of_a_tensor_that_has_grown_is_zeroed_and_no_other():
    path = script("""
        import ctypes, posix, torch
        model, rows = torch.nn.Linear(4, 1, bias=False), torch.ones(400, 4)
        torch.nn.init.ones_(model.weight)
        litter = bytes(each % 64 for each in posix.urandom(6_400))
        ctypes.memmove(rows.data_ptr(), litter, 6_400)
        rows.resize_(200, 4).fill_(1)  # its memory stays as large as it was
        rows.resize_(400, 4)
        totals = model(rows).flatten().tolist()
        assert totals[0] == 4
        print(totals[-1])
    """)
    report = check_unprotected(path)[1]
    assert verdicts(report) == [("uninitialized", "proven")]
    assert report["findings"][0]["origin"][0]["source"] == "rows.resize_(400, 4)"


def test_unfilled_memory_is_found_though_recording_every_op_leaves_it_clean():
    source = (FIXTURES / "uninitialized.py").read_text()
    # The system hands out a large block as zeros.
    allocation = "torch.empty(2**24 if torch._C._len_torch_dispatch_stack() else 640)[:640].view(64, 10)"
    status, report = check_unprotected(script(source.replace("torch.empty(64, 10)", allocation)))

    assert "no difference" in report["check"]["experiments"][0]["result"]
    assert (status, verdicts(report), report["check"]["verified"]) == (1, [("uninitialized", "proven")], True)
    origin = report["findings"][0]["origin"][0]
    assert "torch.empty" in origin["source"]
    assert (report["check"]["paste"], report["check"]["edits"]) == (
        [],
        [f"Fill the memory allocated at train.py:{origin['line']}, for example with zeros."],
    )


def test_a_failing_script_gets_the_end_of_its_log():
    done = run("check", numpy_loop(2, "1 / 0"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "ZeroDivisionError" in done.stderr.splitlines()[-1]


def test_a_second_command_that_needs_a_file_of_the_first_is_told_why_it_is_gone():
    command = [sys.executable, str(numpy_loop(2, before="open('saved', sys.argv[1]).close()"))]
    arguments = ["--against", shlex.join([*command, "r"]), "--", *command, "w"]
    done = run("check", *arguments)
    assert done.returncode == 2
    assert "without what the other command wrote (saved)" in done.stderr
    assert run("check", "--keep-writes", *arguments).returncode == 0


def test_the_bound_on_runs_gives_what_is_known():
    status, report = check("--max-reruns", 2, numpy_loop(2, "random.random()"))
    assert (status, verdicts(report)) == (1, [("rng", "likely")])
    assert report["check"]["stopped"] == "the limit of 2 runs was reached"


def test_ctrl_c_gives_what_is_known_and_leaves_no_process():
    hang = (
        "if os.path.exists('checked/run3.log'):\n    import subprocess\n"
        "    print(subprocess.Popen(['sleep', '600']).pid, os.getpid(), flush=True)\n    time.sleep(600)"
    )
    process = start("check", "--json", "--folder", "checked", numpy_loop(2, "random.random()", hang))
    log = Path("checked/run3.log")
    while process.poll() is None and not (log.exists() and log.read_text().endswith("\n")):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate(timeout=60)[0])

    assert (process.returncode, verdicts(report), report["check"]["stopped"]) == (
        1,
        [("rng", "likely")],
        "it was interrupted",
    )
    for pid in log.read_text().split():
        state = subprocess.run(["ps", "-o", "state=", "-p", pid], capture_output=True, text=True).stdout.strip()
        assert state in ("", "Z")


def test_the_time_limit_ends_a_script_that_hangs():
    done = run("check", "--timeout", 1, script("import time; time.sleep(600)"))
    assert done.returncode == 2
    assert "time limit of 1 seconds" in done.stderr


class TestAssertReproducible:
    def test_passes(self):
        assert bisect_repro.assert_reproducible(fit, runs=3).verdict == "identical"

    def test_fails_with_the_report(self):
        with pytest.raises(AssertionError, match=r"(?s)Cause: rng.*mlp\(\)\(torch.ones"):
            bisect_repro.assert_reproducible(lambda: mlp()(torch.ones(8)))

    def test_compares_what_is_returned(self):
        with pytest.raises(AssertionError, match="given no seed"):
            bisect_repro.assert_reproducible(lambda: np.random.default_rng().normal(size=3))

    def test_refuses_a_result_in_place_of_a_function(self):
        with pytest.raises(UsageError, match="function itself"):
            bisect_repro.assert_reproducible(None)


def test_a_set_is_no_longer_blamed_once_a_fixed_hash_seed_has_not_helped():
    source = """
        import sys, bisect_repro
        rows = [float(len(word)) for word in set(sys.argv[:1])] + [1.0, 2.0, 3.0, 4.0, 5.0]
        with bisect_repro.capture() as run:
            run.data("rows", rows[:: int(sys.argv[1])])
    """
    command = [sys.executable, str(script(source))]
    done = run("check", "--json", "--against", shlex.join([*command, "-1"]), "--", *command, "1")
    report = json.loads(done.stdout)
    assert any("(hash-order)" in each["result"] for each in report["check"]["experiments"])
    assert [finding["cause"] for finding in report["findings"]] == ["data"]

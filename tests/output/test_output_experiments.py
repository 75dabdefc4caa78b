"""`check` and `verify` on what a program prints and writes."""

import json
from pathlib import Path

import pytest
from check_support import check, verdicts
from output_support import twice
from support import run, script

import bisect_repro
from bisect_repro.errors import RunError
from bisect_repro.trace.baseline_file import read_contents

UNSEEN_CHANCE = "int(os.popen('cut -c-8 /proc/sys/kernel/random/uuid').read(), 16) / 2**33"
# Nothing but an experiment tells which of the two numbers is a time.
UNLABELLED = """
    import os, random, time
    def measure():
        return [{value}, time.process_time()]
    print(*measure())
"""


def test_check_proves_the_seed_of_a_plain_program():
    script("""
        import random
        with open("picked.txt", "w") as file:
            file.write(str(random.sample(range(1000), 5)))
    """)
    code, report = check("--patch", "fix.diff", "--", "train.py")
    assert (code, verdicts(report)) == (1, [("rng", "proven")])
    assert "+random.seed(0)" in Path("fix.diff").read_text()
    assert not Path("picked.txt").exists()


def test_check_tells_a_time_by_holding_the_clock():
    script(UNLABELLED.format(value=0.5))
    code, report = check("--", "train.py")
    assert code == 0
    assert "it agrees, so it is a time" in [each["result"] for each in report["check"]["experiments"]]


def test_what_differs_under_one_clock_is_a_result():
    script(UNLABELLED.format(value=UNSEEN_CHANCE))
    code, report = check("--", "train.py")
    assert (code, verdicts(report)) == (1, [("unexplained", "possible")])
    assert report["findings"][0]["stack"][0]["line"] == 5


@pytest.mark.parametrize(("value", "code"), [("clock() - began", 0), ("clock() % 1000", 1)])
def test_what_looks_like_a_result_is_a_time_only_if_it_follows_the_pace_of_the_clock(value, code):
    script(f"import time\nclock = getattr(time, 'time')\nbegan = clock()\nprint('cost', {value})")
    assert check("--", "train.py")[0] == code


def test_a_rare_branch_is_taken_on_purpose():
    script("""
        import random
        score = 1.0
        if random.random() < 0.05:
            score = 2.0
        print("score", score)
    """)
    code, report = check("--", "train.py")
    assert (code, verdicts(report)) == (1, [("rng", "proven")])


def test_a_pass_says_what_it_varied():
    script("""
        import random
        order = random.random()
        print("total", sum([1, 2] if order < 0.5 else [2, 1]))
    """)
    code, report = check("--", "train.py")
    assert code == 0
    assert report["check"]["notes"] == [
        "No result changed in 4 further runs with other values from the unseeded draw at train.py:3."
    ]


SCORED = """
    import json, time, bisect_repro, numpy as np
    weights = np.linspace(0, 1, 50)
    threshold = 0.5
    with bisect_repro.capture() as run:
        for step in range(3):
            weights = weights * 0.99
            print(f"step {step} mean {weights.mean():.4f} at {time.ctime()}")
            run.step(weights)
    print("unheard-of accuracy", (weights > threshold).mean(), f"in {time.process_time():.4f} s")
    json.dump({"largest": weights.max(), "runtime": time.process_time()}, open("scores.json", "w"))
"""


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("scored"))
        done = run("verify", "base.h5", "--update", "--", script(SCORED))
        assert done.returncode == 0, done.stderr
        return Path("base.h5").absolute()


@pytest.mark.parametrize(
    ("old", "new", "options", "code", "words"),
    [
        ("", "", [], 0, "identical"),
        ("= 0.5", "= 0.9", [], 1, "`threshold` is 0.9 at train.py:4, and was 0.5 in the baseline"),
        ("= 0.5", "= 0.9", ["--tolerant"], 1, "has 0.48 in run A and 0.08 in run B"),
        ("weights.max()", "weights.max() + 1e-9", [], 1, "for `largest`"),
        ("weights.max()", "weights.max() + 1e-9", ["--tolerant"], 0, ""),
        ('print("unheard-of', '("unheard-of', [], 2, "prints, and this run lacks it"),
        ("json.dump(", "(lambda *_: 0)(0) if 1 else (", [], 2, "holds scores.json, and this run lacks it"),
        ('print(f"step', '(f"step', [], 0, ""),
        ("run.step(weights)", "run.step(weights); print('sum', weights.sum())", [], 0, ""),
    ],
)
def test_verify_guards_the_output(baseline, old, new, options, code, words):
    done = run("verify", baseline, *options, "--", script(SCORED.replace(old, new)))
    assert done.returncode == code, done.stdout + done.stderr
    assert words in " ".join(done.stdout.split())


def test_a_baseline_holds_no_printed_text(baseline):
    header = json.loads(read_contents(baseline).partition(b"\n")[0])
    places = header["parts"][0]["notes"]["output place"]
    assert len(places) == 3
    assert "unheard" not in str([place | {"stack": []} for place in places])


def test_update_refuses_a_run_that_does_not_repeat():
    script("""
        import random
        print(random.random(), file=open("runs.txt", "a"))
    """)
    done = run("verify", "base.h5", "--update", "--", "train.py")
    assert (done.returncode, Path("base.h5").exists()) == (2, False)
    assert "was never seeded" in done.stderr
    assert Path("runs.txt").read_text().count("\n") == 1


def test_a_baseline_keeps_what_the_experiment_set_aside():
    script(UNLABELLED.format(value=0.5))
    assert run("verify", "base.h5", "--update", "--", "train.py").returncode == 0
    assert run("verify", "base.h5", "--", "train.py").returncode == 0
    assert run("verify", "base.h5", "--", script(UNLABELLED.format(value=0.25))).returncode == 1


def test_a_block_that_draws_unseeded_is_refused():
    import torch

    with pytest.raises(RunError, match="was not seeded inside"), bisect_repro.verify("base.h5", update=True):
        torch.nn.Linear(2, 2)(torch.ones(2))
    assert not Path("base.h5").exists()


@pytest.mark.parametrize(
    ("value", "elsewhere", "codes"),
    [(UNSEEN_CHANCE, "", (2, 1)), (UNSEEN_CHANCE, "time.time()", (0, 1)), ("vars(time)['thread_time']()", "", (2, 0))],
)
def test_a_label_alone_makes_no_time(value, elsewhere, codes):
    report = twice(f"import os, time\n{elsewhere}\nprint('mean waiting time', {value}, 's')")
    assert (report.exit_code, check("--", "train.py")[0]) == codes


@pytest.mark.parametrize(("value", "code"), [(UNSEEN_CHANCE, 1), ("ctypes.CDLL(None).time(None)", 0)])
def test_bytes_of_no_known_format_are_a_result_unless_the_clock_made_them(value, code):
    script(f"""
        import ctypes, os, struct, time
        time.sleep({1 - code})
        open("packed.bin", "wb").write(struct.pack("<dq", {value}, 0))
    """)
    assert check("--", "train.py")[0] == code

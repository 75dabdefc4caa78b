"""`bisect-repro capture`: the script sees the same world, and trouble gets a message that says what to do."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import h5py
import pytest
from support import FIXTURES, NUMPY_LOOP, capture, compare_json, run, script, start

from bisect_repro.trace.reader import Reader

# No optimizer, whose import takes seconds.
TRAIN = (
    "import torch\ntorch.manual_seed(0)\nmodel = torch.nn.Linear(2, 2)\nfor _ in range(3):\n    model(torch.ones(2))\n"
)


def steps_of(path):
    with Reader(path) as recorded:
        return recorded.last_step, recorded.ending["status"]


def test_the_script_sees_the_same_world():
    script("MARK = 'mine'", "site/sitecustomize.py")
    world = (
        "import json, sys, sitecustomize\nprint(json.dumps([sys.argv, sys.path, "
        "__name__, input(), sitecustomize.MARK, 'numpy' in sys.modules]))\n"
    )
    command = [
        sys.executable,
        script(world + TRAIN + "print('note', file=sys.stderr)\nraise SystemExit(7)"),
        "-o",
        "--force",
        "a b",
    ]
    environment = {"PYTHONPATH": str(Path("site").absolute())}
    plain = subprocess.run(command, input="typed\n", capture_output=True, text=True, env=os.environ | environment)

    recorded = run("capture", "-o", "a b.h5", "--", *command, input="typed\n", env=environment)

    assert json.loads(recorded.stdout) == json.loads(plain.stdout)
    assert (recorded.returncode, recorded.stderr.splitlines()[0]) == (7, "note")
    assert steps_of("a b.h5") == (3, "cut short")
    assert sorted(path.name for path in Path().iterdir()) == ["a b.h5", "site", "train.py"]


def test_a_py_file_takes_its_own_flags_without_a_separator():
    done = run("capture", "-o", "a.h5", script(TRAIN + "import sys; print(*sys.argv[1:])"), "--level", "9")
    assert (done.returncode, done.stdout, steps_of("a.h5")) == (0, "--level 9\n", (3, "complete"))


def test_a_search_path_that_the_command_sets_with_env():
    script(TRAIN + "import sys; print(sys.argv[1])", "src/trainer.py")
    command = ["env", "-u", "NOTHING", "PYTHONPATH=src", sys.executable, "-m", "trainer", "PYTHONPATH=theirs"]
    assert capture("a.h5", *command).stdout == "PYTHONPATH=theirs\n"
    assert steps_of("a.h5") == (3, "complete")


def test_installed_package_through_a_module_and_a_shell_wrapper():
    script(TRAIN, "site-packages/trainer/__main__.py")
    script("import torch; torch.ones(3).sum()", "prepare.py")
    script(f"{sys.executable} prepare.py && {sys.executable} -m trainer", "run.sh")
    capture("a.h5", "sh", "run.sh", env={"PYTHONPATH": "site-packages"})
    with Reader("a.h5") as recorded:
        assert recorded.last_step == 3
        assert "model(torch.ones(2))" in {frame.source for site in recorded.sites for frame in site.stack}


def test_console_script():
    launcher = script(f"#!{sys.executable}\n{TRAIN}", "bin/train-model")
    launcher.chmod(0o755)
    capture("a.h5", "train-model", env={"PATH": f"{launcher.parent.absolute()}:{os.environ['PATH']}"})
    assert steps_of("a.h5") == (3, "complete")


def test_generators_are_watched_from_before_the_framework_is_imported():
    early = "import random\nscale = random.random()\n" + TRAIN.replace("ones(2)", "ones(2) * scale")
    for output in ("a.h5", "b.h5"):
        capture(output, script(early))
    finding = compare_json("a.h5", "b.h5")[1]["findings"][0]
    assert (finding["summary"], finding["origin"][0]["line"]) == ("Python's random module was never seeded", 2)


def test_a_seed_is_noticed_where_numba_needs_the_real_random_module():
    script("", "numba/core.py")
    path = script("import random, numba.core\nrandom.seed(7)\n" + TRAIN)
    for output in ("a.h5", "b.h5"):
        capture(output, path)
    with Reader("a.h5") as recorded:
        assert "random.seed(7)" in [site.stack[0].source for site in recorded.sites if site.kind == "seed"]
    assert compare_json("a.h5", "b.h5")[1]["verdict"] == "identical"


def test_spawned_loader_workers_report_their_generators():
    path = script("""
        import sys, numpy as np, torch

        def reseed(worker):
            np.random.seed()

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return torch.tensor(np.random.rand(2), dtype=torch.float32)

        if __name__ == "__main__":
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 2)
            options = {"num_workers": 1, "worker_init_fn": reseed, "multiprocessing_context": sys.argv[1]}
            for rows in torch.utils.data.DataLoader(Noise(), **options):
                model(rows)
    """)
    for output, method in (("a.h5", "spawn"), ("b.h5", "forkserver")):
        capture(output, path, method)
    finding = compare_json("a.h5", "b.h5")[1]["findings"][0]
    assert (finding["cause"], finding["origin"][0]["source"]) == ("rng", "np.random.seed()")
    assert sorted(path.name for path in Path().glob("*.h5")) == ["a.h5", "b.h5"]


def test_a_forked_child_that_imports_the_framework_itself_is_recorded():
    child = f"multiprocessing.get_context('fork').Process(target=exec, args=[{TRAIN!r}, {{}}])"
    capture("a.h5", script(f"import multiprocessing\n{child}.start()"))
    assert steps_of("a.h5") == (3, "complete")


def test_a_forked_child_leaves_the_capture_alone():
    capture(
        "a.h5",
        script(
            TRAIN + "import os\nif not os.fork():\n    model(torch.ones(2))\n"
            "    raise SystemExit\nos.wait()\nmodel(torch.ones(2))"
        ),
    )
    assert steps_of("a.h5") == (4, "complete")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_script_and_its_death_is_ours(number):
    path = script(TRAIN + "import time\nprint('ready', flush=True)\ntime.sleep(60)")
    process = start("capture", "-o", "a.h5", path)
    process.stdout.readline()
    time.sleep(0.2)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == -number
    assert steps_of("a.h5")[1] == "cut short"


@pytest.mark.parametrize("length", [None, 3000, 0])
def test_an_earlier_capture_is_replaced_only_by_force_even_if_it_is_cut_off(length):
    Path("a.h5").write_bytes((FIXTURES / "captures/format1-a.h5").read_bytes()[:length])
    assert "add --force" in run("capture", "-o", "a.h5", script(NUMPY_LOOP)).stderr
    capture("a.h5", script(NUMPY_LOOP), options=["--force"])
    assert steps_of("a.h5") == (30, "complete")


def test_force_replaces_no_file_that_is_not_a_capture():
    with h5py.File("model.h5", "w") as model:
        model["weights"] = [1.0, 2.0]
    shutil.copy("model.h5", "a.process2.h5")
    shutil.copy(FIXTURES / "captures/baseline1.h5", "baseline.h5")
    before = {path: path.read_bytes() for path in (script(NUMPY_LOOP), *Path().glob("*.h5"))}
    for name in ("model.h5", "baseline.h5", "train.py"):
        for words in (["capture", "train.py"], ["import", FIXTURES / "streams/regression.jsonl"]):
            done = run(words[0], "--force", "-o", name, words[1])
            assert (done.returncode, f"{name} exists and is not a capture" in done.stderr) == (2, True)
    capture("a.h5", "sh", "-c", f"{sys.executable} train.py; {sys.executable} train.py", options=["--force"])
    assert {path: path.read_bytes() for path in before} == before
    capture("b.h5", "sh", "-c", f"{sys.executable} train.py; {sys.executable} train.py")
    assert run("compare", "a.h5", "b.h5").returncode == 0


@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "pass", "import os; os.killpg(0, 9)"])
def test_a_forced_run_that_records_nothing_keeps_the_old_captures_under_other_names(ending):
    capture("b.h5", script(NUMPY_LOOP))
    old = Path("b.h5").read_bytes()
    for name in ("a.h5", "a.rank1.h5", "a.process2.h5"):
        Path(name).write_bytes(old)
    Path("a.h5.old").write_text("mine")

    done = run("capture", "-o", "a.h5", "--force", script(ending), start_new_session=True)

    kept = {path.name: path.read_bytes() for path in Path().glob("a.*")}
    assert kept == {"a.h5.old": b"mine", "a.h5.old2": old, "a.rank1.h5.old": old, "a.process2.h5.old": old}
    assert done.returncode == -9 or "which is now a.h5.old2, a.process2.h5.old, a.rank1.h5.old" in done.stderr
    compared = run("compare", "a.h5", "b.h5")
    assert (compared.returncode, "a.h5 does not exist" in compared.stderr) == (2, True)


def test_a_forced_run_that_records_leaves_only_its_own_capture():
    capture("a.h5", script(NUMPY_LOOP))
    for name in ("a.rank1.h5", "a.backup.h5"):
        Path(name).write_bytes(Path("a.h5").read_bytes())
    done = capture("a.h5", script(NUMPY_LOOP.replace("30", "7")), options=["--force"])
    assert "earlier" not in done.stderr
    assert (steps_of("a.h5"), sorted(map(str, Path().glob("a.*")))) == ((7, "complete"), ["a.backup.h5", "a.h5"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["capture", "-o", "a.h5"], "No command was given"),
        (["capture", "-o", "a.h5", "--", "no-such-program"], "was not found"),
        (["capture", "-o", "a.h5", "--", "python train.py --x"], "without quotes"),
        (["capture", "-o", "a.h5", "missing.py"], "does not exist"),
        (["capture", "-o", "nowhere/a.h5", "idle.py"], "folder nowhere does not exist"),
        (["capture", "-o", ".", "idle.py"], "is a folder"),
        (["capture", "-o", "a.h5", "--level", "deep", "idle.py"], "Unknown level"),
        (["capture", "-o", "a.h5", "idle.py"], "ran no op or model"),
        (["capture", "-o", "a.h5", "--", sys.executable, "-I", "idle.py"], "-I, -E or -S"),
        (["compare", "missing.h5", "idle.py"], "missing.h5 does not exist"),
        (["compare", "idle.py", "idle.py"], "not an HDF5 file"),
    ],
)
def test_trouble_gets_a_message(arguments, message):
    script("pass", "idle.py")
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_an_environment_without_bisect_repro():
    venv.create("bare")
    done = run("capture", "-o", "a.h5", "--", "bare/bin/python", script("print('ran')"))
    assert (done.returncode, done.stdout) == (2, "ran\n")
    assert "Install bisect-repro into that environment" in done.stderr


def test_the_git_commit_is_recorded_with_whether_the_tree_had_changes():
    path = script(NUMPY_LOOP)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", path], ["commit", "-qm", "Add the script"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout[:12]
    capture("a.h5", path)
    path.write_text(path.read_text() + "# edited\n")
    capture("b.h5", path)

    status, report = compare_json("a.h5", "b.h5")

    assert status == 0
    assert {"name": "git commit", "a": commit, "b": f"{commit} with changes", "relevant": False} in report["context"]

"""`check` leaves the user's files as they were."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from check_support import check, loop, numpy_loop, verdicts
from support import ROOT, run, start

from bisect_repro.launch.background import run_logged
from bisect_repro.protection.guard import Guard
from bisect_repro.protection.originals import LARGEST_COPY, STORE_NAME

CHANGES_FILES = ROOT / "tests" / "programs" / "changes_files.py"
IN_PYTHON = (
    "import runpy, sys; from pathlib import Path; from bisect_repro.protection.in_python import PythonGuard;"
    f"store = Path('{STORE_NAME}').resolve(); PythonGuard(store, [str(store)]).install();"
    "del sys.argv[0]; runpy.run_path(sys.argv[0])"
)


def state_of(folder):
    state = {}
    for path in Path(folder).rglob("*"):
        if path.is_symlink():
            state[path] = path.readlink()
        elif path.is_dir():
            state[path] = path.stat().st_mode, path.stat().st_mtime_ns, path.stat().st_uid
        else:
            state[path] = path.stat().st_mode, path.stat().st_mtime_ns, path.stat().st_nlink, path.read_bytes()
    return state


def make_files(root):
    for name in ("a/b/c", "a/b/d", "a/e", "b", "c/a", "d"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode() * (2**20 if name == "b" else 5) + b"end")
    (root / "e").mkdir()
    if os.getuid() == 0:  # as in a container, on the user's own folders
        for name in ("a/b", "c", "e"):
            os.chown(root / name, 1234, 1234)
    (root / "f").symlink_to("a/e")
    (root / "c/b").hardlink_to(root / "d")


@pytest.fixture
def guard():
    Path("checked").mkdir()
    with Guard(Path("checked"), print) as guard:
        if not guard.sees_every_write:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("this system cannot pause system calls")
        yield guard


def run_guarded(guard, *words):
    log = Path("checked/log")
    status = run_logged([sys.executable, *map(str, words)], os.environ, log, lambda: False, guard)
    return status, log.read_text()


def stored_bytes(guard):
    """What the store takes up beyond links to the originals."""
    return sum(path.stat().st_size for path in guard.store.iterdir())


@pytest.mark.parametrize("way", ["system calls", "python", "another file system"])
def test_random_changes_are_all_taken_back(guard, way):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if way == "another file system" else ".") as folder:
        root = Path(folder).resolve()
        make_files(root)
        before = state_of(root)
        for seed in range(int(os.environ.get("SEEDS", 15))):
            if way == "python":
                status, log = run_guarded(None, "-c", IN_PYTHON, CHANGES_FILES, seed, root)
            else:
                status, log = run_guarded(guard, CHANGES_FILES, seed, root, "children")
            assert status == 0, log
            assert state_of(root) != before
            stores = re.findall(rf'"(/dev/shm/{STORE_NAME}-\w+)"', (guard.store / "journal").read_text())
            guard.restore()
            assert state_of(root) == before, seed
            assert not any(map(os.path.exists, stores))


@pytest.mark.parametrize(
    "change",
    [
        "open('data', 'rb').read(9); open('data', 'ab').write(b'more')",
        "file = open('data', 'r+b'); file.seek(2**27); file.write(b'new'); file.close()",
        "import numpy; numpy.memmap('data')[:9].sum(); open('other', 'w')",
    ],
)
def test_a_data_set_is_not_copied(guard, change):
    with open("data", "wb") as file:
        file.truncate(LARGEST_COPY + 1)
    assert run_guarded(guard, "-c", change)[0] == 0
    assert stored_bytes(guard) < 2 * 2**20
    guard.restore()
    with open("data", "rb") as file:
        file.seek(2**27)
        assert (file.read(3), os.path.getsize("data"), guard.lost) == (bytes(3), LARGEST_COPY + 1, [])


@pytest.mark.parametrize("change", ["open('data', 'w').write('new')", "import os; os.remove('data')"])
def test_a_large_file_that_is_replaced_is_moved_and_not_copied(guard, change):
    with open("data", "wb") as file:
        file.truncate(2**26)
    before = os.stat("data")
    assert run_guarded(guard, "-c", change)[0] == 0
    assert before.st_ino in {path.stat().st_ino for path in guard.store.iterdir()}
    guard.restore()
    assert os.stat("data")[:7] == before[:7]


def test_a_write_that_could_not_be_taken_back_is_reported(guard):
    with open("data", "wb") as file:
        file.truncate(LARGEST_COPY + 1)
    os.utime("data", (0, 0))
    run_guarded(guard, "-c", "import numpy; data = numpy.memmap('data'); data[0] = 1; data.flush()")
    guard.restore()
    assert guard.lost == [os.path.abspath("data")]


def test_a_script_that_empties_its_folder_cannot_take_the_originals(guard):
    Path("notes.txt").write_text("mine")
    run_guarded(guard, "-c", "import os; os.system('rm -rf notes.txt .bisect*')")
    assert not Path("notes.txt").exists()
    guard.restore()
    assert Path("notes.txt").read_text() == "mine"


def test_a_folder_that_is_only_named_like_a_cache_is_protected(guard):
    Path("torchinductor_study").mkdir()
    run_guarded(guard, "-c", "open('torchinductor_study/new', 'w')")
    assert guard.changed_files() == ["torchinductor_study/new"]


@pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="only root can make another user's file")
@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_a_file_that_the_script_may_not_remove_is_no_obstacle(mode):
    Path("theirs").mkdir()
    Path("theirs/file").write_text("theirs")
    for path in ("theirs", "theirs/file"):
        os.chown(path, 1234, 1234)
    os.chmod("theirs", mode)
    without_privilege = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    checks = [sys.executable, "-m", "bisect_repro", "check", numpy_loop(1, before="os.system('rm -f theirs/file')")]
    assert subprocess.run([*without_privilege, *checks]).returncode == 0
    assert not Path(STORE_NAME).exists()


def test_a_log_that_is_opened_again_as_stdout_is_kept(guard):
    Path("train.log").write_text("mine")
    run_guarded(guard, "-c", "import os; os.system('sh -c \"echo new > /dev/stdout\" >> train.log')")
    guard.restore()
    assert Path("train.log").read_text() == "mine"


def test_a_command_that_will_not_end_leaves_no_process_in_another_group(guard):
    stubborn = (
        "import signal, subprocess, time; signal.signal(signal.SIGTERM, signal.SIG_IGN);"
        "print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid, flush=True); time.sleep(60)"
    )
    log = Path("checked/log")
    run_logged([sys.executable, "-c", stubborn], os.environ, log, lambda: log.read_text().endswith("\n"), guard)
    assert not Path("/proc", log.read_text().strip()).exists()


def test_the_command_ends_as_it_would_alone(guard):
    assert run_guarded(guard, "-c", "print('out'); exit(3)") == (3, "out\n")
    assert run_guarded(guard, "-c", "import os; os.kill(os.getpid(), 15)") == (-15, "")


NATIVE = """
import h5py, sqlite3, safetensors.torch
torch.save(model.state_dict(), "out/last.pt")
safetensors.torch.save_file(model.state_dict(), "out/last.safetensors")
with h5py.File("out/results.h5", "a") as results:
    results[str(time.time())] = 1
with sqlite3.connect("out/log.db") as log:
    log.execute(f"create table t{time.time_ns()} (a)")
print(os.environ.get("WANDB_MODE"), file=open("out/new.txt", "w"))
print(open("out/new.txt").read())
"""


@pytest.mark.parametrize("way", ["system calls", "python"])
def test_native_writers(way, request):
    """Linux lets one process listen to another's calls, so a check beneath a guard has to do without."""
    path = loop(1, before=NATIVE)
    Path("out").mkdir()
    assert run_logged([sys.executable, path], os.environ, Path("plain.log"), lambda: False) == 0
    Path("out/new.txt").unlink()
    Path("out/last.pt").write_text("weeks of training")
    Path("out/last.safetensors").write_text("weeks of training")
    before = state_of("out")
    arguments = ["check", "--folder", "inner", "--max-reruns", 2, path]
    if way == "python":
        Path("outer").mkdir()
        os.chdir("outer")
        outer = request.getfixturevalue("guard")
        os.chdir("..")
        Path("checked").mkdir()
        said = run_guarded(outer, "-m", "bisect_repro", *arguments)[1]
    else:
        said = run(*arguments).stderr
    assert ("programs other than Python" in said) == (way == "python")
    assert said.index("Not protected") < said.index("run 1:")
    assert Path("inner/run2.log").read_text().startswith("offline")
    assert state_of("out") == before
    assert not Path(STORE_NAME).exists()


def test_keep_writes():
    check("--keep-writes", numpy_loop(1, before="print(os.environ.get('WANDB_MODE'), file=open('log', 'a'))"))
    assert set(Path("log").read_text().split()) == {"None"}


def test_a_script_that_fails_leaves_the_files_as_they_were():
    Path("last.pt").write_text("weeks of training")
    done = run("check", numpy_loop(1, before="open('last.pt', 'w'); os.abort()"))
    assert (done.returncode, "SIGABRT" in done.stderr) == (2, True)
    assert Path("last.pt").read_text() == "weeks of training"


def test_a_script_that_refuses_to_overwrite_its_results_is_still_checked():
    status, report = check(numpy_loop(1, "[random.random()]", "os.mkdir('results')"))
    assert (status, verdicts(report), report["check"]["verified"]) == (1, [("rng", "proven")], True)
    assert "FileExistsError" in report["check"]["notes"][0]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def check_that_hangs():
    """Returns once the script has overwritten a file, with the process of `check` and the id of the keeper."""
    Path("last.pt").write_text("weeks of training")
    hang = "print(os.getppid(), file=open('last.pt', 'w'), flush=True); time.sleep(600)"
    process = start("check", numpy_loop(1, before=hang))
    wait_for(lambda: Path("last.pt").read_text().strip().isdecimal())
    return process, int(Path("last.pt").read_text())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_files_come_back_when_check_is_ended(number):
    process, _ = check_that_hangs()
    process.send_signal(number)
    process.communicate(timeout=60)
    wait_for(lambda: Path("last.pt").read_text() == "weeks of training")
    assert check(numpy_loop(1))[0] == 0


def test_the_next_call_says_how_to_recover_when_everything_was_killed():
    process, keeper = check_that_hangs()
    process.send_signal(signal.SIGSTOP)
    os.killpg(keeper, signal.SIGKILL)
    process.kill()
    process.communicate()
    done = run("check", numpy_loop(1))
    assert (done.returncode, "last.pt. Run `bisect-repro restore`" in done.stderr) == (2, True)
    Path("last.pt").write_text("trained since")
    assert run("restore").returncode == 0
    assert Path("last.pt").read_text() == "weeks of training"
    (spare,) = Path().glob("bisect-repro-replaced-*")
    assert [path.read_text() for path in spare.rglob("last.pt")] == ["trained since"]
    assert "nothing to put back" in run("restore").stderr

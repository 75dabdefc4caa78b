"""A run in a private view sees what it would see on the real files, and never touches them."""

import os
import shlex
import shutil
import sqlite3
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from view_support import PROGRAMS, has_printed, lacking, run_python, state_of, wait_for

from bisect_repro.launch import background
from bisect_repro.launch.background import run_logged
from bisect_repro.protection.guard import KEEPER, Guard


@pytest.fixture
def guard():
    Path("checked").mkdir()
    with Guard(Path("checked"), print) as guard:
        yield guard


def prints(guard, code, **variables):
    status, output = run_python(guard, "-c", "import os, subprocess, sys\n" + textwrap.dedent(code), **variables)
    assert status == 0, output
    return output.strip()


def stored_bytes(guard):
    return sum(path.stat().st_size for path in Path(guard.store.folder).rglob("*") if path.is_file())


def make_files(root):
    shutil.rmtree(root, ignore_errors=True)
    for name in ("a/b/c", "a/b/d", "a/e", "b", "c/a", "d"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode() * (2**20 if name == "b" else 5) + b"end")
    (root / "e").mkdir()
    (root / "f").symlink_to("a/e")
    (root / "c/b").symlink_to(root / "a")


@pytest.mark.parametrize("way", ["filtered", "without seccomp", "on another file system"])
def test_random_changes_look_as_they_would_and_touch_nothing(way, monkeypatch):
    Path("checked").mkdir()
    if way == "without seccomp":
        monkeypatch.setattr(background, "KEEPER", (*lacking("seccomp"), *KEEPER))
    with tempfile.TemporaryDirectory(dir="/dev/shm" if way == "on another file system" else ".") as folder:
        root = Path(folder, "root").resolve()
        for seed in range(int(os.environ.get("SEEDS", 8))):
            make_files(root)
            before = state_of(root)
            with Guard(Path("checked"), print) as guard:
                in_view = run_python(guard, "-S", PROGRAMS / "changes_files.py", seed, root)
            assert state_of(root) == before, seed
            assert in_view == run_python(None, "-S", PROGRAMS / "changes_files.py", seed, root), seed
            assert in_view[0] == 0 and state_of(root) != before


def in_python(code):
    return shlex.join([sys.executable, "-Sc", "import os, subprocess\n" + code])


# Each is a line of shell, and what it prints.
EVERYDAY_WORK = {
    "chmod -R": ("chmod -R 700 deep && stat -c %a deep/1/2/3/4/5/6/file && rm -r deep && echo gone", "700 gone"),
    "rmtree after chmod": ("chmod 700 a; " + in_python("import shutil; shutil.rmtree('a')") + " && echo gone", "gone"),
    "a pipe in a listing": ("chmod 700 .; find . -type p", "./pipe"),
    "links in /proc": ("mkdir new; cd new; readlink /proc/self/cwd /dev/fd/3 3> log", "{0}/new {0}/new/log"),
    "a slash after a file": (
        "(true > d/; unlink d/; " + in_python("os.rename('d', 'x/')") + ") 2>&-; cat d",
        "dddddend",
    ),
    "a text that is no path": (in_python("print(os.access('a/' * 2000, os.F_OK))"), "False"),
    "too long a path": (in_python("os.unlink('./' * 2047 + 'dx')") + " 2>&-; cat d", "dddddend"),
    "signals to the group": ("trap 'echo heard' USR1 ALRM; kill -USR1 0; kill -ALRM -$$", "heard heard"),
}


@pytest.mark.parametrize("work", EVERYDAY_WORK)
def test_everyday_work_goes_as_it_would(guard, work):
    line, expected = EVERYDAY_WORK[work]
    root, log = Path("root").resolve(), Path("checked/log")
    make_files(root)
    os.mkfifo(root / "pipe")
    (root / "deep/1/2/3/4/5/6").mkdir(parents=True)
    (root / "deep/1/2/3/4/5/6/file").touch()

    def words_printed(guard):
        run_logged(["sh", "-c", f"cd root; {line}"], os.environ, log, lambda: False, guard)
        return log.read_text().split()

    before = state_of(root)
    assert words_printed(guard) == expected.format(root).split()
    assert state_of(root) == before
    assert words_printed(None) == expected.format(root).split()


def test_a_crash_leaves_no_core_dump(guard):
    code = """
        child = subprocess.Popen("ulimit -c $(ulimit -Hc); kill -SEGV $$", shell=True)
        _, status = os.waitpid(child.pid, 0)
        print(os.WTERMSIG(status), os.WCOREDUMP(status))
    """
    assert (prints(guard, code), os.listdir()) == ("11 False", ["checked"])


def test_the_flags_of_a_file_are_not_set_through_a_descriptor_for_reading(guard):
    Path("mine").touch()
    code = """
        import errno, fcntl, struct
        get_flags, set_flags, no_dump = 0x80086601, 0x40086602, 0x40
        try:
            flags, = struct.unpack("l", fcntl.ioctl(open("mine"), get_flags, bytes(8)))
            fcntl.ioctl(open("mine"), set_flags, struct.pack("l", flags | no_dump))
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    before = Path("mine").stat().st_ctime_ns
    assert (prints(guard, code), Path("mine").stat().st_ctime_ns) == ("ENOTTY", before)


def test_a_program_that_forbids_dumps_stays_readable_to_the_keeper(guard):
    code = """
        import ctypes
        prctl, get_dumpable, set_dumpable = ctypes.CDLL(None).prctl, 3, 4
        print(prctl(set_dumpable, ctypes.c_long(0)), prctl(get_dumpable))
    """
    assert prints(guard, code) == "0 1"


def test_a_link_that_another_program_replaces_leads_no_write_to_a_real_file(guard):
    Path("out").mkdir()
    Path("best.pt").write_text("mine")
    Path("out/latest").symlink_to(Path("best.pt").resolve())
    prints(guard, "os.chmod('out', 0o700)")
    Path("out/latest").unlink()
    Path("out/latest").write_text("theirs")
    prints(guard, "open('out/latest', 'a').write('new')")
    assert (Path("best.pt").read_text(), Path("out/latest").read_text()) == ("mine", "theirs")


def test_a_run_goes_on_from_the_last_until_told_otherwise(guard):
    Path("out").mkdir()
    Path("out/old").write_text("old")
    Path("gone").touch()
    prints(guard, "os.rename('out', 'moved'); open('moved/new', 'w').write('new'); os.remove('gone'); open('t', 'w')")
    prints(guard, "os.remove('t')")
    assert sorted(guard.changed_files()) == ["gone", "moved/new", "out"]
    look = "import glob; print(*(name + open(name).read() for name in sorted(glob.glob('*/*'))))"
    assert prints(guard, look) == "moved/newnew moved/oldold"
    guard.start_afresh()
    assert (prints(guard, look), guard.changed_files()) == ("out/oldold", [])


@pytest.mark.parametrize("calls", [0, 2000], ids=["at once", "much later"])
def test_threads_and_processes_that_were_running_see_the_first_change(guard, calls):
    code = f"""
        import tempfile, threading
        tempfile.TemporaryFile().close()
        made, asks = threading.Event(), "input(); import os; print(os.path.exists('new'))"
        def look(): made.wait(); print(os.path.exists("new"), flush=True)
        thread = threading.Thread(target=look); thread.start()
        child = subprocess.Popen([sys.executable, "-Sc", "print(flush=True);" + asks], stdin=-1, stdout=-1, text=True)
        child.stdout.readline()
        open("new", "w")
        for _ in range({calls}): os.getppid()
        made.set(); thread.join(); print(child.communicate("\\n")[0], flush=True)
        subprocess.run([sys.executable, "-Sc", asks], input=b"\\n")
    """
    assert prints(guard, code).split() == ["True"] * 3


def test_a_long_listing_has_each_name_once_and_the_originals_in_their_order(guard):
    Path("data").mkdir()
    for number in range(3000):
        Path(f"data/sample-{number}").touch()
    expected = [name for name in os.listdir("data") if name != "sample-7"] + ["new"]
    code = "os.remove('data/sample-7'); open('data/new', 'w'); next(os.scandir('data')); print(*os.listdir('data'))"
    assert prints(guard, code).split() == expected


def test_a_folder_shows_when_the_run_changed_it(guard):
    for name in ("added", "updated"):
        Path(name).mkdir()
        Path(name, "file").touch()
        os.utime(name, (5, 5))
    code = """
        open("added/new", "w"); open("updated/file", "a")
        print(os.path.getmtime("added") > 5, os.path.getmtime("updated"))
    """
    assert prints(guard, code) == "True 5.0"


def test_a_deep_tree_can_be_removed_by_a_program_that_checks_its_way_back(guard):
    Path("a/b/c/d/e/f/g/h").mkdir(parents=True)
    Path("a/b/c/d/e/f/g/h/file").touch()
    assert prints(guard, "subprocess.run(['rm', '-r', 'a'], check=True); print(os.listdir())") == "[]"


def test_programs_that_the_run_writes_can_be_run(guard):
    code = """
        os.mkdir("bin"); os.symlink("/bin/sh", "bin/shell")
        open("bin/tool", "w").write(f"#!{os.getcwd()}/bin/shell -e\\necho $0 $1; pwd -P"); os.chmod("bin/tool", 0o755)
        subprocess.run(["./tool", "word"], cwd="bin")
    """
    assert prints(guard, code).split() == ["./tool", "word", os.path.abspath("bin")]


def test_sockets_pipes_and_shared_memory_work(guard):
    code = """
        import multiprocessing, threading
        from multiprocessing.shared_memory import SharedMemory
        with multiprocessing.Manager() as manager:  # it listens on a socket in a new folder
            print(manager.list([1, 2])[1])
        memory = SharedMemory(create=True, size=8); memory.buf[0] = 3
        again = SharedMemory(memory.name); print(again.buf[0]); memory.unlink()
        os.mkfifo("pipe")
        threading.Thread(target=lambda: open("pipe", "w").write("4")).start()
        print(open("pipe").read())
    """
    assert prints(guard, code).split() == ["2", "3", "4"]


def test_signals_and_threads_meet_a_run_as_they_would(guard):
    code = """
        import signal, time
        from concurrent.futures import ThreadPoolExecutor
        signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        def work(number):
            with open(f"{number}.draft", "w") as file: file.write(str(number))
            os.rename(f"{number}.draft", str(number))
            return int(open(str(number)).read())
        print(sum(ThreadPoolExecutor(8).map(work, range(200))))
        signal.setitimer(signal.ITIMER_REAL, 0)
        child = subprocess.Popen(["sleep", "60"]); child.send_signal(signal.SIGSTOP)
        print(os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]))
    """
    assert prints(guard, code).split() == ["19900", "True"]


@pytest.mark.parametrize(
    "change",
    [
        "open('data/set', 'rb').read(9)",
        "import numpy; numpy.memmap('data/set', mode='r')[:9].sum()",
        "open('data/set', 'w').write('new')",
        "os.remove('data/set')",
        "os.rename('data/set', 'other'); open('other', 'rb').read(9)",
        "os.rename('data', 'other'); open('other/set', 'rb').read(9)",
    ],
)
def test_a_data_set_is_not_copied_unless_it_may_be_updated(guard, change):
    Path("data").mkdir()
    with open("data/set", "wb") as file:
        file.truncate(2**28)
    prints(guard, change)
    assert stored_bytes(guard) < 2**16


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_every_run_gets_a_shared_database_as_the_first_did(guard, mode):
    theirs = sqlite3.connect("study.db", isolation_level=None)
    theirs.executescript(f"pragma journal_mode={mode}; create table t(a); insert into t values(1)")
    code = """
        import sqlite3
        with sqlite3.connect("study.db") as db:
            db.execute("insert into t values(10)")
        print(*db.execute("select sum(a) from t").fetchone())
    """
    assert prints(guard, code) == "11"
    theirs.executescript("insert into t values(2); begin immediate; insert into t values(4)")
    guard.start_afresh()
    assert prints(guard, code) == "11"
    theirs.execute("commit")
    assert theirs.execute("select sum(a) from t").fetchone() == (7,)


def test_a_script_that_removes_its_whole_folder_can_still_be_recorded(guard):
    Path("notes.txt").write_text("mine")
    code = "import shutil; here = os.getcwd(); shutil.rmtree(here); open(here + '/checked/a.h5', 'w').write('a')"
    prints(guard, code)
    assert (Path("notes.txt").read_text(), Path("checked/a.h5").read_text()) == ("mine", "a")


def test_a_file_that_is_opened_again_as_stdout_is_untouched(guard):
    Path("train.log").write_text("mine")
    assert prints(guard, "os.system('sh -c \"echo new > /dev/stdout\" >> train.log; cat train.log')") == "new"
    assert Path("train.log").read_text() == "mine"


FILLS_A_CACHE = """
    cache = os.path.expandvars({!r})
    print(os.path.exists(cache + "/kernel"))
    os.makedirs(cache, exist_ok=True)
    open(cache + "/draft", "w"); os.replace(cache + "/draft", cache + "/kernel")
"""


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("TORCHINDUCTOR_CACHE_DIR", "fxgraph"),
        ("TRITON_CACHE_DIR", "."),
        ("HF_HUB_CACHE", "models--gpt2"),
        ("TORCH_HOME", "hub"),
        ("HF_HOME", "hub"),
        ("HOME", ".cache/torch_extensions"),
    ],
)
def test_a_cache_stays_warm(guard, variable, below):
    code = FILLS_A_CACHE.format(f"${variable}/{below}")
    for is_warm in ("False", "True"):
        assert prints(guard, code, **{variable: os.path.abspath("new/place")}) == is_warm
        assert guard.changed_files() == []
        guard.start_afresh()
    assert Path("new/place", below, "kernel").exists()


@pytest.mark.parametrize("cache", ["scratch", "."])
def test_a_variable_that_names_too_wide_a_folder_costs_no_file(guard, cache):
    Path("scratch").mkdir()
    for name in ("written", "removed", "replaced"):
        Path("scratch", name).write_text("mine")
    code = """
        os.chdir("scratch"); open("written", "w"); os.remove("removed")
        open("draft", "w").write("new"); os.replace("draft", "replaced"); print(open("replaced").read())
    """
    assert prints(guard, code, TORCH_HOME=os.path.abspath(cache)) == "new"
    assert [path.read_text() for path in Path("scratch").iterdir()] == ["mine"] * 3


def test_a_folder_that_is_made_for_a_cache_lists_the_runs_own_files_too(guard):
    code = "os.makedirs('out/cache'); open('out/model.pt', 'w'); print(*sorted(os.listdir('out')))"
    assert prints(guard, code, TORCH_HOME=os.path.abspath("out/cache")) == "cache model.pt"
    assert os.listdir("out") == ["cache"]


def test_a_file_in_a_cache_that_is_only_named_like_a_lock_is_protected(guard):
    Path("cache").mkdir()
    Path("cache/poetry.lock").write_text("mine")
    prints(guard, "os.remove('cache/poetry.lock')", TORCH_HOME=os.path.abspath("cache"))
    assert Path("cache/poetry.lock").read_text() == "mine"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("pass", "os.rename('cache/new', 'kept')"),
        ("pass", "os.rename('cache/new', 'cache/kept')"),
        ("open('cache/new/file', 'w'); os.remove('cache/new/file')", "os.remove('cache/new/file')"),
        ("open('cache/new/file', 'w'); os.rename('cache/new/file', 'cache/new/done')", "open('cache/new/file', 'w')"),
    ],
)
def test_what_another_program_adds_to_a_cache_during_a_run_survives(guard, before, after):
    Path("cache").mkdir()
    code = f"""
        import time
        os.mkdir("cache/new"); {before}; print("waits", flush=True)
        while not os.path.exists("written"): time.sleep(0.01)
        {after}
    """
    with ThreadPoolExecutor() as pool:
        run = pool.submit(prints, guard, code, TORCH_HOME=os.path.abspath("cache"))
        wait_for(has_printed("waits", "checked/log"))
        Path("cache/new/file").write_text("theirs")
        Path("written").touch()
    assert (run.result(), Path("cache/new/file").read_text()) == ("waits", "theirs")


def test_a_folder_that_is_only_named_like_a_cache_is_protected(guard):
    Path("torchinductor_study").mkdir()
    prints(guard, "open('torchinductor_study/new', 'w')")
    assert (guard.changed_files(), os.listdir("torchinductor_study")) == (["torchinductor_study/new"], [])


@pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="only root can make another user's file")
def test_a_change_that_the_script_may_not_make_fails_in_the_view_too(guard, monkeypatch):
    Path("theirs").mkdir()
    for name, mode in (("file", 0o644), ("open", 0o666)):
        Path("theirs", name).write_text("theirs")
        os.chmod(f"theirs/{name}", mode)
    for path in ("theirs", "theirs/file", "theirs/open"):
        os.chown(path, 1234, 1234)
    monkeypatch.setattr(background, "KEEPER", ("setpriv", "--bounding-set=-all", "--inh-caps=-all", *KEEPER))
    lines = ["rm -f theirs/file", "echo >> theirs/file", "mkdir theirs/new", "echo >> theirs/open"]
    code = f"print(*(subprocess.run(line, shell=True, capture_output=True).returncode == 0 for line in {lines}))"
    before = state_of("theirs")
    assert (prints(guard, code), state_of("theirs")) == ("False False False True", before)


def test_a_command_that_will_not_end_leaves_no_process_in_another_group(guard):
    stubborn = (
        "import signal, subprocess, time; signal.signal(signal.SIGTERM, signal.SIG_IGN);"
        "print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid, flush=True); time.sleep(60)"
    )
    log = Path("checked/log")
    run_logged([sys.executable, "-c", stubborn], os.environ, log, lambda: log.read_text().endswith("\n"), guard)
    assert not Path("/proc", log.read_text().strip()).exists()


def test_the_command_ends_as_it_would_alone(guard):
    assert run_python(guard, "-c", "print('out'); exit(3)") == (3, "out\n")
    assert run_python(guard, "-c", "import os; os.kill(os.getpid(), 15)") == (-15, "")

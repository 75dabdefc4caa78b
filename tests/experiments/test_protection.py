"""`check` leaves the user's files alone, whatever else writes to them and however it ends."""

import contextlib
import json
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from check_support import check, loop, numpy_loop, verdicts
from support import PROGRAM, on_small_disk, run, script, start
from view_support import has_printed, lacking, state_of, wait_for

from bisect_repro.experiments import streams
from bisect_repro.launch.spool import Spool
from bisect_repro.options import Options
from bisect_repro.plan import Plan

NATIVE = """
import h5py, sqlite3, safetensors.torch
torch.save(model.state_dict(), "out/last.pt")
safetensors.torch.save_file(model.state_dict(), "out/last.safetensors")
with h5py.File("out/results.h5", "a") as results:
    results[str(time.time())] = 1
with sqlite3.connect("out/log.db") as log:
    log.execute(f"create table t{time.time_ns()} (a)")
print(os.environ.get("WANDB_MODE"), file=open("out/new.txt", "w"))
print(open("out/new.txt").read(), sorted(torch.load("out/last.pt")))
"""


def test_native_writers():
    path = loop(1, before=NATIVE)
    Path("out").mkdir()
    subprocess.run([sys.executable, path], check=True)
    Path("out/new.txt").unlink()
    Path("out/last.pt").write_text("weeks of training")
    before = state_of("out")
    said = run("check", "--folder", "checked", "--max-reruns", 2, path).stderr
    assert said.index("Not covered") < said.index("run 1:")
    assert Path("checked/run2.log").read_text().startswith("offline\n ['bias', 'weight']")
    assert state_of("out") == before
    assert sorted(os.listdir("checked")) == ["run1.h5", "run1.log", "run2.h5", "run2.log"]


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


# Other programs

LOGS_A_TRIAL = """
import sqlite3
for _ in range(20):
    with sqlite3.connect("study.db", timeout=20) as db:
        db.execute("insert into trials values('checked', ?)", ["x" * 300])
        (trials,) = db.execute("select count(*) from trials").fetchone()
    print("checked", file=open("results.csv", "a"))
"""


@contextlib.contextmanager
def another_worker(journal_mode):
    """Commits to a database and appends to a table, as a second worker of a study does. Gives the rows committed."""
    rows, done = [], threading.Event()
    db = sqlite3.connect("study.db", timeout=20, check_same_thread=False)
    db.executescript(f"pragma journal_mode={journal_mode}; create table trials(a, b); create index by_a on trials(a)")
    Path("results.csv").touch()

    def work():
        while not done.wait(0.02):
            with db, open("results.csv", "a") as table:
                db.execute("insert into trials values(?, ?)", [str(len(rows)), "x" * 300])
                print(len(rows), file=table)
            rows.append(str(len(rows)))

    worker = threading.Thread(target=work)
    worker.start()
    try:
        yield rows
    finally:
        done.set()
        worker.join()
        db.close()


@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_no_row_of_another_writer_is_lost_however_check_ends(journal_mode):
    chance, path = random.Random(journal_mode), numpy_loop(2, "[trials]", LOGS_A_TRIAL)
    with another_worker(journal_mode) as rows:
        began = time.monotonic()
        status, report = check(path)
        seconds = time.monotonic() - began
        for _ in range(int(os.environ.get("SEEDS", 5))):
            process = start("check", path)
            time.sleep(chance.uniform(0.1, 0.6) * seconds)
            process.send_signal(chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]))
            process.communicate(timeout=60)
    # Each run sees the study as the first did, so only the rows of an earlier run change its result.
    assert (status, verdicts(report)) == (1, [("state-reuse", "proven")])
    db = sqlite3.connect("study.db")
    assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    assert [row for (row,) in db.execute("select a from trials order by rowid")] == rows
    assert Path("results.csv").read_text().split() == rows


TAKES_THE_QUEUE = """
was_there = os.path.exists("queue.txt")
if was_there:
    open("queue.txt", "a").close(); os.remove("queue.txt")
print("started", flush=True)
while not os.path.exists("emptied"): time.sleep(0.01)
"""


def test_a_file_that_a_run_removed_stays_removed_when_the_original_has_gone_too():
    Path("queue.txt").write_text("job")
    process = start("check", "--json", "--folder", "checked", numpy_loop(1, "[int(was_there)]", TAKES_THE_QUEUE))
    wait_for(has_printed("started"))
    os.rename("queue.txt", "emptied")
    printed, _ = process.communicate(timeout=60)
    assert verdicts(json.loads(printed)) == [("state-reuse", "proven")]


REWRITES_ITS_CONFIG = """
text = open("config.json").read(); open("config.json", "w").write("new"); print("started", flush=True)
while not os.path.exists("edited"): time.sleep(0.01)
"""


@pytest.mark.parametrize(("values", "status"), [("[1]", 0), ("[len(text)]", 2)])
def test_the_users_edit_survives_and_is_not_blamed_on_the_script(values, status):
    Path("config.json").write_text("old")
    process = start("check", "--folder", "checked", numpy_loop(1, values, REWRITES_ITS_CONFIG))
    wait_for(has_printed("started"))
    Path("draft").write_text("mine")
    os.replace("draft", "config.json")
    Path("edited").touch()
    _, said = process.communicate(timeout=60)
    assert (process.returncode, Path("config.json").read_text()) == (status, "mine")
    assert ("another program changed config.json" in said) == bool(status)


@contextlib.contextmanager
def daemon(command):
    """Starts a command for whoever sends it an environment, as Slurm's does for srun."""

    def serve():
        connection, _ = server.accept()
        with connection:
            environment = json.loads(connection.makefile().readline())
            connection.sendall(b"%d\n" % subprocess.run(command, env=environment).returncode)

    with socket.create_server("daemon.sock", family=socket.AF_UNIX) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield


LAUNCHER = """
    import json, os, socket, sys
    client = socket.socket(socket.AF_UNIX)
    client.connect("daemon.sock")
    client.sendall(json.dumps(dict(os.environ)).encode() + b"\\n")
    sys.exit(int(client.makefile().readline()))
"""


@pytest.mark.parametrize("command", [[sys.executable, "train.py"], ["bash", "job.sh"]], ids=["python", "bash"])
def test_a_script_that_a_daemon_starts_is_stopped_before_it_writes(command):
    Path("best.ckpt").write_text("precious")
    numpy_loop(1, before="open('best.ckpt', 'w')")
    script("rm best.ckpt", "job.sh")
    with daemon(command):
        done = run("check", "--", sys.executable, "-I", script(LAUNCHER, "launch.py"))
    assert (done.returncode, f"{command[1]} was started by a daemon" in done.stderr) == (2, True), done.stderr
    assert Path("best.ckpt").read_text() == "precious"


def test_a_shell_script_keeps_its_own_start_up_file():
    numpy_loop(1, before="assert os.environ['FROM_START_UP']")
    start_up = {"BASH_ENV": str(script("export FROM_START_UP=1", "start up.sh").absolute())}
    assert run("check", "--", "bash", "-c", f"{sys.executable} train.py", env=start_up).returncode == 0


LOGS_TO_MLFLOW = """
import mlflow
{setting}
mlflow.set_experiment("study")
with mlflow.start_run() as trial:
    mlflow.log_metric("loss", 0.5)
    mlflow.log_artifact(__file__)
client = mlflow.MlflowClient(os.environ["SERVER"])
assert client.get_run(trial.info.run_id).data.metrics == {{"loss": 0.5}}
client.create_registered_model(trial.info.run_id)
assert client.get_model_version("teacher", "1").source == "on the server"
"""


@pytest.mark.parametrize("named_by", ["the environment", "the script"])
def test_mlflow_uploads_nothing_and_still_finds_registered_models(named_by):
    asked = []

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(f"{self.command} {self.path.partition('?')[0]}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"model_version": {"source": "on the server"}}).encode())

        do_POST = do_PUT = do_PATCH = do_GET

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"SERVER": f"http://127.0.0.1:{server.server_port}", "MLFLOW_DISABLE_TELEMETRY": "true"}
        setting = "mlflow.set_tracking_uri(os.environ['SERVER'])"
        if named_by == "the environment":
            variables["MLFLOW_TRACKING_URI"], setting = variables["SERVER"], ""
        path = numpy_loop(1, before=LOGS_TO_MLFLOW.format(setting=setting))
        done = run("check", "--json", "--max-reruns", 2, path, env=variables)
        server.shutdown()
    assert json.loads(done.stdout or "{}").get("check", {}).get("runs") == 2, done.stderr
    assert set(asked) == {"GET /api/2.0/mlflow/model-versions/get"}


# Large files and small disks


def test_a_large_file_that_is_written_through_a_memory_map_is_unchanged():
    np.lib.format.open_memmap("table.npy", "w+", "float32", (70_000_000,))[:10] = 1
    halves = "table = np.load('table.npy', mmap_mode='r+'); table[:10] *= 0.5; table.flush(); print(table[0])"
    done = run("check", "--folder", "checked", numpy_loop(1, before=halves))
    assert done.stderr.count("a copy of table.npy (267 MiB)") == 1
    assert (done.returncode, "state-reuse (proven)" in done.stdout) == (1, True)  # a second run prints another number
    assert [Path(f"checked/run{number}.log").read_text().split()[0] for number in (1, 2, 3)] == ["0.5", "0.5", "0.25"]
    assert np.load("table.npy", mmap_mode="r")[0] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("open('model.bin', 'wb').write(b'x'); open('new.bin', 'wb').write(bytes(40 << 20))", "disk is nearly full"),
        ("open('model.bin', 'r+b').write(b'x')", "model.bin (12 MiB) for writing, and no private copy"),
    ],
    ids=["filled by the script", "no room for a copy"],
)
def test_a_full_disk_costs_no_file(change, message):
    Path("model.bin").write_bytes(random.Random(0).randbytes(12 << 20))
    script(change)
    commands = "cp model.bin small; (cd small; bisect-repro check ../train.py; echo $?; bisect-repro restore)"
    done = on_small_disk(commands, size="24m")
    assert (done.returncode, done.stdout, message in done.stderr, "--folder" in done.stderr) == (0, "2\n", True, True)
    assert Path("kept/model.bin").read_bytes() == Path("model.bin").read_bytes()
    assert not list(Path("kept").rglob("new.bin"))


# Other systems


def test_without_seccomp_native_writes_are_private_too():
    Path("last.pt").write_text("weeks of training")
    path = numpy_loop(1, before="import ctypes; assert ctypes.CDLL(None).truncate(b'last.pt', ctypes.c_long(0)) == 0")
    assert subprocess.run([*lacking("seccomp"), PROGRAM, "check", path]).returncode == 0
    assert Path("last.pt").read_text() == "weeks of training"


def test_without_ptrace_nothing_runs_until_writes_are_allowed():
    path = numpy_loop(1, before="open('started', 'w')")
    done = subprocess.run([*lacking("ptrace", "EPERM"), PROGRAM, "check", path], capture_output=True, text=True)
    assert (done.returncode, "--keep-writes" in done.stderr, os.listdir()) == (2, True, ["train.py"])
    allowed = [*lacking("ptrace", "EPERM"), PROGRAM, "check", "--keep-writes", "--folder", "checked", path]
    assert subprocess.run(allowed).returncode == 0


def test_a_file_system_needs_no_locks():
    assert subprocess.run([*lacking("flock", "ENOLCK"), PROGRAM, "check", numpy_loop(1)]).returncode == 0


def test_a_read_only_folder_can_be_checked():
    numpy_loop(1)
    checks = f"TMPDIR={Path.cwd()} bisect-repro check ../train.py; echo $?; bisect-repro check --folder x ../train.py"
    done = on_small_disk(f"mount -o remount,ro,bind small; (cd small; {checks})")
    assert (done.stdout.split()[-1], len(list(Path().glob("bisect-repro-check-*/run1.h5")))) == ("0", 1)
    assert "Cannot make x for the captures: Read-only file system. Name another with --folder." in done.stderr


# Our own files, and caches


@pytest.mark.parametrize("options", [[], ["--folder", "out/checked"], ["--keep-writes"]], ids=str)
def test_a_search_for_data_finds_no_capture(options, tmp_path_factory):
    Path("bisect-repro-check-earlier").mkdir()
    if "--keep-writes" not in options:
        Path("bisect-repro-check-earlier/run1.h5").touch()
    Path("data.h5").touch()
    path = numpy_loop(1, before="import pathlib; assert list(map(str, pathlib.Path().rglob('*.h5'))) == ['data.h5']")
    done = run("check", *options, path, env={"TMPDIR": str(tmp_path_factory.mktemp("temporary"))})
    assert done.returncode == 0, done.stderr


def test_a_cache_that_the_script_moves_stays_warm():
    fills = """
os.environ["HF_HOME"] = "models"; os.makedirs("models/hub", exist_ok=True)
if not os.path.exists("models/hub/weights"): print("downloading")
open("models/hub/weights", "a")
"""
    assert check(numpy_loop(1, before=fills))[0] == 0
    assert [Path(f"checked/run{number}.log").read_text().split()[0] for number in (1, 2)] == ["downloading", "step"]


# Endings


def test_ctrl_c_as_a_run_begins_does_not_hang(monkeypatch):
    submit = streams.ThreadPoolExecutor.submit

    def interrupted(*arguments):
        submit(*arguments)
        raise KeyboardInterrupt

    def begin():
        with pytest.raises(KeyboardInterrupt), Spool(plan) as spool, streams.following_streams(spool, plan, tuple):
            pass
        ended.set()

    monkeypatch.setattr(streams.ThreadPoolExecutor, "submit", interrupted)
    plan = Plan(output=os.path.abspath("a.h5"), options=Options())
    ended = threading.Event()
    threading.Thread(target=begin, daemon=True).start()
    assert ended.wait(60)


def check_that_hangs():
    """Returns once the script has overwritten a file, with the process of `check`, the keeper's id and the script's."""
    Path("last.pt").write_text("weeks of training")
    hang = "open('last.pt', 'w'); print(os.getppid(), os.getpid(), 'hangs', flush=True); time.sleep(600)"
    process = start("check", "--folder", "checked", numpy_loop(1, before=hang))
    wait_for(has_printed("hangs"))
    return process, *map(int, Path("checked/run1.log").read_text().split()[:2])


def has_ended(process):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" in Path(f"/proc/{process}/status").read_text()
    return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_script_and_its_writes_go_when_check_is_ended(number):
    process, _, script_id = check_that_hangs()
    process.send_signal(number)
    process.communicate(timeout=60)
    wait_for(lambda: has_ended(script_id) and not Path("checked/.private").exists())
    assert Path("last.pt").read_text() == "weeks of training"


def test_when_everything_is_killed_only_private_copies_are_left():
    process, keeper, script_id = check_that_hangs()
    assert "removed" not in run("restore").stderr
    process.send_signal(signal.SIGSTOP)
    os.kill(keeper, signal.SIGKILL)
    process.kill()
    process.communicate()
    wait_for(lambda: has_ended(script_id))
    assert Path("last.pt").read_text() == "weeks of training"
    done = run("restore")
    assert (done.returncode, "removed" in done.stderr, Path("checked/.private").exists()) == (0, True, False)


def test_originals_that_an_earlier_release_set_aside_are_not_called_safe():
    Path(".bisect-repro-originals").mkdir()
    done = run("restore")
    assert (done.returncode, "Do not delete it" in done.stderr) == (2, True)

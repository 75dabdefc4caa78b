"""What a command prints: the script notices nothing, results are found, and times are not taken for them."""

import os
import pty
import random
import subprocess
import termios
import zipfile
from pathlib import Path

import pytest
from output_support import lines_with_results, outcome, twice
from support import PROGRAM, capture, run, script

import bisect_repro
from bisect_repro.trace.reader import Reader

START = """\
import ctypes, datetime, logging, os, resource, socket, subprocess, sys, tempfile, threading, time, uuid, warnings
from tqdm import tqdm
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
to_file = logging.getLogger("file")
to_file.addHandler(logging.FileHandler(f"log-{os.getpid()}.txt"))
began = time.time()
os.write(2, f"E0000 00:00:{began:.6f} {os.getpid()} gpu.cc:57] no device\\n".encode())
def log(message):
    print(f"[{datetime.datetime.now():%H:%M:%S}] {message}")
"""
# Each shows VALUE beside something that differs from run to run.
LOGS = [
    'print(f"loss {VALUE} took {time.time() - began:.6f}s")',
    'print(f"{time.time() - began:.6f} loss {VALUE}")',
    "print(VALUE, time.perf_counter() - time.monotonic() + time.process_time())",
    'print("loss %s | %.1f ms/step | %d samples/s" % (VALUE, time.process_time() * 1e3, 1e6 / time.process_time()))',
    'print("score: {} (dt={:.5f})".format(VALUE, time.time() - began))',
    'print({"loss": VALUE, "train_runtime": time.process_time(), "steps_per_second": 1 / time.process_time()})',
    'print(time.ctime(), "accuracy", VALUE, file=sys.stderr)',
    "print(datetime.datetime.now().isoformat(), VALUE)",
    'print("elapsed", datetime.timedelta(seconds=time.time() - began), "error", VALUE)',
    'print(f"run {uuid.uuid4().hex[:8]} on {socket.gethostname()} pid {os.getpid()} gave {VALUE}")',
    'print(f"saving to out_{uuid.uuid4().hex}/model with loss {VALUE}")',
    "print(uuid.uuid4(), tempfile.mktemp(), object(), VALUE)",
    'print(f"memory {resource.getrusage(0).ru_maxrss / 1024:.2f} MB, loss {VALUE}")',
    'print(f"runs/{datetime.datetime.now():%Y%m%d-%H%M%S}/model has loss {VALUE}")',
    'print({"cat", "dog", "eel", "fox"}, VALUE)',
    'logging.info("loss %s after %.4f seconds", VALUE, time.time() - began)',
    'to_file.warning(f"loss={VALUE} at {time.time()}")',
    'log(f"validation loss {VALUE}")',
    'sys.stdout.write(f"\\rloss {VALUE} eta {time.process_time():.4f}\\n")',
    'for _ in tqdm(range(3), mininterval=0, postfix={"loss": VALUE}): time.sleep(0.001)',
    'print(VALUE, len(list(tqdm(range(9), "training", mininterval=0, miniters=1 + len(os.getenv("B", ""))))))',
    'print("trial", VALUE, [datetime.datetime.now()])',
    'print(type("Run", (), {"run_name": f"brave-otter-{os.getpid()}"}).run_name, "has loss", VALUE)',
    'tqdm.write(f"best so far {VALUE}")',
]


@pytest.mark.parametrize("seed", range(3))
def test_generated_logs_agree_until_a_value_changes(seed):
    chance = random.Random(seed)
    logs = chance.sample(LOGS, len(LOGS))
    faulty = set(range(seed, len(logs), 3))
    lines = [log.replace("VALUE", f"value{number}") for number, log in enumerate(logs)]
    values = [
        f"value{number} = {chance.random():.3f}" + " + bool(os.getenv('FAULT'))" * (number in faulty)
        for number in range(len(logs))
    ]
    report = twice(START + "\n".join([*values, *lines]))
    assert report.exit_code == 0, str(report)
    capture("b.h5", "train.py", env={"FAULT": "1"}, options=["--force"])
    first_line = START.count("\n") + len(values) + 1
    found = {each.origin.stack[-1].line - first_line for each in outcome().output_results}
    assert [logs[number] for number in found ^ faulty] == []


def test_a_result_beside_a_time_is_traced_to_its_draw():
    report = twice("""
        import random, time
        start = time.time()
        spread = random.random()
        print(f"error 0.5 +- {spread:.6f} after {time.time() - start:.6f}")
    """)
    (finding,) = report.findings
    assert (finding.cause, finding.stack[0].line, finding.origin[0].line) == ("rng", 5, 4)
    assert "Runs diverge in what they print" in str(report)
    assert f"has {finding.output['a']} in run A and {finding.output['b']} in run B" in finding.evidence[0]


def test_a_checksum_that_has_the_digits_of_a_uuid_is_a_result():
    path = script("import os; print('checksum', '3f2b8c1d9e0a4b7c8d6e5f4a3b2c1d0' + os.environ['LAST'])")
    for name in "ab":
        capture(f"{name}.h5", path, env={"LAST": name})
    assert outcome().verdict == "diverged"


def test_a_label_does_not_hide_a_result():
    twice("""
        import random, time
        print("mean travel time", random.random())
        print("value", random.Random(time.time()).random())
        print("sample id", random.randrange(10**9))
        print("born", f"{random.randrange(1000, 1900)}-{random.randrange(10, 13)}-{random.randrange(10, 29)}")
        print("run", 1, "".join(random.choices("abcdef", k=20)))
        print(f"token={''.join(random.choices('abcdef', k=20))}")
        print("run name:", random.randrange(10**9))
    """)
    assert lines_with_results() == {3, 4, 5, 6, 7, 8}


def test_data_is_not_taken_for_a_time_or_a_name():
    twice("""
        import hashlib, os, pathlib, tempfile
        print(f"2019-03-04T10:20:3{len(os.environ['B'])}")
        path = pathlib.Path(tempfile.mkdtemp(), "model")
        path.write_text(os.environ["B"])
        print("checksum:", hashlib.sha256(path.read_bytes()).hexdigest())
    """)
    assert {3, 6} <= lines_with_results()


def test_a_value_under_a_heading_of_times_may_be_one():
    report = twice("""
        import os
        print(f"<th>mean_fit_time</th>\\n<td>0.2{len(os.environ['B'])}</td>")
    """)
    assert report.exit_code == 2


def test_a_library_that_writes_the_scripts_data_in_another_order_is_not_passed():
    script("def log(items):\n    open('hparams.yaml', 'w').write('\\n'.join(items))\n", "site-packages/logs.py")
    report = twice("""
        import os, sys
        sys.path.append(os.path.abspath("site-packages"))
        import logs
        logs.log(sorted(["adam", "toy"], reverse=bool(os.environ["B"])))
    """)
    assert (report.exit_code, "hparams.yaml" in str(report)) == (2, True)


def test_a_password_in_a_table_is_taken_out_of_the_line_that_writes_it():
    capture("a.h5", script("open('users.csv', 'w').write('user,password\\nbob,swordfish\\n')"))
    assert b"swordfish" not in Path("a.h5").read_bytes()


def test_order_and_length_count():
    twice("""
        import os
        for name in sorted(["cat", "dog"], reverse=bool(os.environ["B"])):
            print(name)
        for number in range(2 + len(os.environ["B"])):
            print("kept", number)
    """)
    assert lines_with_results() == {4, 6}


def test_a_line_that_only_one_run_prints_is_extra_work():
    report = twice("""
        import os
        print("loss 0.5")
        if os.environ["B"]:
            print("norm 3.5")
    """)
    assert report.exit_code == 0
    assert "Only run B prints: norm 3.5" in str(report)


def test_workers_print_in_any_order():
    report = twice("""
        import multiprocessing, os, time
        def work(number):
            time.sleep(0.05 * (number if os.environ["B"] else 3 - number))
            print("fold", number, "loss", number / 7, flush=True)
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map(work, range(3))
    """)
    assert report.exit_code == 0, str(report)
    assert report.to_dict()["compared"]["printed_lines"] == 3


def test_native_text_that_differs_is_not_passed():
    report = twice("""
        import os, subprocess
        print("start")
        subprocess.run(["sh", "-c", "echo answer 4$B"])
    """)
    assert (report.exit_code, report.to_dict()["missing"][0]["reason"]) == (2, "time or result")
    assert "has 4 in run A and 41 in run B" in " ".join(str(report).split())


def test_lines_beyond_the_marks_are_compared():
    report = twice("""
        import os
        for number in range(20_000):
            print("sample", number, "loss", number + (number == 19_000) * len(os.environ["B"]))
    """)
    assert report.exit_code == 1
    assert (report.findings[0].output["a"], report.findings[0].output["b"]) == ("19000", "19001")


def test_numbers_are_compared_within_the_tolerance():
    twice("""
        import os
        print("loss", 0.5 + 1e-7 * len(os.environ["B"]), "on", "cuda" if os.environ["B"] else "cpu")
        print("score", os.getenv("SCORE", "0.50"))
    """)
    assert bisect_repro.compare("a.h5", "b.h5").exit_code == 1
    assert bisect_repro.compare("a.h5", "b.h5", tolerant=True).exit_code == 0
    capture("c.h5", "train.py", env={"B": "1", "SCORE": "0.44"})
    assert bisect_repro.compare("a.h5", "c.h5", tolerant=True).findings[0].output["b"] == "0.44"


def test_printed_options_are_no_result():
    script("import sys; print('workers', sys.argv[2], 'loss 0.5')")
    capture("a.h5", "train.py", "--workers", "0")
    capture("b.h5", "train.py", "--workers", "4")
    assert bisect_repro.compare("a.h5", "b.h5").exit_code == 0


def test_unrelated_programs_do_not_agree():
    capture("a.h5", script("print('loss 1')"))
    capture("b.h5", script("print('hello')", "other.py"))
    assert bisect_repro.compare("a.h5", "b.h5").exit_code == 2


def test_a_run_with_no_recorded_op_is_compared_by_its_output():
    script("import torch; print(torch.ones(3).sum().item())")
    capture("a.h5", "train.py")
    capture("b.h5", "train.py", options=["--level", "steps"])
    report = bisect_repro.compare("a.h5", "b.h5")
    assert (report.verdict, report.to_dict()["compared"]["printed_lines"]) == ("equivalent", 1)


def test_secrets_stay_out_and_a_bundle_holds_no_text():
    secret, key = "correct-horse-77-staple", "hf_Zk3qX9vB7wLm2Rt8yUc5Nd1Ae6Gh4Js0Pf"
    script(f"""
        import json, os
        print("using", os.environ["DB_PASSWORD"], "and", {key[:9]!r} + {key[9:]!r}, "for patient Smith")
        json.dump({{"password": "hunter" + "two"}}, open("config.json", "w"))
    """)
    for name in ("a.h5", "b.h5"):
        capture(name, "train.py", env={"DB_PASSWORD": secret})
    assert not [text for text in (secret, key, "huntertwo") if text.encode() in Path("a.h5").read_bytes()]
    assert run("compare", "a.h5", "b.h5", "--bundle", "ticket.zip").returncode == 0
    with zipfile.ZipFile("ticket.zip") as bundle:
        assert b"using" not in bundle.read("a.h5")


INTERLEAVED = """
    import os, subprocess, sys
    print(sys.stdout.isatty(), sys.stderr.isatty(), sys.stdout.isatty() and tuple(os.get_terminal_size()), flush=True)
    for number in range(200):
        print("out", number, flush=True)
        os.write(2, b"native\\n")
        print("err", number, file=sys.stderr)
    subprocess.run(["echo", "child"])
"""


def on_a_terminal(command):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    with subprocess.Popen(command, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    return shown


def through_a_pipe(command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout


def into_a_file(command):
    with open("log.txt", "wb") as file:
        subprocess.run(command, stdout=file, stderr=file, check=True)
    return Path("log.txt").read_bytes()


@pytest.mark.parametrize("start", [on_a_terminal, through_a_pipe, into_a_file])
def test_the_script_sees_the_same_streams(start):
    command = [Path(PROGRAM).with_name("python"), script(INTERLEAVED)]
    plain = start(command)
    assert start([PROGRAM, "capture", "-o", "a.h5", "--", *command]).partition(b"bisect-repro: ")[0] == plain
    assert plain.startswith(b"True True (97, 31)" if start is on_a_terminal else b"False False")
    start([PROGRAM, "capture", "-o", "b.h5", "--", *command])
    compared = bisect_repro.compare("a.h5", "b.h5").to_dict()["compared"]
    assert (compared["printed_lines"], compared["files"]) == (602, 0)


def test_a_closed_pipe_reaches_the_script():
    script("while True: print('line', flush=True)")
    done = subprocess.run(
        f"{PROGRAM} capture -o a.h5 -- train.py | head -1", shell=True, capture_output=True, timeout=60
    )
    assert done.stdout == b"line\n"
    assert b"BrokenPipeError" in done.stderr


def test_a_debug_log_gets_no_line_of_ours():
    script("import logging; logging.basicConfig(level='DEBUG', filename='run.log'); logging.debug('loss 1')")
    capture("a.h5", "train.py")
    assert Path("run.log").read_text() == "DEBUG:root:loss 1\n"


def test_a_timestamp_does_not_hide_a_result_with_a_unit():
    twice("""
        import random, time
        def log(message):
            print(time.strftime("%H:%M:%S"), message)
        log(f"wind {random.uniform(1, 9):.6f} m/s")
    """)
    assert lines_with_results() == {4}


def test_what_the_standard_library_measures_is_no_result():
    twice("""
        import multiprocessing, os, timeit
        print("best:", min(timeit.repeat("1", number=9)))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print("worker", pool.apply(os.getpid))
    """)
    assert outcome().output_results == outcome().output_doubts == []


def test_a_profile_and_the_time_in_a_log_format_are_not_called_results():
    twice("""
        import cProfile, logging, os, time
        logging.basicConfig(format="%(relativeCreated)d %(message)s")
        cProfile.run("time.sleep(0.05 * len(os.environ['B']))", sort="name")
        logging.warning("done")
    """)
    assert outcome().output_results == []


def test_check_holds_the_clocks_of_logging_and_timeit():
    script("""
        import logging, timeit
        logging.basicConfig(format="%(relativeCreated)f %(message)s")
        logging.warning("best of 3: %s", min(timeit.repeat("1", number=99)))
    """)
    done = run("check", "--", "train.py")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("score", "verdict"), [("len(os.environ['B'])", "diverged"), ("1", "incomplete")])
def test_what_a_failing_script_printed_is_compared(score, verdict):
    script(f"import os\nprint('score', {score})\nraise ValueError('too low')")
    for name, value in (("a.h5", ""), ("b.h5", "1")):
        assert run("capture", "-o", name, "--", "train.py", env={"B": value}).returncode == 1
    assert bisect_repro.compare("a.h5", "b.h5").verdict == verdict


def test_a_script_that_only_fails_leaves_no_capture():
    done = run("capture", "-o", "a.h5", "--", script("import missing_module"))
    assert (done.returncode, "nothing was recorded" in done.stderr, Path("a.h5").exists()) == (1, True, False)


def test_an_address_is_not_set_aside_in_silence():
    report = twice("open('index.txt', 'w').write(f'default is {object()}')")
    assert (report.exit_code, "set aside in index.txt" in " ".join(str(report).split())) == (0, True)


def test_a_name_and_a_secret_are_taken_out_of_a_long_text(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "Zq81LmPw03XkTt92Vb")
    script("""
        import os
        for number in range(20_000):
            print("line", number, os.environ["SERVICE_TOKEN"] * (number == 15_000), os.getcwd() * (number == 9_999))
    """)
    capture("a.h5", "train.py")
    with Reader("a.h5") as recorded:
        text = "\n".join(passage.text for passage in recorded.output().printed.passages)
    assert ("Zq81LmPw" in text, os.getcwd() in text, text.count("line")) == (False, False, 20_000)


def test_a_clock_under_another_name_and_a_librarys_profile_raise_no_alarm():
    script(
        """
        import time
        def report():
            print("|  Action  |  Mean duration (s)  |  Num calls  |  Percentage %  |")
            print(f"|  Total  |  -  |  149  |  {time.process_time():.6f} %  |")
            print(f"|  one step  |  {time.process_time():.6f}  |  4  |  {time.thread_time() * 99:.6f}  |")
        """,
        "site-packages/profiling.py",
    )
    report = twice("""
        import sys
        from time import process_time as used
        sys.path.append("site-packages")
        import profiling
        profiling.report()
        print("cost", used())
    """)
    assert report.exit_code == 0, str(report)

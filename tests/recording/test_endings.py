"""A run that ends early is cut short even where its exit status is hidden, and one that does not is complete."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import capture, run, script, start, toolchain

from bisect_repro.trace.reader import Reader

TRAIN = """
import multiprocessing, os, signal, sys, bisect_repro

def train():
    with bisect_repro.capture() as run:
        run.record("x", 1.0)
        run.step()

def in_child(then):
    child = multiprocessing.get_context("fork").Process(target=lambda: (train(), then()))
    child.start()
    child.join()

"""
UNUSED = "def end(number, frame): del number, frame; sys.exit(0)\nsignal.signal(15, end)\n"
ENDINGS = {
    "train(); sys.exit(0)": "",
    "train(); sys.exit(3)": "it called sys.exit(3)",
    "train(); sys.exit('no data')": "it called sys.exit(1)",
    "import numpy; train(); sys.exit(numpy.zeros(2))": "it called sys.exit(1)",
    "train(); 1 / 0": "it ended with ZeroDivisionError",
    "try: sys.exit(2)\nexcept SystemExit: train()": "",
    "try: sys.exit(2)\nexcept SystemExit: pass\ntrain(); raise SystemExit(0)": "",
    "try: sys.exit(2)\nfinally: train()": "it called sys.exit(2)",
    "train(); exit(1)": "it called exit(1)",
    "train(); signal.signal(15, lambda *_: quit()); signal.raise_signal(15)": "a signal ended it",
    UNUSED + "train(); signal.raise_signal(15)": "a signal ended it",
    "def end(*_): sys.exit(0)\nsignal.signal(15, end); train(); end()": "",
    "with bisect_repro.capture() as run: run.record('x', 1.0); raise SystemExit(1)": "it ended with SystemExit",
    "train(); signal.signal(15, lambda *_: sys.exit(0)); signal.raise_signal(15)": "a signal ended it",
    "in_child(tuple)": "",
    "in_child(sys.exit)": "",
    "in_child(lambda: 1 / 0)": "it ended with an error",
}


def reason(path):
    with Reader(path) as recorded:
        assert recorded.finished == (not recorded.ending["reason"])
        return recorded.ending["reason"]


@pytest.mark.parametrize("code", ENDINGS)
def test_behind_a_pipe(code):
    capture("a.h5", "sh", "-c", f"{sys.executable} {script(TRAIN + code)} | cat")
    assert reason("a.h5") == ENDINGS[code]


def test_an_error_that_pytest_expects_does_not_cut_the_run_short():
    script(TRAIN + "import pytest\n@pytest.mark.xfail\ndef test_it(): train(); assert False", "test_it.py")
    capture("a.h5", sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "test_it.py")
    assert reason("a.h5") == ""


def test_a_script_that_stops_in_good_order_on_sigterm():
    waits = "stop = []; signal.signal(15, lambda *_: stop.append(1)); train(); open('ready', 'w')\nwhile not stop: pass"
    with start("capture", "-o", "a.h5", script(TRAIN + waits)) as process:
        while not Path("ready").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert reason("a.h5") == "it was sent SIGTERM"


JAVA = """
    public class Crash {
        public static void main(String[] arguments) {
            try (bisectrepro.BisectRepro run = bisectrepro.BisectRepro.start("a.jsonl")) {
                run.record("x", 1.0);
                throw new IllegalStateException("no data");
            }
        }
    }
"""


def test_an_error_that_leaves_javas_try_block():
    done = subprocess.run(toolchain(script(JAVA, "Crash.java")), capture_output=True, text=True)
    assert (done.returncode, "IllegalStateException: no data" in done.stderr) == (1, True)
    assert run("import", "a.jsonl").returncode == 0
    assert reason("a.h5") == "it ended with java.lang.IllegalStateException"


def test_a_run_that_goes_on_in_a_daemon_says_that_it_forked():
    capture("a.h5", script(TRAIN + "train(); os.fork() or os._exit(0)"))
    with Reader("a.h5") as recorded:
        assert any("The script forked" in note for note in recorded.notes("blind spot"))

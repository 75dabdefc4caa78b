"""Runs that die, hooks that fail, and captures that meet threads, forks and each other."""

import itertools
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kills
import pytest
import torch
from support import NUMPY_LOOP, ROOT, batch, capture, compare_json, fit, mlp, run, script, update

import bisect_repro
from bisect_repro.errors import UsageError
from bisect_repro.trace.reader import Reader


def test_however_a_run_ends_its_committed_steps_compare():
    kills.record_whole_run()
    chance = random.Random(0)
    assert [kills.cut_short(ending, chance) for ending in kills.ENDINGS] == ["incomplete"] * len(kills.ENDINGS)


def test_freeing_a_tensor_runs_no_python_in_which_a_ctrl_c_would_be_lost():
    calls = []
    with bisect_repro.capture("a.h5"):
        tensor = torch.ones(4)
        sys.settrace(lambda frame, *_: calls.append(frame.f_code.co_name))
        del tensor
        sys.settrace(None)
    assert calls == []


def test_two_runs_cut_at_the_same_step_are_not_identical_and_a_difference_still_shows():
    def crash(path, scale):
        with pytest.raises(ZeroDivisionError), bisect_repro.capture(path):
            fit(before=lambda step, _: 1 / (3 - step), prepare=lambda _, inputs: inputs * scale)
        return path

    assert bisect_repro.compare(crash("a.h5", 1), crash("b.h5", 1)).verdict == "incomplete"
    assert bisect_repro.compare("a.h5", crash("c.h5", 2)).verdict == "diverged"


WORKERS = tuple(
    str(ROOT / "bisect_repro" / part)
    for part in ("trace", "recording/values", "recording/source", "recording/named", "adapters/pytorch/memory")
)


def train_with_failure(path, level, failing_call):
    """Our own code raises at its n-th call. Returns the weights, and how many calls there were."""
    calls = itertools.count(1)

    def fail(frame, event, _):
        if (
            frame.f_code.co_filename.startswith(WORKERS)
            and frame.f_code.co_name[0] != "<"
            and next(calls) == failing_call
        ):
            raise OSError("planted")

    with bisect_repro.capture(path, level=level, force=True):
        sys.settrace(fail)
        try:
            model = fit(3, prepare=lambda _, inputs: inputs + random.Random(0).random())
        finally:
            sys.settrace(None)
    return list(model.parameters()), next(calls) - 1


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_error_anywhere_in_our_work_gives_one_warning_and_the_same_result(level, capsys):
    train_with_failure("whole.h5", level, 0)  # fills the caches, so that the count below holds for later runs
    weights, calls = train_with_failure("whole.h5", level, 0)
    stopped = 0
    for failing_call in random.Random(0).sample(range(1, calls), 25):
        assert all(map(torch.equal, train_with_failure("cut.h5", level, failing_call)[0], weights))
        warnings = capsys.readouterr().err.count("recording stopped at step")
        with Reader("cut.h5") as cut:
            assert (warnings, cut.finished) in [(1, False), (0, True)]
            if cut.count:
                verdict = bisect_repro.compare("whole.h5", "cut.h5").verdict
                assert verdict == ("incomplete" if warnings else "identical"), failing_call
        stopped += warnings
    assert stopped > 20


def test_an_unwritable_path_is_refused_before_the_run_starts():
    done = run("capture", "-o", "/proc/a.h5", script("open('started', 'w')"))
    assert (done.returncode, "Cannot write /proc/a.h5" in done.stderr, Path("started").exists()) == (2, True, False)
    with pytest.raises(UsageError, match="Cannot write"), bisect_repro.capture("/proc/a.h5"):
        pass


def in_thread():
    thread = threading.Thread(target=torch.ones, args=(2,))
    thread.start()
    thread.join()


def in_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.ones, 2)


@pytest.mark.parametrize("elsewhere", [in_thread, in_pool, tuple])
def test_ops_in_other_threads_are_declared_unseen(contrast, elsewhere):
    report = contrast(lambda _: fit(1, before=lambda *_: elsewhere()))
    assert (report.verdict, "Threads that ran no model" in str(report)) == ("identical", elsewhere is not tuple)


def test_nested_captures_each_hold_what_a_single_one_would():
    with bisect_repro.capture(alone := "alone.h5"):
        plain = fit()
    with bisect_repro.capture("outer.h5"), bisect_repro.capture("inner.h5"):
        model = fit()
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert bisect_repro.compare(alone, "inner.h5").verdict == "identical"
    assert bisect_repro.compare(alone, "outer.h5").exit_code == 0  # PyTorch 2.9 shows it a few more views


def test_simultaneous_captures_in_threads_keep_to_their_own_work():
    hooks = torch.nn.Module._call_impl, torch.Generator.manual_seed, random.random, threading.Thread.start
    together = threading.Barrier(3)

    def train(path, model, barrier):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with bisect_repro.capture(path, model=model):
            for step in range(6):
                barrier.wait(30)
                update(model, optimizer, *batch(step))

    models = [(torch.manual_seed(0), mlp(0.0))[1] for _ in range(4)]
    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(train, f"{number}.h5", models[number], together) for number in range(3)]:
            job.result(60)
    train("alone.h5", models[3], threading.Barrier(1))

    assert [bisect_repro.compare("alone.h5", f"{number}.h5").verdict for number in range(3)] == ["identical"] * 3
    assert hooks == (torch.nn.Module._call_impl, torch.Generator.manual_seed, random.random, threading.Thread.start)


def test_two_captures_to_one_path():
    with bisect_repro.capture("a.h5"):
        with pytest.raises(UsageError, match="already exists"), bisect_repro.capture("a.h5"):
            pass
        fit(1)
    with Reader("a.h5") as capture:
        assert (capture.finished, capture.last_step) == (True, 1)


BUSY = """
    import multiprocessing, os, random, sys, threading, numpy as np, bisect_repro

    def helper(seed):
        return random.Random(seed).random()

    if __name__ == "__main__":
        done = threading.Event()
        thread = threading.Thread(target=lambda: [random.random() for _ in iter(lambda: done.wait(1e-4), True)])
        thread.start()
        with bisect_repro.capture() as run:
            for step in range(8):
                if not (child := os.fork()):
                    run.record("in the child", os.getpid())
                    os._exit(0) if step % 2 else sys.exit()
                os.waitpid(child, 0)
                run.record("x", helper(step) * np.ones(3))
                run.step()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                run.record("y", pool.apply(helper, [0]))
        done.set()
        print(sys.modules["sitecustomize"].MINE)
"""


def test_forks_workers_a_busy_thread_and_another_sitecustomize():
    script("MINE = 'it ran'", "site/sitecustomize.py")
    printed = [capture(name, script(BUSY), env={"PYTHONPATH": os.path.abspath("site")}).stdout for name in "ab"]
    assert printed == ["it ran\n"] * 2
    status, report = compare_json("a", "b")
    assert (status, report["compared"]["layers"]) == (0, 9)
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b", "site", "train.py"]


def test_a_capture_command_inside_another():
    inner = [sys.executable, "-m", "bisect_repro", "capture", "-o", "inner.h5", script(NUMPY_LOOP)]
    done = run("capture", "-o", "outer.h5", "--", *inner)
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=True)
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    with Reader("inner.h5") as capture:
        assert (capture.finished, capture.last_step) == (True, 30)

"""Step time over a plain step, for each level, for PyTorch's DebugMode, and for the least that a level could cost.

    python tests/benchmarks/overhead.py [--device cuda] [--threads 1] [--rounds 15] [MODEL or PROGRAM ...]

Each variant runs in a process of its own, which takes short turns with plain steps, so a busy machine slows both alike.
The value budget is zero, as it is once spent, except in the first 50 steps, which have the default options and
include opening and closing the capture. Times include writing the file. Calls are those of any function, in Python or
in C, that recording adds to a step; unlike times they are the same in every run. The programs are timed whole.
"""

import argparse
import contextlib
import cProfile
import multiprocessing
import os
import pstats
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import torch
from models import MODELS, ON_REQUEST
from programs import PROGRAMS
from threadpoolctl import threadpool_limits
from variants import NEED_A_CPU, NEED_EAGER_OPS, THIN_OUT, VARIANTS, training_of

import bisect_repro
from bisect_repro.trace.reader import Reader

WARM_UP_STEPS = 8  # in which the step is learned, and tensors are folded
LONG_RUN = 100  # steps, after which sketches thin out
SECONDS_PER_TURN = 0.3
SECONDS_FOR_FIRST_STEPS = 1.5  # if they take longer, they are timed once
FIRST_STEPS = 50
MOST_WHOLE_RUNS = 5
# By default, whether freed memory goes back to the system depends on what lies above it, and so does a step's time.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def seconds_per_step(step, device, least_steps):
    started, count = clock(device), 0
    while count < least_steps or time.perf_counter() - started < SECONDS_PER_TURN:
        step()
        count += 1
    return (clock(device) - started) / count


def clock(device):
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def take_turns(connection, name, label, options, path):
    """Runs in a worker. For each count of steps that it is sent, it answers with the time of one."""
    torch.set_num_threads(options.threads)
    training = training_of(name, options.device)
    variant = VARIANTS[label](training, path) if label else contextlib.nullcontext(training.step)
    with threadpool_limits(options.threads), variant as step:
        for least_steps in iter(connection.recv, None):
            connection.send(seconds_per_step(step, options.device, least_steps))


class Worker:
    def __init__(self, *arguments):
        processes = multiprocessing.get_context("spawn")
        self._connection, theirs = processes.Pipe()
        self._process = processes.Process(target=take_turns, args=(theirs, *arguments))
        self._process.start()
        theirs.close()

    def turn(self, least_steps=1):
        self._connection.send(least_steps)
        return self._connection.recv()

    def close(self):
        self._connection.send(None)
        self._process.join()


def measure_steps(name, labels, options, path):
    """The time of a plain step, and each variant's over it."""
    times, ratios = [], {}
    with contextlib.closing(Worker(name, None, options, path)) as plain:
        plain.turn(WARM_UP_STEPS)
        for label in labels:
            with contextlib.closing(Worker(name, label, options, path)) as other:
                other.turn(options.long_run if label in THIN_OUT else WARM_UP_STEPS)
                rounds = [(other.turn(), plain.turn()) for _ in range(options.rounds)]
            times += [without for _, without in rounds]
            # A median would leave out the full garbage collections that recording brings about.
            ratios[label] = sum(within for within, _ in rounds) / sum(without for _, without in rounds)
    return statistics.median(times), ratios


def whole_run_ratio(run, path, rounds):
    """The time of a function inside a capture with the default options, over its time with none."""
    ratios = []
    for _ in range(rounds):
        started = time.perf_counter()
        run()
        between = time.perf_counter()
        with bisect_repro.capture(path, force=True):
            run()
        ratios.append((time.perf_counter() - between) / (between - started))
    return between - started, statistics.median(ratios)


def calls_in_a_step(step):
    profile = cProfile.Profile()
    for number in range(-WARM_UP_STEPS, 1):
        if number == 0:
            profile.enable()
        step()
    profile.disable()
    return pstats.Stats(profile).total_calls


def cost_per_op(step, path):
    """The calls that recording adds, and the bytes in the tables that grow with the ops."""
    plain_calls = calls_in_a_step(step)
    with bisect_repro.capture(path, budget=0, force=True):
        calls = calls_in_a_step(step) - plain_calls
    with h5py.File(path) as file, Reader(path) as capture:
        is_op = capture.sites_of("op", "call")
        ops_in_a_step = capture.site_counts(*capture.steps[WARM_UP_STEPS][:2])[is_op].sum()
        size = sum(file[name].nbytes for name in ("events", "operands", "steps", "commits"))
        return ops_in_a_step, calls / ops_in_a_step, size / capture.site_counts(0, capture.count)[is_op].sum()


def report_model(name, options, path):
    labels = options.only or list(VARIANTS)
    if name == "compiled":
        labels = [label for label in labels if label not in NEED_EAGER_OPS]
    if options.device != "cpu":
        labels = [label for label in labels if label not in NEED_A_CPU]
    plain, ratios = measure_steps(name, labels, options, path)
    step = training_of(name, options.device).step
    with bisect_repro.capture(path, force=True):
        step()  # a graph's kernels are seen only if it is compiled during a capture
    if not options.only:
        rounds = MOST_WHOLE_RUNS if plain * FIRST_STEPS < SECONDS_FOR_FIRST_STEPS else 1
        _, ratios["first 50 steps"] = whole_run_ratio(lambda: [step() for _ in range(FIRST_STEPS)], path, rounds)
    cells = "  ".join(f"{label} {ratio:.2f}" for label, ratio in ratios.items())
    ops, calls, size = cost_per_op(step, path)
    print(f"{name:14} plain {plain * 1000:.2f} ms  {cells}  {ops} ops, each {calls:.0f} calls and {size:.0f} bytes")


def report_program(name, options, path):
    run = PROGRAMS[name](path.parent)
    whole_run_ratio(run, path, 1)  # for the imports
    plain, ratio = whole_run_ratio(run, path, min(options.rounds, MOST_WHOLE_RUNS))
    print(f"{name:14} plain {plain:.2f} s  ops {ratio:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[name for name in (*MODELS, *PROGRAMS) if name not in ON_REQUEST])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--long-run", type=int, default=LONG_RUN, help="steps before `ops` and `layers` are timed")
    parser.add_argument("--only", action="append", choices=VARIANTS, help="time only this variant; can be repeated")
    options = parser.parse_args()
    os.environ.update(STEADY_MALLOC)  # for the workers
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(options.threads):
        for name in options.names:
            report = report_model if name in MODELS else report_program
            report(name, options, Path(folder, "benchmark.h5"))


if __name__ == "__main__":
    main()

"""Step time over a plain step, for each level and for PyTorch's DebugMode, interleaved in one run.

    python tests/benchmarks/overhead.py [--device cuda] [--threads 1] [--rounds 5] [MODEL or PROGRAM ...]

The value budget is zero, as it is once spent, except in the first 50 steps, which have the default options and
include opening and closing the capture. Times include writing the file. Calls are those of any function, in Python or
in C, that recording adds to a step; unlike times they are the same in every run. The programs are timed whole.
"""

import argparse
import contextlib
import cProfile
import itertools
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
from torch.utils._debug_mode import DebugMode

import bisect_repro
from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.layouts import locate
from bisect_repro.adapters.pytorch.memory.tensors import host_digest
from bisect_repro.adapters.pytorch.ops.dispatch import QuietMode
from bisect_repro.trace.reader import Reader

WARM_UP_STEPS = 5  # in which the step is learned, and tensors are folded
LONG_RUN = 100  # steps, after which sketches thin out
LEAST_STEPS = 2
SECONDS_PER_BLOCK = 1.5
FIRST_STEPS = 50


class IdleMode(QuietMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return private.bare_call(op)(*args, **(kwargs or {}))


def seconds_per_step(step, device):
    """A model that is quick enough is warmed up into a long run."""
    began, started, timed = time.perf_counter(), None, 0
    for number in itertools.count(1):  # one loop, since a call from another line is new to the recorder
        step()
        if started is not None:
            timed += 1
            if timed >= LEAST_STEPS and time.perf_counter() - started > SECONDS_PER_BLOCK:
                break
        elif number >= LONG_RUN or (number >= WARM_UP_STEPS and time.perf_counter() - began > SECONDS_PER_BLOCK):
            started = clock(device)
    return (clock(device) - started) / timed


def clock(device):
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def training(name, device):
    """A model, its optimizer, and a function that makes one step."""
    torch.manual_seed(0)
    model, loss = MODELS[name](device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return model, optimizer, step


def measure_steps(model, optimizer, step, options, path, skipped):
    def debug_step():
        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor"):
            step()

    def hashing_step():
        """The least that any level must read: the weights before and after, the gradients and both moments."""
        step()
        for weights, state in optimizer.state.items():
            for tensor in (weights, weights.grad, state["exp_avg"], state["exp_avg_sq"], weights):
                host_digest(tensor, *locate(tensor), False)  # `numpy()` would mark it as changeable from outside

    def idle_mode_step():
        """The least that the ops level must cost: a trip into Python for each op."""
        private.push_mode(idle_mode)
        step()
        private.pop_mode(idle_mode)

    def recording(level, **more):
        return lambda: bisect_repro.capture(path, model=model, level=level, budget=0, force=True, **more)

    idle_mode = IdleMode()
    unrecorded = {"plain": step, "DebugMode": debug_step, "idle mode": idle_mode_step, "hashing state": hashing_step}
    variants = dict.fromkeys(unrecorded, contextlib.nullcontext)
    variants |= {"outside window": recording("ops", steps="1000000:")}
    variants |= {level: recording(level) for level in ("steps", "layers", "ops")}
    wanted = {"plain", *(options.only or variants)} - skipped
    variants = {label: start for label, start in variants.items() if label in wanted}
    times = {label: [] for label in variants}
    for _ in range(options.rounds):
        for label, start in variants.items():
            with start():
                times[label].append(seconds_per_step(unrecorded.get(label, step), options.device))
    plain = times.pop("plain")
    ratios = {label: statistics.median(map(float.__truediv__, found, plain)) for label, found in times.items()}
    return statistics.median(plain), ratios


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
    model, optimizer, step = training(name, options.device)
    with bisect_repro.capture(path, force=True):
        step()  # a graph's kernels are seen only if it is compiled during a capture
    skipped = {"DebugMode", "idle mode"} if name == "compiled" else set()  # which would run it eagerly
    plain, ratios = measure_steps(model, optimizer, step, options, path, skipped)
    if not options.only:
        rounds = options.rounds if plain * FIRST_STEPS < SECONDS_PER_BLOCK else 1
        _, ratios["first 50 steps"] = whole_run_ratio(lambda: [step() for _ in range(FIRST_STEPS)], path, rounds)
    cells = "  ".join(f"{label} {ratio:.2f}" for label, ratio in ratios.items())
    ops, calls, size = cost_per_op(step, path)
    print(f"{name:14} plain {plain * 1000:.2f} ms  {cells}  {ops} ops, each {calls:.0f} calls and {size:.0f} bytes")


def report_program(name, options, path):
    run = PROGRAMS[name](path.parent)
    whole_run_ratio(run, path, 1)  # for the imports
    plain, ratio = whole_run_ratio(run, path, options.rounds)
    print(f"{name:14} plain {plain:.2f} s  ops {ratio:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[name for name in (*MODELS, *PROGRAMS) if name not in ON_REQUEST])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", help="time only this variant; can be repeated")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(options.threads):
        for name in options.names:
            report = report_model if name in MODELS else report_program
            report(name, options, Path(folder, "benchmark.h5"))


if __name__ == "__main__":
    main()

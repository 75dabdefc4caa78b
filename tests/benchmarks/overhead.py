"""Step time over a plain step, for each level and for PyTorch's DebugMode, interleaved in one run.

    python tests/benchmarks/overhead.py [--device cuda] [--threads 1] [--rounds 5] [MODEL ...]

The value budget is zero, as it is once spent. Times include writing the file.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import h5py
import torch
from models import MODELS
from torch.utils._debug_mode import DebugMode
from xxhash import xxh3_64_intdigest

import bisect_repro
from bisect_repro.trace.reader import Reader

WARM_UP_STEPS = 2
SECONDS_PER_BLOCK = 1.5


def seconds_per_step(step, steps, device):
    for number in range(-WARM_UP_STEPS, steps):  # one loop, since a call from another line is new to the recorder
        if number == 0:
            started = clock(device)
        step()
    return (clock(device) - started) / steps


def clock(device):
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def measure(name, options, path):
    torch.manual_seed(0)
    model, loss = MODELS[name](options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def debug_step():
        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor"):
            step()

    def hashing_step():
        """The least that any level must read: the weights before and after, the gradients and both moments."""
        step()
        for weights, state in optimizer.state.items():
            for tensor in (weights, weights.grad, state["exp_avg"], state["exp_avg_sq"], weights):
                xxh3_64_intdigest(tensor.detach().cpu().contiguous().numpy().data)

    def recording(level, **more):
        return lambda: bisect_repro.capture(path, model=model, level=level, budget=0, force=True, **more)

    unrecorded = {"plain": step, "DebugMode": debug_step, "hashing state": hashing_step}
    variants = dict.fromkeys(unrecorded, contextlib.nullcontext)
    variants |= {"outside window": recording("ops", steps="1000000:")}
    variants |= {level: recording(level) for level in ("steps", "layers", "ops")}
    variants = {
        label: start for label, start in variants.items() if label == "plain" or label in (options.only or variants)
    }
    steps = max(2, round(SECONDS_PER_BLOCK / seconds_per_step(step, 2, options.device)))
    times = {label: [] for label in variants}
    for _ in range(options.rounds):
        for label, start in variants.items():
            with start():
                times[label].append(seconds_per_step(unrecorded.get(label, step), steps, options.device))
    plain = times.pop("plain")
    ratios = {label: statistics.median(map(float.__truediv__, found, plain)) for label, found in times.items()}
    return statistics.median(plain), ratios


def bytes_per_op(path):
    """All tables but the heap of values and sketches, and the metadata, which does not grow with the steps."""
    with h5py.File(path) as file, Reader(path) as capture:
        ops = capture.sites_of("op")[file["events"]["site"]].sum()
        return sum(file[name].nbytes for name in ("events", "operands", "steps", "commits")) / max(ops, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", help="time only this variant; can be repeated")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "benchmark.h5")
        for name in options.models:
            if name == "distilgpt2" and not find_spec("transformers"):
                print(f"{name:12} needs the transformers package")
                continue
            plain, ratios = measure(name, options, path)
            cells = "  ".join(f"{label} {ratio:.2f}" for label, ratio in ratios.items())
            size = f"  {bytes_per_op(path):.0f} bytes per op" if "ops" in ratios else ""
            print(f"{name:12} plain {plain * 1000:.2f} ms  {cells}{size}", flush=True)


if __name__ == "__main__":
    main()

"""The cost of batches whose shape is new at every step, over that of batches of one shape.

    python tests/benchmarks/changing_shapes.py [--steps 1000 10000]

A small model of tokens is recorded with the value budget at zero. Its capture is compared with an equal one, with one
whose last step differs, and with one that logs a norm in every step.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from comparing import measure
from torch import nn

import bisect_repro


def shapes(steps, changing):
    """No shape comes twice in 10,000 steps. The fixed one is their average."""
    every = [(2 + step % 100, 2 + (step + step // 100) % 100) for step in range(steps)]
    return every if changing else [(52, 52)] * steps


def record(path, steps, *, changing, fault=False, extra=False):
    """Returns the seconds that it took."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    started = time.perf_counter()
    with bisect_repro.capture(path, budget=0, force=True):
        for step, shape in enumerate(shapes(steps, changing)):
            tokens = torch.randint(16, shape)
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            optimizer.zero_grad()
            (loss * (1.5 if fault and step == steps - 1 else 1.0)).backward()
            if extra:
                model[0].weight.grad.norm().item()
            optimizer.step()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="*", default=[1000, 10_000])
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        a, b = Path(folder, "a.h5"), Path(folder, "b.h5")
        for steps in options.steps:
            for name, changing in (("fixed", False), ("changing", True)):
                label = f"{steps:,} steps, {name}"
                seconds = record(a, steps, changing=changing)
                print(f"{label:34} recorded in {seconds:.1f} s, {a.stat().st_size / 2**20:.1f} MB")
                for case, how in {"identical": {}, "fault": {"fault": True}, "extra ops": {"extra": True}}.items():
                    record(b, steps, changing=changing, **how)
                    measure(f"{label}, {case}", "compare", a, b)


if __name__ == "__main__":
    main()

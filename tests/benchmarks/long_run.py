"""The memory of a recorded process as the steps go by. Linux only.

python tests/benchmarks/long_run.py [--steps 100000] [--level ops]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch
from torch import nn

import bisect_repro


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--level", default="ops")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with tempfile.TemporaryDirectory() as folder, bisect_repro.capture(Path(folder, "a.h5"), level=options.level):
        for step in range(1, options.steps + 1):
            optimizer.zero_grad()
            model(torch.randn(4 + step % 7, 8)).square().mean().backward()
            optimizer.step()
            if step % (options.steps // 10) == 0:
                print(f"step {step:7,}  {megabytes():.1f} MB", flush=True)


if __name__ == "__main__":
    main()

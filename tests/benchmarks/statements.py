"""Times `capture --lines` over `capture`. Another Python may be named."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("bisect-repro"))
ROUNDS = 3
PROGRAMS = {
    "A loop of plain Python, 3 million turns": """
total = 0
for number in range(3 * 10**6):
    total += number % 7
print(total)
""",
    "Ten statements on an array of 400 MB": """
import numpy as np
values = np.arange(50 * 10**6, dtype=float)
"""
    + "values = values * 1.5\n" * 10
    + "print(values.sum())",
    "pandas, on 2 million rows": """
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
table = pd.DataFrame({"key": rng.integers(5000, size=2 * 10**6).astype(str), "value": rng.random(2 * 10**6)})
table = table.sort_values("value")
table["rank"] = table.groupby("key")["value"].rank()
means = table.groupby("key").mean()
joined = table.merge(means, on="key")
print(joined.iloc[:, 1:].sum())
""",
    "500 steps of a small MLP": """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(500):
    loss = model(torch.randn(64, 256)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
}


def median_seconds(*arguments):
    def once():
        began = time.perf_counter()
        done = subprocess.run([PROGRAM, *arguments], capture_output=True)
        return time.perf_counter() - began if done.returncode == 0 else None

    times = [once() for _ in range(ROUNDS)]
    return None if None in times else statistics.median(times)


def main(python):
    print("| Program | `capture` | With `--lines` | Ratio |\n|---|---|---|---|")
    for name, code in PROGRAMS.items():
        Path("program.py").write_text(code)
        without, with_lines = (
            median_seconds("capture", "--force", "-o", "run.h5", *options, "--", python, "program.py")
            for options in ([], ["--lines"])
        )
        if without and with_lines:  # else this Python lacks its library
            print(f"| {name} | {without:.2f} s | {with_lines:.2f} s | {with_lines / without:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.chdir(folder)
        main(next(iter(sys.argv[1:]), sys.executable))

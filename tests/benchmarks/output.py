"""Times `capture` of programs that put out a great deal, over a plain run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("bisect-repro"))
ROUNDS = 5
LINES = "for number in range(10**6): print(f'sample {number} loss {number / 7:.6f}')"
ARRAY = "import numpy as np; values = np.arange(125 * 10**6, dtype=float)"
PROGRAMS = {
    "A million lines, into a pipe": LINES,
    "The same, each line flushed": LINES.replace("')", "', flush=True)"),
    "1 GB, with `numpy.save`": f"{ARRAY}; np.save('values.npy', values)",
    "1 GB of no known format": f"{ARRAY}; values.tofile('values.bin')",
}


def seconds(code, *launcher):
    Path("program.py").write_text(code)
    began = time.perf_counter()
    subprocess.run([*launcher, sys.executable, "program.py"], capture_output=True, check=True)
    took = time.perf_counter() - began
    os.system("rm -f values.* run.h5")
    return took


def median_seconds(code, *launcher):
    return statistics.median(seconds(code, *launcher) for _ in range(ROUNDS))


def main():
    os.environ.pop("PYTHONUNBUFFERED", None)
    capture = PROGRAM, "capture", "-o", "run.h5", "--"
    fixed = median_seconds("print(1)", *capture) - median_seconds("print(1)")
    print(
        f"Any capture takes {fixed:.2f} s.\n\n| Program | Plain | Captured | Ratio, without that |\n|---|---|---|---|"
    )
    for name, code in PROGRAMS.items():
        plain, captured = median_seconds(code), median_seconds(code, *capture)
        print(f"| {name} | {plain:.2f} s | {captured:.2f} s | {(captured - fixed) / plain:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.chdir(folder)
        main()

"""Times `capture` of programs that put out a great deal, over a plain run, interleaved."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CAPTURE = str(Path(sys.executable).with_name("bisect-repro")), "capture", "-o", "run.h5", "--"
ROUNDS = 9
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


def fixed_seconds():
    return seconds("print(1)", *CAPTURE) - seconds("print(1)")


def main():
    os.environ.pop("PYTHONUNBUFFERED", None)
    print("| Program | Plain | Captured | Any capture | Ratio, without that |\n|---|---|---|---|---|")
    for name, code in PROGRAMS.items():
        seconds(code)  # a virtual machine is slow to hand out memory for the first time
        rounds = [(seconds(code), seconds(code, *CAPTURE), fixed_seconds()) for _ in range(ROUNDS)]
        plain, captured, fixed = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {plain:.2f} s | {captured:.2f} s | {fixed:.2f} s | {(captured - fixed) / plain:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        os.chdir(folder)
        main()

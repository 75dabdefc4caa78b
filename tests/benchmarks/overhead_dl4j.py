"""The time of a recorded step of LeNet in DL4J over that of a plain one, at each level.

    python tests/benchmarks/overhead_dl4j.py [--rounds 3]

Each round runs one process of each kind in turn, on one thread. A figure is the median over the rounds. The mean of ten
steps is taken first, since in a long run only every tenth step keeps values.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from dl4j_support import java

PROGRAM = str(Path(sys.executable).with_name("bisect-repro"))
STEPS = 160
PARTS = {"steps 20 to 100": (20, 100), "later steps": (110, STEPS)}
LEVELS = ("steps", "layers", "ops")


def measure(level):
    """The seconds of a step in each part of a run, and of the whole command."""
    recording = [PROGRAM, "capture", "--level", level, "-o", "a.h5", "--"] if level else []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [*recording, *java("LeNet"), str(STEPS)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, check=True
        )
        whole = time.perf_counter() - began
    times = json.loads(done.stdout)
    tens = {part: [mean(times[step : step + 10]) for step in range(*span, 10)] for part, span in PARTS.items()}
    return {part: median(each) / 1e9 for part, each in tens.items()} | {"whole command": whole}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [{level: measure(level) for level in ("", *LEVELS)} for _ in range(parser.parse_args().rounds)]
    for part in rounds[0][""]:
        ratios = (f"{level} {median(each[level][part] / each[''][part] for each in rounds):.2f}" for level in LEVELS)
        print(f"{part}: plain {median(each[''][part] for each in rounds):.3f} s  {'  '.join(ratios)}")


if __name__ == "__main__":
    main()

"""Ends a recorded run at random moments, in every way, and checks what is left.

python tests/kills.py COUNT [ENDING ...]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import capture, script, start

import bisect_repro

STEPS = 400
TRAIN = f"""
    import os, sys, time, torch
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1))
    ending, last = sys.argv[1], int(sys.argv[2])
    for step in range({STEPS}):
        model(torch.randn(64, 64))
        print(os.getpid(), step + 1, time.monotonic(), flush=True)
        if step == last and ending == "exception":
            raise RuntimeError
        if step == last and ending == "os._exit":
            os._exit(0)
    if ending != "none":
        time.sleep(60)
"""
SIGNALS = {
    "SIGKILL": (os.kill, signal.SIGKILL),
    "SIGKILL to the group": (os.killpg, signal.SIGKILL),
    "SIGTERM": (os.killpg, signal.SIGTERM),
    "Ctrl-C": (os.kill, signal.SIGINT),
}
ENDINGS = [*SIGNALS, "exception", "os._exit"]


def record_whole_run():
    capture("whole.h5", script(TRAIN), "none", -1)


def cut_short(ending, chance):
    """Runs in a folder that holds the whole run. Returns the verdict against it."""
    last = chance.randrange(1, chance.choice([30, STEPS - 100]))
    process = start("capture", "--force", "-o", "cut.h5", "train.py", ending, last)
    lines = [process.stdout.readline() for _ in range(last)]
    if ending in SIGNALS:
        time.sleep(chance.random() * 0.005)
        send, number = SIGNALS[ending]
        send(process.pid if send is os.killpg else int(lines[0].split()[0]), number)
    lines += process.stdout.readlines()
    process.communicate(timeout=60)
    finished = {int(step): float(moment) for _, step, moment in (line.split() for line in lines if line.endswith("\n"))}
    # The first 32 steps are committed at once, and a later one by the next step that ends 0.1 s after it.
    promised = max(step for step, moment in finished.items() if step <= 32 or moment < max(finished.values()) - 0.15)
    with bisect_repro.load("cut.h5") as cut, bisect_repro.load("whole.h5") as whole:
        assert cut.steps[:promised] == list(range(promised))
        assert (cut.activation(promised - 1, "2") == whole.activation(promised - 1, "2")).all()
    return str(bisect_repro.compare("whole.h5", "cut.h5").verdict)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record_whole_run()
        chance, endings = random.Random(1), sys.argv[2:] or ENDINGS
        turns = (endings[number % len(endings)] for number in range(int(sys.argv[1])))
        for (ending, verdict), count in Counter((each, cut_short(each, chance)) for each in turns).items():
            print(f"{count:4} {ending}: {verdict}")
        os.chdir(Path.home())

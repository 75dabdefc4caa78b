"""Time and peak memory of `bisect-repro compare` on long captures and on many ranks, and the time of --help.

    python tests/benchmarks/comparing.py [--millions 1 3 10] [--ranks 256] [--folder DIR]

The captures repeat a recorded step of the MLP, which has about 100 ops. Ten million ops take 1.4 GB for each capture.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from models import mlp
from synthetic import stretch

import bisect_repro
from bisect_repro.trace.reader import Reader

PROGRAM = Path(sys.executable).with_name("bisect-repro")
# A child of this process would start with PyTorch's memory on its account, so a small one measures.
MEASURE = """
import json
import os, resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([time.perf_counter() - started, usage.ru_maxrss / 1024, done.stdout or done.stderr]))
"""


def record(path, *, extra=False, fault=False):
    torch.manual_seed(0)
    model, loss = mlp("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    with bisect_repro.capture(path, budget=0):
        for step in range(4):
            optimizer.zero_grad()
            (loss() * (1.5 if fault and step == 2 else 1.0)).backward()
            if extra:
                model[0].weight.grad.norm().item()
            optimizer.step()
    return path


def measure(label, *arguments):
    os.sync()  # or the time includes writing back the captures just made
    done = subprocess.run([sys.executable, "-c", MEASURE, PROGRAM, *arguments], capture_output=True, check=True)
    seconds, megabytes, output = json.loads(done.stdout)
    print(f"{label:34} {seconds:6.2f} s {megabytes:5.0f} MB   {output.splitlines()[0]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--millions", type=float, nargs="*", default=[1, 3, 10])
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--folder", help="where to put the captures")
    options = parser.parse_args()
    measure("--help", "--help")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        kinds = {"plain": {}, "extra": {"extra": True}, "fault": {"fault": True}}
        plain, extra, fault = [record(folder / f"{kind}.h5", **how) for kind, how in kinds.items()]
        with Reader(plain) as run:
            ops = int(run.site_counts(*run.steps[2][:2])[run.sites_of("op")].sum())
        a, b = folder / "a.h5", folder / "b.h5"
        for millions in options.millions:
            steps = round(millions * 1e6 / ops)
            stretch(plain, a, steps)
            cases = {"identical": (plain, None), "last step differs": (plain, fault), "extra ops": (extra, None)}
            for label, (source, last) in cases.items():
                stretch(source, b, steps, last_from=last)
                measure(f"{millions:g} million ops, {label}", "compare", a, b)
                b.unlink()
            a.unlink()
        for side in ("a", "same", "b"):
            (folder / side).mkdir()
            for rank in range(options.ranks):
                notes = [("run", {"rank": rank, "ranks": options.ranks})]
                stretch(plain, folder / side / f"rank{rank}.h5", 100, last_from=side == "b" and fault, notes=notes)
        for label, side in (("identical", "same"), ("all differ", "b")) if options.ranks else ():
            measure(f"{options.ranks} ranks, {label}", "compare", folder / "a", folder / side)


if __name__ == "__main__":
    main()

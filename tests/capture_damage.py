"""Damages captures at random, and sorts what `compare` and `show` do with them.

    python tests/capture_damage.py 2000

Half of the files have damaged bytes, as from a bad copy, and half of those were never closed. The others have altered
contents under valid checksums, which gets past the first line of defence.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import torch
from odd_values import replace_a_value
from support import fit

import bisect_repro
from bisect_repro.reports.show import inventory, listing
from bisect_repro.trace.journal import Journal
from bisect_repro.trace.layout import TABLES
from bisect_repro.trace.reader import Reader

WORDS = ["float64", "bool", "op", "seed", "draw", "entry", "state", "scalar", "out", "generator", "in", "unwritten"]
FAULTS = ["none", "draw", "numpy", "data", "path", "threads"]
READINGS = np.random.default_rng(0).normal(size=(8, 100_000)).astype("float32")


def train(fault):
    noise, threads = np.random.default_rng(0), torch.get_num_threads()

    def prepare(step, inputs):
        now = fault if step == 1 else ""
        torch.rand(int(now == "draw"))
        noise.random(int(now == "numpy"))
        torch.set_num_threads(2 if now == "threads" else 1)
        offset = torch.stack([row.sum() for row in torch.from_numpy(READINGS)]) / 300 + noise.random()
        inputs = torch.from_numpy(inputs.numpy()[:: -1 if now == "data" else 1].copy()) + offset
        return inputs.tanh() if now == "path" else inputs

    fit(2, prepare=prepare)
    torch.set_num_threads(threads)


def damage_bytes(source, path, chance):
    data = bytearray(source.read_bytes())
    # Most of a small capture is the unused part of its chunks.
    at = int(chance.choice(np.flatnonzero(np.frombuffer(data, np.uint8)))) if chance.random() < 0.9 else 0
    how = chance.randrange(6)
    if how < 3:
        data[at] ^= 1 << chance.randrange(8)
    elif how == 3:
        del data[at:]
    else:
        size = chance.choice([8, 512, 4096])
        data[at : at + size] = bytes(size) if how == 4 else chance.randbytes(size)
    path.write_bytes(data)


def rewrite(source, path, change):
    with h5py.File(source) as file:
        tables = {name: file[name][:] for name in TABLES}
    change(tables)
    path.unlink(missing_ok=True)
    journal = Journal.create(path)
    journal.commit(tables)
    journal.close()


def alter_contents(source, path, chance):
    def change(tables):
        name = chance.choice(["metadata"] * 5 + ["events", "operands", "steps", "values"])
        if name == "metadata":
            lines = [json.loads(line) for line in tables[name].tobytes().splitlines()]
            what = chance.choice(sorted({line[0] for line in lines}) + ["site"] * 6)
            alike = [line for line in lines if line[0] == what]
            replace_a_value(chance.choice(alike), chance, WORDS)
            tables[name] = np.frombuffer("".join(json.dumps(line) + "\n" for line in lines).encode(), np.uint8)
            return
        column = tables[name][chance.choice(tables[name].dtype.names)]
        limits, row = np.iinfo(column.dtype), chance.randrange(len(column))
        column[row] = chance.choice([0, 1, limits.min, limits.max, chance.choice(column), chance.choice(column)])

    rewrite(source, path, change)


def outcome(good, bad, tolerant):
    """Any other error is a bug."""
    try:
        report = bisect_repro.compare(good, bad, tolerant=tolerant)
        bisect_repro.compare(bad, good).save("report.html")
        report.save("report.md")
        with Reader(bad) as run:
            listing.render({"capture": inventory.describe_capture(run)})
    except bisect_repro.BisectReproError as error:
        assert bad.name in str(error) and len(str(error)) < 600
        return "refused"
    return str(report.verdict)


def fuzz(count, seed=0):
    sources = {name: Path(f"{name}.h5") for name in FAULTS}
    for name, path in sources.items():
        with bisect_repro.capture(path, budget="2kB"):
            train(name)
            shutil.copy(path, path.with_suffix(".unclosed"))  # as a kill would leave it
    good, bad = Path(shutil.copy(sources["none"], "good.h5")), Path("bad.h5")
    truth = {name: outcome(good, path, False) for name, path in sources.items()}
    assert list(truth.values()) == ["identical"] + ["diverged"] * 5
    counts = Counter()
    for number in range(count):
        chance = random.Random(f"{seed} {number}")
        name = chance.choice(list(sources))
        if number % 2:
            alter_contents(sources[name], bad, chance)
            counts["altered", "refused" if outcome(good, bad, number % 6 == 1) == "refused" else "compared"] += 1
        elif number % 4:
            damage_bytes(sources[name].with_suffix(".unclosed"), bad, chance)
            verdict = outcome(good, bad, False)
            assert verdict in ("refused", "incomplete", *["diverged"] * (name != "none")), number
            counts["unclosed and damaged", verdict] += 1
        else:
            damage_bytes(sources[name], bad, chance)
            verdict = outcome(good, bad, False)
            assert verdict in ("refused", truth[name]), number
            counts["damaged", "refused" if verdict == "refused" else "the true verdict"] += 1
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for (kind, what), number in sorted(fuzz(int(sys.argv[1]), seed=1).items()):
            print(f"{number:6,} {kind}: {what}")
        os.chdir(Path.home())

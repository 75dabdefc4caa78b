"""Damages a stream at random, and sorts what the importer does with it.

python tests/stream_damage.py 2000
"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from odd_values import replace_a_value

import bisect_repro
from bisect_repro.errors import NotComparableError
from bisect_repro.options import Options
from bisect_repro.stream.importing import StreamError, import_stream

SAMPLE = Path(__file__).resolve().parent.parent / "fixtures" / "streams" / "regression.jsonl"
WORDS = ["float32", "F", "step", "end"]


def sample():
    """The fixture, with lines whose tensors are raw bytes."""
    lines = SAMPLE.read_bytes().splitlines(keepends=True)
    more = []
    for number, kind in enumerate(["layer", "layer gradient", "state", "gradients"]):
        tensor = {"dtype": "float32", "shape": [10, 8], "offset": 320 * number}
        more.append(json.dumps({"type": kind, "name": "dense", "value": tensor}).encode() + b"\n")
    return b"".join([*lines[:-2], *more, *lines[-2:]]), np.arange(320, dtype="<f4").tobytes()


def damage(text, raw, rng):
    lines, at = text.splitlines(keepends=True), rng.randrange(len(text))
    line, how = rng.randrange(len(lines)), rng.randrange(12)
    if how < 5:
        record = json.loads(lines[line])
        replace_a_value(record, rng, WORDS)
        lines[line] = json.dumps(record).encode() + b"\n"
    elif how == 5:
        lines.insert(rng.randrange(len(lines)), lines.pop(line) if rng.random() < 0.5 else lines[line])
    elif how == 6:
        del lines[line]
    elif how == 7:
        return text[:at], raw[: rng.choice([len(raw), rng.randrange(len(raw))])]
    elif how == 8:
        return text, raw[: rng.randrange(len(raw))]
    elif how == 9:
        return text[:at] + bytes([text[at] ^ 1 << rng.randrange(8)]) + text[at + 1 :], raw
    else:
        inserted = rng.choice([rng.randbytes(8), b"\0" * 64, b"[" * 5000, b"9" * 5000, b"\n", b""])
        return text[:at] + inserted + text[at + rng.randrange(8) :], raw
    return b"".join(lines), raw


def outcome(folder, text, raw, name):
    """Any other error is a bug, and so is a capture that cannot then be compared and reported."""
    stream, output = folder / "run.jsonl", folder / name
    stream.write_bytes(text)
    stream.with_suffix(".bin").write_bytes(raw)
    try:
        status = import_stream(stream, output, Options()).status
    except StreamError as error:
        assert str(error).isprintable() and len(str(error)) < 600
        return "refused, naming a line" if ", line " in str(error) else "refused: no tensor"
    if name != "whole.h5":
        try:
            report = bisect_repro.compare(folder / "whole.h5", output)
        except NotComparableError:
            return "imported, nothing in common"
        assert str(report) and report.to_dict(details=True)
        assert status == "complete" or report.exit_code
    return f"imported, {status}"


def fuzz(folder, count, seed=0):
    text, raw = sample()
    assert outcome(folder, text, raw, "whole.h5") == "imported, complete"
    rng = random.Random(seed)
    return Counter(outcome(folder, *damage(text, raw, rng), "damaged.h5") for _ in range(count))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for what, number in fuzz(Path(scratch), int(sys.argv[1]), seed=1).most_common():
            print(f"{number:6,} {what}")

"""Makes a long capture by repeating one really recorded step, with new digests each time."""

import h5py
import numpy as np

from bisect_repro.trace.definitions import encode_line
from bisect_repro.trace.journal import Journal
from bisect_repro.trace.layout import TABLES, Clock
from bisect_repro.trace.reader import Reader

STEPS_PER_COMMIT = 25  # as when steps of a few milliseconds are recorded


def stretch(source, path, steps, *, last_from=None, notes=()):
    """Steps 0 and 1 are copied, and step 2 is repeated. With `last_from`, the last step is that capture's step 2."""
    with h5py.File(source) as file, Reader(source) as run:
        tables = {name: file[name][:] for name in TABLES}
        span, spans = run.steps[2], dict(run.steps)
    events = tables["events"][span.start : span.stop]
    first, last = int(events["operands"][0]), int(tables["events"]["operands"][span.stop])
    operands = tables["operands"][first:last]
    values = tables["values"][(tables["values"]["event"] >= span.start) & (tables["values"]["event"] < span.stop)]
    heap_start, heap_size = int(values["offset"][0]), int(values["size"].sum())
    heap = tables["heap"][heap_start : heap_start + heap_size]
    journal = Journal.create(path)
    ending = [encode_line("end", {"step": steps}), *(encode_line(*note) for note in notes)]
    journal.commit(
        {
            "metadata": np.frombuffer(tables["metadata"].tobytes() + b"".join(ending), np.uint8),
            "events": tables["events"][: span.start],
            "operands": tables["operands"][:first],
            "steps": np.array([(n, Clock.UPDATES, spans[n].stop, spans[n].digest) for n in (0, 1)], TABLES["steps"]),
            "values": tables["values"][tables["values"]["event"] < span.start],
            "heap": tables["heap"][:heap_start],
        }
    )
    for start in range(0, steps - 2, STEPS_PER_COMMIT):
        numbers = np.arange(start, min(start + STEPS_PER_COMMIT, steps - 2))
        rows = {
            "events": shifted(events, numbers, operands=len(operands), link=len(events)),
            "operands": shifted(operands, numbers, source=len(events)),
            "steps": np.array([(2, Clock.UPDATES, span.stop, span.digest)] * len(numbers), TABLES["steps"]),
            "values": shifted(values, numbers, event=len(events), offset=heap_size),
            "heap": np.tile(heap, len(numbers)),
        }
        rows["steps"]["step"] += numbers.astype(np.uint32)
        rows["steps"]["end"] += (numbers * len(events)).astype(np.uint64)
        if last_from and numbers[-1] == steps - 3:
            with Reader(last_from) as other:
                rows["operands"]["digest"][-len(operands) :] = other.rows(*other.steps[2][:2]).digests
                rows["steps"]["digest"][-1] = other.steps[2].digest
        salts = np.repeat(numbers.astype(np.uint64) << np.uint64(8), len(operands))
        rows["operands"]["digest"] ^= salts
        journal.commit(rows)
    journal.close()


def shifted(rows, numbers, **strides):
    copies = np.tile(rows, len(numbers))
    for column, stride in strides.items():
        shift = np.repeat(numbers * stride, len(rows)).astype(copies[column].dtype)
        copies[column] += shift * (copies[column] >= 0)
    return copies

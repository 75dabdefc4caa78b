"""Writes some of a capture's events to a new capture."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bisect_repro.trace.arrays import Array, as_bytes
from bisect_repro.trace.definitions import Encoder, encode_line
from bisect_repro.trace.events import NO_EVENT, Event, Site
from bisect_repro.trace.journal import Journal
from bisect_repro.trace.layout import TABLES, Clock, Form


class Stored(NamedTuple):
    event: int
    position: int
    form: Form
    data: Array


def write_trimmed(
    path: Path,
    events: Iterable[Event],
    *,
    step_digests: Mapping[int, int],
    stored: Iterable[Stored],
    notes: Iterable[tuple[str, object]],
    rewrite: Callable[[Site], Site],
) -> None:
    """The events, given in order, are numbered anew. A reference to one that is left out becomes no reference.

    A step keeps the digest of all that it held, so steps that agreed still do.
    """
    lines = [encode_line(name, value) for name, value in notes]
    encoder = Encoder()
    sites: dict[int, int] = {}
    numbers: dict[int, int] = {}
    step_ends: dict[int, int] = {}
    rows: list[tuple[int, int, int]] = []
    operands: list[tuple[int, int]] = []
    for event in events:
        if id(event.site) not in sites:  # a reader has one object for each site, and hashing one is slow
            sites[id(event.site)] = len(sites)
            lines.append(encoder.encode(rewrite(event.site)))
        numbers[event.index] = len(rows)
        rows.append((sites[id(event.site)], len(operands), numbers.get(event.link, NO_EVENT)))
        operands += [(operand.digest, numbers.get(operand.source, NO_EVENT)) for operand in event.operands]
        step_ends[event.step] = len(rows)
    heap, values = bytearray(), []
    for index, position, form, data in stored:
        values.append((numbers[index], position, form, len(heap), data.nbytes))
        heap += as_bytes(data).tobytes()
    tables = {
        "events": rows,
        "operands": operands,
        "steps": [(step, Clock.UPDATES, end, step_digests[step]) for step, end in step_ends.items()],
        "values": values,
    }
    journal = Journal.create(path)
    try:
        journal.commit(
            {name: np.array(table, TABLES[name]) for name, table in tables.items()}
            | {"metadata": np.frombuffer(b"".join(lines), np.uint8), "heap": np.frombuffer(heap, np.uint8)}
        )
    finally:
        journal.close()

"""Collects events in memory and hands them to the journal in batches."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from bisect_repro.trace.arrays import Array, as_bytes
from bisect_repro.trace.definitions import Encoder, encode_line, fingerprint
from bisect_repro.trace.events import Site
from bisect_repro.trace.journal import Journal
from bisect_repro.trace.layout import TABLES, Clock, Form

SiteHandle = tuple[int, int]  # the site's number and its fingerprint
PendingEvent = tuple[SiteHandle, Sequence[int], Sequence[int], int]  # site, digests, sources, link

_REMEMBERED_SITES = 50_000


class Writer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pending: list[PendingEvent] = []
        self.pending_bytes = 0
        self.first_pending = 0
        self.new_sites: list[Site] = []
        self._journal: Journal | None = None
        self._encoder = Encoder()
        self._sites: dict[Site, SiteHandle] = {}
        self._site_count = 0
        self._lines: list[bytes] = []
        self._steps: list[tuple[int, int, int, int]] = []
        self._values: list[tuple[int, int, int, int, int]] = []
        self._heap: list[bytes] = []
        self._heap_size = 0
        self._operand_count = 0
        self._step = (0, Clock.MODEL_CALLS)
        self._step_start = 0
        self._hashers = xxh3_64(), xxh3_64()

    @property
    def count(self) -> int:
        return self.first_pending + len(self.pending)

    def define(self, site: Site) -> SiteHandle:
        handle = self._sites.get(site)
        if handle is None:
            if len(self._sites) >= _REMEMBERED_SITES:
                self._sites.clear()
            handle = self._site_count, fingerprint(site)
            self._lines.append(self._encoder.encode(site))
            self._site_count += 1
            self.new_sites.append(site)
            self._sites[site] = handle
        return handle

    def note(self, name: str, value: object) -> None:
        self._lines.append(encode_line(name, value))

    def add(self, site: SiteHandle, digests: Sequence[int], sources: Sequence[int], link: int) -> int:
        # One append, so that Ctrl-C cannot leave half an event.
        self.pending.append((site, digests, sources, link))
        return self.first_pending + len(self.pending) - 1

    def keep(self, event: int, position: int, form: Form, array: Array) -> None:
        data = as_bytes(array).tobytes()
        self._heap.append(data)
        self._values.append((event, position, form, self._heap_size, len(data)))
        self._heap_size += len(data)
        self.pending_bytes += len(data)

    def begin_step(self, step: int, clock: Clock) -> None:
        self._describe_step()
        self._step = step, clock
        self._hashers = xxh3_64(), xxh3_64()

    def _describe_step(self) -> None:
        """Add a row for the step's events so far. The digest runs on across commits, whose timing varies."""
        events = self.pending[self._step_start :]
        if not events:
            return
        sites, digests = self._hashers
        sites.update(np.array([event[0][1] for event in events], "<u8").data)
        digests.update(np.fromiter(chain.from_iterable([event[1] for event in events]), "<u8").data)
        self._step_start = len(self.pending)
        self._steps.append((*self._step, self.count, xxh3_64(sites.digest() + digests.digest()).intdigest()))

    def commit(self) -> None:
        self._describe_step()
        rows = self._rows()
        if self._journal is None:
            self._journal = Journal.create(self.path)
        self._journal.commit(rows)
        self.first_pending += len(self.pending)
        self._operand_count += len(rows["operands"])
        self.pending.clear()
        self.new_sites.clear()
        self._lines, self._steps, self._values, self._heap = [], [], [], []
        self._step_start = self.pending_bytes = 0

    def _rows(self) -> dict[str, Array]:
        sites, digests, sources, links = zip(*self.pending, strict=True) if self.pending else ((), (), (), ())
        counts = np.fromiter(map(len, digests), np.uint64, len(digests))
        events = np.empty(len(counts), TABLES["events"])
        events["site"] = [site[0] for site in sites]
        events["operands"] = np.cumsum(counts) - counts + np.uint64(self._operand_count)
        events["link"] = links
        operands = np.empty(int(counts.sum()), TABLES["operands"])
        operands["digest"] = np.fromiter(chain.from_iterable(digests), np.uint64, len(operands))
        operands["source"] = np.fromiter(chain.from_iterable(sources), np.int64, len(operands))
        return {
            "metadata": np.frombuffer(b"".join(self._lines), np.uint8),
            "events": events,
            "operands": operands,
            "steps": np.array(self._steps, TABLES["steps"]),
            "values": np.array(self._values, TABLES["values"]),
            "heap": np.frombuffer(b"".join(self._heap), np.uint8),
        }

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def disown(self) -> None:
        if self._journal:
            self._journal.disown()

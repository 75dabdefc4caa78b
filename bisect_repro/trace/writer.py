"""Collects events in memory and hands them to the journal in batches."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from bisect_repro.outputs import check_room
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.definitions import Encoder, encode_line, fingerprint
from bisect_repro.trace.events import Kind, Site
from bisect_repro.trace.journal import Journal
from bisect_repro.trace.layout import TABLES, Clock, Form
from bisect_repro.trace.notes import RunNote
from bisect_repro.trace.resized import ResizedWriter, without_sizes
from bisect_repro.trace.secrets.scrubber import SCRUBBING, SecretScrubber

SiteHandle = tuple[int, int]  # the site's number and its fingerprint
Hashers = tuple[xxh3_64, xxh3_64]  # of a step's sites and of its digests

_REMEMBERED_SITES = 50_000


class Writer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pending_bytes = 0
        self._committed = self.count = 0
        self.has_work = False  # any event but a seeding or a draw
        self._journal: Journal | None = None
        self._encoder = Encoder()
        self._sites: dict[Site, SiteHandle] = {}
        self._originals: dict[tuple[object, ...], tuple[Site, int]] = {}
        self._resized = ResizedWriter()
        self._site_count = 0
        self._lines: list[bytes] = []
        self._step_ends: list[tuple[int, Clock, int, Hashers]] = []
        self._values: list[tuple[int, int, int, int, int]] = []
        self._heap: list[bytes] = []
        self._heap_size = 0
        self._operand_count = 0
        # Flat, since a container for each event would keep the garbage collector busy.
        self._events: list[Any] = []  # each one's site, its link, and how many operands it has
        self._digests: list[int] = []
        self._sources: list[int] = []
        self.step = (0, Clock.MODEL_CALLS)
        self._step_start = 0
        self._hashers = xxh3_64(), xxh3_64()
        self._scrubber = SecretScrubber()
        self.note(RunNote(scrubbed=SCRUBBING))

    @property
    def pending(self) -> int:
        """How many events wait for the next commit."""
        return self.count - self._committed

    def define(self, site: Site) -> SiteHandle:
        handle = self._sites.get(site)
        if handle is None:
            if len(self._sites) >= _REMEMBERED_SITES:
                self._sites.clear()
            handle = self._sites[site] = self._encode(site)
        return handle

    def _encode(self, site: Site) -> SiteHandle:
        self.has_work |= site.kind not in (Kind.SEED, Kind.DRAW)
        stored = self._scrubber.site(site)
        key, its_fingerprint = without_sizes(stored), fingerprint(stored)
        original = self._originals.get(key)
        if original is not None:
            return self._resized.add(stored, its_fingerprint, *original), its_fingerprint
        if len(self._originals) >= _REMEMBERED_SITES:
            self._originals.clear()
        number = self._site_count
        self._lines.append(self._encoder.encode(stored))
        self._site_count += 1
        self._originals[key] = stored, number
        return number, its_fingerprint

    def note(self, note: CaptureNote) -> None:
        self.copy_note(*note.stored())

    def copy_note(self, name: str, value: object) -> None:
        """Add a note that is already in its stored form, as in a baseline."""
        self._lines.append(encode_line(name, self._scrubber.note(name, value)))

    def add(self, site: SiteHandle, digests: Sequence[int], sources: Sequence[int], link: int) -> int:
        index, event = self.count, (site, link, len(digests))
        # Python looks for a Ctrl-C only at calls and loops. There are none here, so it cannot leave half an event.
        self._digests += digests
        self._sources += sources
        self._events += event
        self.count = index + 1
        return index

    def keep(self, event: int, position: int, form: Form, array: Array) -> None:
        self.keep_each([(event, position)], form, array)

    def keep_each(self, slots: Sequence[tuple[int, int]], form: Form, arrays: Array) -> None:
        """Keep an equal share of `arrays` for each of these events and positions."""
        data = arrays.tobytes()
        start, size, code = self._heap_size, len(data) // len(slots), int(form)
        rows = [(*slot, code, start + number * size, size) for number, slot in enumerate(slots)]
        self._heap += (data,)
        self._values += rows
        self._heap_size += len(data)
        self.pending_bytes += len(data)

    def begin_step(self, step: int, clock: Clock) -> None:
        self._end_part()
        self.step = step, clock
        self._hashers = xxh3_64(), xxh3_64()

    def _end_part(self) -> None:
        if self.pending > self._step_start:
            self._step_start = self.pending
            self._step_ends.append((*self.step, self._step_start, self._hashers))

    def _step_rows(self, sites: Sequence[SiteHandle], operand_ends: Array, digests: Array) -> Iterator[tuple[int, ...]]:
        """A step's digest runs on across commits, whose timing varies."""
        fingerprints = np.fromiter(map(itemgetter(1), sites), "<u8", len(sites))
        start = first_operand = 0
        for step, clock, end, (of_sites, of_digests) in self._step_ends:
            of_sites.update(fingerprints[start:end].data)
            of_digests.update(digests[first_operand : operand_ends[end - 1]].data)
            start, first_operand = end, operand_ends[end - 1]
            yield step, clock, self._committed + end, xxh3_64(of_sites.digest() + of_digests.digest()).intdigest()

    def commit(self) -> None:
        self._end_part()
        rows = self._rows()
        check_room(self.path.parent, sum(part.nbytes for part in rows.values()))
        if self._journal is None:
            self._journal = Journal.create(self.path)
        self._journal.commit(rows)
        self._committed = self.count
        self._operand_count += len(rows["operands"])
        self._resized.committed()
        self._lines, self._step_ends, self._values, self._heap = [], [], [], []
        self._events, self._digests, self._sources = [], [], []
        self._step_start = self.pending_bytes = 0

    def _rows(self) -> dict[str, Array]:
        sites, links, counts = (self._events[field::3] for field in range(3))
        bounds = np.cumsum([0, *counts], dtype=np.uint64)
        events = np.empty(len(sites), TABLES["events"])
        events["site"] = list(map(itemgetter(0), sites))
        events["operands"] = bounds[:-1] + np.uint64(self._operand_count)
        events["link"] = links
        operands = np.empty(int(bounds[-1]), TABLES["operands"])
        operands["digest"] = digest_column = np.fromiter(self._digests, np.uint64, len(operands))
        operands["source"] = np.fromiter(self._sources, np.int64, len(operands))
        resized = [encode_line("resized", self._resized.line())] if self._resized.waiting else []
        return {
            "metadata": np.frombuffer(b"".join(self._lines + resized), np.uint8),
            "events": events,
            "operands": operands,
            "steps": np.array(list(self._step_rows(sites, bounds[1:], digest_column)), TABLES["steps"]),
            "values": np.array(self._values, TABLES["values"]),
            "heap": np.frombuffer(b"".join(self._heap), np.uint8),
        }

    def give_up(self, note: CaptureNote) -> None:
        """Drop what is pending, and end with one last note."""
        if self._journal:
            name, value = note.stored()
            self._journal.end_with((name, self._scrubber.note(name, value)))

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def disown(self) -> None:
        if self._journal:
            self._journal.disown()

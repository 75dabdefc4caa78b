"""Random access to the events, values and notes of a capture."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from bisect_repro.errors import CaptureFileError
from bisect_repro.options import LEVELS, Options
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.arrays import Array, numpy_dtype, row_digests
from bisect_repro.trace.definitions import MALFORMED, Definitions, fingerprint
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Look, Operand, Site, Tag
from bisect_repro.trace.fold import can_be_folded, folded_shape, kept_axes, stored_as
from bisect_repro.trace.heap import Heap
from bisect_repro.trace.layout import Clock, Form
from bisect_repro.trace.noted import Notes
from bisect_repro.trace.notes import AdviceNote, HeapNote, HooklessStep, OutputNote, StatementsNote, VaryingOutput
from bisect_repro.trace.output import Output
from bisect_repro.trace.resized import FIRST_RESIZED
from bisect_repro.trace.secrets.older import Redactions
from bisect_repro.trace.secrets.scrubber import SCRUBBING, SecretScrubber
from bisect_repro.trace.sketch import BUCKETS, sketch
from bisect_repro.trace.spans import read_spans
from bisect_repro.trace.statements import StatementLog
from bisect_repro.trace.tables import Advance, Tables

_PAGE = 4096
_BULK = 2**15

_Stored = TypeVar("_Stored")


class Rows(NamedTuple):
    """A range of events as arrays. Event `i` owns the operands from `offsets[i]` to `offsets[i + 1]`."""

    sites: NDArray[np.intp]
    offsets: NDArray[np.intp]
    digests: NDArray[np.uint64]
    sources: NDArray[np.int64]
    links: NDArray[np.int64]
    sized: NDArray[np.intp]  # as `sites`, but with a number of its own for each resized site, after the others


class Reader:
    def __init__(self, path: str | Path, advance: Advance | None = None) -> None:
        self.path = Path(path)
        self._tables = Tables(self.path, advance)
        try:
            definitions = Definitions(self._tables.read("metadata").tobytes(), self._tables.version)
        except MALFORMED as error:
            raise self._malformed(error) from error
        self.sites = definitions.sites  # each in the sizes that it first had; an event's own site has the event's
        self._resized = definitions.resized
        self._decoded: dict[int, Site] = {}
        self._site_of_sized = np.concatenate([np.arange(len(self.sites)), self._resized.originals()])
        self._set_notes(definitions.notes)
        self.is_from_before_masks = self.merged("run").get("scrubbed") != SCRUBBING
        if self.is_from_before_masks:  # it must read like a new capture of the same run
            self.sites, scrubbed = SecretScrubber().capture(self.sites, self._notes)
            self._set_notes(scrubbed)
        self.count = self._tables.lengths["events"]
        self._slot_counts = np.array([len(site.slots) for site in self.sites], np.intp)
        self._joined: Sequence[int] = ()
        self._read_steps()
        self._kind_masks: dict[tuple[Kind, ...], NDArray[np.bool_]] = {}
        self._page = lru_cache(maxsize=16)(self._read_page)
        self._heap = Heap(self._tables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._tables.close()

    def _malformed(self, error: Exception) -> CaptureFileError:
        return self._tables.damaged(f"its metadata cannot be read ({str(error)[:200]})")

    @cached_property
    def fingerprints(self) -> NDArray[np.uint64]:
        """A digest of the work and the shapes, for each number in `Rows.sized`."""
        return np.concatenate([np.array(list(map(fingerprint, self.sites)), np.uint64), self._resized.fingerprints()])

    def _sized_site(self, number: int) -> Site:
        if number < len(self.sites):
            return self.sites[number]
        if number not in self._decoded:
            try:
                self._decoded[number] = self._resized.decode(number - len(self.sites))
            except MALFORMED as error:
                raise self._malformed(error) from error
        return self._decoded[number]

    def _set_notes(self, stored: dict[str, list[Any]]) -> None:
        self._notes = stored
        try:
            self.noted = Notes(stored)
        except MALFORMED as error:
            raise self._malformed(error) from error

    def notes(self, name: str) -> list[Any]:
        """The notes of one name as they are stored. `noted` has them as typed values."""
        return self._notes.get(name, [])

    def all_notes(self) -> list[tuple[str, Any]]:
        return [(name, note) for name, notes in self._notes.items() for note in notes]

    def merged(self, name: str) -> dict[str, Any]:
        """Notes that are mappings, with later ones overriding earlier ones."""
        return {key: value for note in self.notes(name) for key, value in note.items()}

    @cached_property
    def run(self) -> dict[str, Any]:
        return self.merged("run")

    @cached_property
    def environment(self) -> dict[str, Any]:
        return self.merged("environment")

    @cached_property
    def advice(self) -> Advice:
        return Advice(self.noted.of(AdviceNote))

    @cached_property
    def ending(self) -> dict[str, Any]:
        ending = {
            "status": "cut short",
            "reason": "it was killed, could write no more to the capture, or is still running",
        } | self.merged("end")
        if ending["status"] == "complete" and (failure := self.merged("exit")):  # seen only by the launcher
            return ending | {"status": "cut short", "reason": failure.get("reason")}
        return ending

    @property
    def level(self) -> str:
        level: str = self.run["level"] if self.run.get("level") in LEVELS else "ops"
        return level

    def wants_step(self, step: int) -> bool:
        """Whether a step is among those chosen for the recording. Results are recorded in the others too."""
        return Options(steps=self.run.get("steps", ())).wants_step(step)

    @property
    def has_window(self) -> bool:
        """Whether only some steps were chosen."""
        return bool(self.run.get("steps"))

    @property
    def scope(self) -> tuple[object, ...]:
        """The options that decide which work a step holds."""
        return self.run.get("level"), self.run.get("layers"), self.run.get("inside")

    @property
    def folder(self) -> str:
        return str(self.run.get("folder", ""))

    @property
    def mask(self) -> str | None:
        """For the excerpt in a bundle without values, the label of the mask over its digests."""
        label: str | None = self.run.get("masked")
        return label

    @property
    def has_kernel_names(self) -> bool:
        return bool(self.run.get("kernels"))

    @property
    def looks_at_results(self) -> bool:
        """Whether saves, copies of the weights and freed models were recorded."""
        return bool(self.run.get("looks at results"))

    @property
    def looks_at_output(self) -> bool:
        """Whether the run was started by one of our commands, which record what it prints and writes."""
        return bool(self.run.get("looks at output")) and not self.trimmed

    @property
    def is_of_python(self) -> bool:
        """As opposed to a program in another language, which a stream or a feed describes."""
        return "python" in self.environment

    @property
    def has_work(self) -> bool:
        """Whether a framework did any work, or the script recorded a value."""
        return bool(self.count) and not self.sites_of(Kind.SEED, Kind.DRAW, Kind.END).all()

    @property
    def has_output(self) -> bool:
        """Whether it holds what its command printed and wrote or, if it comes from a baseline, the tallies of that."""
        return bool(self.noted.of(OutputNote) or self.noted.of(VaryingOutput))

    def output(self) -> Output | None:
        """What the command printed and wrote. Only its first capture has that."""
        output = self._from_heap(OutputNote, Output.decode)
        if output and self._joined:
            output.renumber(lambda step: step - bisect_left(self._joined, step))
        return output

    def statements(self) -> StatementLog | None:
        """The user's statements, if they were recorded."""
        return self._from_heap(StatementsNote, StatementLog.decode)

    def _from_heap(self, kind: type[HeapNote], decode: Callable[[memoryview], _Stored]) -> _Stored | None:
        for note in self.noted.of(kind):
            if not 0 <= note.offset <= note.offset + note.size <= self._tables.lengths["heap"]:
                raise self._tables.damaged(f"its {kind.stored_name} is not where it is said to be")
            try:
                return decode(self._tables.read("heap", note.offset, note.offset + note.size).data)
            except MALFORMED as error:
                raise self._malformed(error) from error
        return None

    def has_tag(self, tag: Tag) -> bool:
        """Whether any event has it."""
        return tag in self._tags

    @cached_property
    def _tags(self) -> frozenset[str]:
        return frozenset().union(*(site.tags for site in self.sites))

    @cached_property
    def scales_its_loss(self) -> bool:
        return any(site.op == Look.SCALER for site in self.sites)

    @property
    def is_pool_worker(self) -> bool:
        return bool(self.run.get("pool worker"))

    @property
    def status(self) -> str:
        """One of "complete", "stopped" and "cut short"."""
        return str(self.ending["status"])

    @property
    def reason_for_ending(self) -> str:
        return str(self.ending["reason"] or "")

    @property
    def command(self) -> list[str]:
        return list(self.run.get("command", []))

    @property
    def from_start(self) -> bool:
        """Whether the recording began with the process, as opposed to a `capture` block in it."""
        return bool(self.run.get("from start"))

    @property
    def trimmed(self) -> bool:
        """Whether this is the excerpt of a capture that a bundle holds."""
        return bool(self.run.get("trimmed"))

    @property
    def looked_inside(self) -> bool:
        return bool(self.run.get("inside"))

    @property
    def rank(self) -> int:
        return int(self.run.get("rank", 0))

    @property
    def ranks(self) -> int:
        """How many ranks the run had."""
        return int(self.run.get("ranks", 1))

    @property
    def finished(self) -> bool:
        return self.status in ("complete", "stopped")

    @cached_property
    def last_step(self) -> int:
        """The step in which the run ended, whether or not that step was recorded."""
        return int(max(self.ending.get("step", 0), *self.steps, 0))

    @cached_property
    def counts_updates(self) -> bool:
        """As opposed to model calls, which are the steps of a run with no optimizer."""
        clocks = self._tables.read("steps")["clock"]
        return bool((clocks == Clock.UPDATES).any() or self.ending.get("clock") == Clock.UPDATES)

    def count_steps_as_format_1(self) -> None:
        """Join each step that ran no optimizer or model in Python to the next, as that format did."""
        clock = Clock.UPDATES if self.counts_updates else Clock.MODEL_CALLS
        self.join_steps(sorted(each.step for each in self.noted.of(HooklessStep) if each.clock == clock))

    def join_steps(self, joined: Sequence[int]) -> None:
        """Make each of these steps, which are in order, a part of the next. Only the first such change is made."""
        if joined and not self._joined:
            self._joined = joined
            self.last_step -= len(joined)
            self._read_steps()

    def redact_like(self, older: "Reader") -> None:
        """Hide what the release that wrote another capture hid there, so that this shows as no difference."""
        redactions = Redactions(older.sites, older._notes)
        if not redactions:
            return
        self.sites[:] = map(redactions.site, self.sites)  # in place, since resized sites refer to this list
        self._set_notes(redactions.notes(self._notes))
        self._decoded.clear()
        for cached in ("fingerprints", "run", "environment"):
            vars(self).pop(cached, None)

    def _read_steps(self) -> None:
        self.steps = read_spans(self._tables, self.counts_updates, self._joined)
        self._step_numbers = list(self.steps)
        self._step_ends = np.array([span.stop for span in self.steps.values()], np.int64)

    def step_of(self, index: int) -> int:
        return self._step_numbers[int(np.searchsorted(self._step_ends, index, "right"))]

    def rows(self, start: int, stop: int) -> Rows:
        page, offset = divmod(start, _PAGE)
        if stop - start + offset > _PAGE:
            return self._read_rows(start, stop)
        rows = self._page(page)
        events = slice(offset, offset + stop - start)
        offsets = rows.offsets[offset : events.stop + 1]
        operands = slice(offsets[0], offsets[-1])
        return Rows(
            rows.sites[events],
            offsets - offsets[0],
            rows.digests[operands],
            rows.sources[operands],
            rows.links[events],
            rows.sized[events],
        )

    def site_counts(self, start: int, stop: int) -> NDArray[np.int64]:
        """How often each site occurs in a range of events."""
        counts = np.zeros(len(self.sites), np.int64)
        for first in range(start, stop, _BULK):
            _, sized = self._read_events(first, min(first + _BULK, stop))
            counts += np.bincount(self._site_of_sized[sized], minlength=len(counts))
        return counts

    def sites_of_events(self) -> NDArray[np.intp]:
        """The number of each event's site."""
        return self._site_of_sized[self._read_events(0, self.count)[1]]

    def steps_holding(self, digests: Collection[int]) -> list[int]:
        """The steps in which some operand has one of these digests."""
        wanted, steps = np.sort(np.array(list(digests), np.uint64)), set()
        low_bits = np.zeros(2**20, np.bool_)  # a quick sieve, since nearly every operand fails
        low_bits[wanted & 0xFFFFF] = True
        for first in range(0, self.count if digests else 0, _BULK):
            rows = self.rows(first, min(first + _BULK, self.count))
            places = np.flatnonzero(low_bits[rows.digests.view(np.int64) & 0xFFFFF])
            events = np.searchsorted(rows.offsets, places[np.isin(rows.digests[places], wanted)], "right") - 1
            steps.update(np.searchsorted(self._step_ends, first + events, "right").tolist())
        return [self._step_numbers[place] for place in sorted(steps)]

    def _read_events(self, start: int, stop: int) -> tuple[Array, NDArray[np.intp]]:
        """Rows of the events table, and the number of each one's site as `Rows.sized` has it."""
        events = self._tables.read("events", start, stop)
        sized = events["site"].astype(np.intp)
        is_resized = sized >= FIRST_RESIZED
        sized[is_resized] += len(self.sites) - FIRST_RESIZED
        if (sized >= np.where(is_resized, len(self._site_of_sized), len(self.sites))).any():
            raise self._tables.damaged("an event refers to a site that is not defined")
        return events, sized

    def _read_page(self, page: int) -> Rows:
        return self._read_rows(page * _PAGE, min((page + 1) * _PAGE, self.count))

    def _read_rows(self, start: int, stop: int) -> Rows:
        events, sized = self._read_events(start, stop)
        sites = self._site_of_sized[sized]
        offsets = np.zeros(len(sites) + 1, np.intp)
        np.cumsum(self._slot_counts[sites], out=offsets[1:])
        first = int(events["operands"][0]) if len(events) else 0
        # Events that shared operands would let a small file ask for endless work.
        if first + int(offsets[-1]) != self._first_operand(stop) and len(events):
            raise self._tables.damaged("its events and operands do not line up")
        operands = self._tables.read("operands", first, first + int(offsets[-1]))
        digests = np.ascontiguousarray(operands["digest"])
        return Rows(sites, offsets, digests, operands["source"], events["link"], sized)

    def _first_operand(self, index: int) -> int:
        if index == self.count:
            return self._tables.lengths["operands"]
        return int(self._tables.read("events", index, index + 1)["operands"][0])

    def event(self, index: int) -> Event:
        rows = self.rows(index, index + 1)
        site = self._sized_site(int(rows.sized[0]))
        sources, link = rows.sources.tolist(), int(rows.links[0])
        if not all(NO_EVENT <= other < index for other in (link, *sources)):
            raise self._tables.damaged("an event refers to one that did not come before it")
        columns = enumerate(zip(site.slots, rows.digests.tolist(), sources, strict=True))
        operands = tuple(Operand(index, position, *operand) for position, operand in columns)
        return Event(index, self.step_of(index), site, operands, link)

    def events(self, step: int, *kinds: Kind) -> Iterator[Event]:
        """The events of one step, in order: all of them, or those of the given kinds."""
        span = self.steps.get(step)
        if span is None:
            return
        sites = self.rows(span.start, span.stop).sites
        offsets = np.flatnonzero(self.sites_of(*kinds)[sites]).tolist() if kinds else range(len(sites))
        for offset in offsets:
            yield self.event(span.start + offset)

    def looks(self, step: int, look: Look) -> Iterator[Event]:
        """A step's looks at the program's state that are of one kind."""
        return (event for event in self.events(step, Kind.STATE) if event.site.op == look)

    def sites_of(self, *kinds: Kind) -> NDArray[np.bool_]:
        """For each site, whether it is of one of these kinds."""
        if kinds not in self._kind_masks:
            self._kind_masks[kinds] = np.array([site.kind in kinds for site in self.sites], np.bool_)
        return self._kind_masks[kinds]

    def stored(self, event: int, position: int, form: Form) -> NDArray[np.uint8] | None:
        return self._heap.stored(event, position, form)

    def value(self, operand: Operand) -> Array | None:
        if operand.part is not None:
            return None if operand.is_estimate else operand.part
        data, dtype = self.stored(operand.event, operand.position, Form.FULL), numpy_dtype(operand.slot.dtype)
        if data is None or dtype is None:
            return None
        shape = operand.slot.shape
        if len(data) != math.prod(shape) * dtype.itemsize or min(shape, default=0) < 0:
            raise self._tables.damaged("a stored tensor does not have its declared size")
        if operand.axes:
            return data.view(dtype).reshape(np.take(shape, np.argsort(operand.axes))).transpose(operand.axes)
        return data.view(dtype).reshape(shape)

    def fold(self, operand: Operand) -> Array | None:
        data, slot = self.stored(operand.event, operand.position, Form.FOLD), operand.slot
        if data is None or not can_be_folded(slot):
            return None
        shape = folded_shape(slot.shape, kept_axes(slot))
        if len(data) != math.prod(shape) * stored_as(slot).itemsize:
            raise self._tables.damaged("a stored tensor does not have its declared size")
        return data.view(stored_as(slot)).reshape(shape)

    def sketch(self, operand: Operand) -> NDArray[np.float64] | None:
        if operand.is_estimate and operand.part is not None:
            return operand.part.astype(np.float64).ravel()
        data = self.stored(operand.event, operand.position, Form.SKETCH)
        if data is not None and len(data) == BUCKETS * 8 and not operand.axes and operand.part is None:
            return data.view("<f8")
        values = self.value(operand)
        return None if values is None else sketch(values)

    def row_digests(self, operand: Operand) -> NDArray[np.uint32] | None:
        data = self.stored(operand.event, operand.position, Form.ROWS)
        if data is not None and len(data) % 4 == 0:
            return data.view("<u4")
        values = self.value(operand)
        return None if values is None else row_digests(values)

    def kernels(self, event: Event) -> list[str] | None:
        data = self.stored(event.index, 0, Form.KERNELS)
        return None if data is None else data.tobytes().decode("utf-8", "replace").splitlines()

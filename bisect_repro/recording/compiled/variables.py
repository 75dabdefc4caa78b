"""Variables: mutable tensors that compiled calls read and write in place, and what each is to the model."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from bisect_repro.recording.chance.draws import Stream
from bisect_repro.recording.core.recorder import Reading, Recorder, Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import NO_EVENT, Entry, Holds, Kind, Note, Role, Settings, Site, Slot, Stack


class Optimizer(NamedTuple):
    label: str
    hyperparameters: Callable[[], Settings]  # those that are not variables


class Meaning(NamedTuple):
    name: str  # unique in the recording
    holds: Holds
    model: str | None = None
    module: str | None = None
    optimizer: Optimizer | None = None
    counts_updates: bool = False
    stream: Stream | None = None  # if it is a generator's state
    drawn_by: str = ""  # the name of a draw from that generator


@runtime_checkable
class Namer(Protocol):
    """An adapter for a library of layers, which knows what its back end's variables are."""

    def meaning_of(self, variable: Any) -> Meaning | None: ...

    def scope_of(self, layer: Any) -> Scope: ...

    def line_of(self, layer: Any) -> Stack:
        """Where the user made the layer, if that was seen."""


class Form(NamedTuple):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    device: str = ""
    note: Note = Note.NONE
    digest: str = ""  # the name of its digest, if that is made on the device

    def slot(self, role: Role, name: str, holds: Holds = Holds.NOTHING) -> Slot:
        return Slot(role, name, self.dtype, self.shape, (), self.device, self.note, holds, self.digest)


class Cell:
    """What is known of one variable. Its digest is kept from one write to the next, so no look reads it twice."""

    __slots__ = ("_slots", "derived", "digest", "form", "keep", "meaning", "number", "read", "source", "stale")

    def __init__(self, read: Callable[[], Array | None]) -> None:
        self.read = read
        self.keep: Callable[[int, int, Keep], None] | None = None  # in place of `read`, if digested on its device
        self.meaning = UNNAMED
        self.form = Form()
        self.digest = 0
        self.number: int | float = 0  # the value of a hyperparameter or a counter
        self.source = NO_EVENT
        self.stale = True
        self.derived = False
        self._slots: dict[Role, Slot] = {}

    def mean(self, meaning: Meaning) -> None:
        self.meaning = meaning
        self.derived |= meaning.model is not None
        self._slots.clear()

    def hold(self, form: Form, digest: int, array: Array | None) -> None:
        if form != self.form:
            self.form = form
            self._slots.clear()
        self.digest, self.stale = digest, False
        if array is not None and not form.shape and array.dtype.kind in "iuf":
            self.number = array.item()

    def forget(self) -> None:
        """Mark the variable's digest as out of date, because it was written while nothing was being recorded."""
        self.stale, self.source = True, NO_EVENT

    def reading(self, role: Role) -> Reading:
        slot = self._slots.get(role)
        if slot is None:
            slot = self._slots[role] = self.form.slot(role, self.meaning.name, self.meaning.holds)
        return Reading(slot, self.digest, self.source, self.read, self.keep if slot.digest else None)


UNNAMED = Meaning("variable", Holds.NOTHING)


class UniqueNames:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name} #{self._counts[name]}"


def site_here(recorder: Recorder, kind: Kind, op: str, stack: Stack) -> Site:
    scope, node = recorder.scope, recorder.stacks.at(sys._getframe(1))
    library = node.library if node.frames is stack else None
    return Site(
        kind, op, recorder.phase, (), stack, scope.module, scope.model, settings=scope.settings, library=library
    )


def record_entry(recorder: Recorder, values: Reading, stack: Stack, tags: frozenset[str] = frozenset()) -> int:
    """Values that no recorded work wrote. Only the ops level leads tensors back to their writers."""
    if recorder.options.level != "ops" or values.slot.note is not Note.NONE:
        return NO_EVENT
    slot = values.slot._replace(role=Role.OUTPUT, name="values", holds=Holds.NOTHING)
    site = site_here(recorder, Kind.ENTRY, Entry.NEW, stack)._replace(settings=(), tags=tags)
    return recorder.emit(site, [Reading(slot, values.digest, array=values.array, keep=values.keep)], keep=Keep.ENTRY)

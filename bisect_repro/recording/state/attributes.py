"""Notes what a model's calls, and the code between them, do to its plain attributes."""

import dis
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple
from weakref import ref

from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.objects.inert import is_a
from bisect_repro.recording.state.pieces import Piece, is_a_name, methods_of
from bisect_repro.recording.state.snapshots import Snapshots
from bisect_repro.trace.events import Frame, Stack, bare_path
from bisect_repro.trace.notes import MOST_ATTRIBUTE_NOTES, AttributeChange, AttributesChanged, ChangedBy
from bisect_repro.trace.secrets.names import is_secret

_MOST_MODELS = 32
_CALLS_SEEN_TO_END = 2  # from each line, while no call has changed anything
_NOT_SET = "not set"
_MODE = "training"  # each layer's events have it


class Holder:
    """An object within a model, and how its attributes were when it was last looked at."""

    def __init__(self, thing: Any, path: str) -> None:
        self.reference = ref(thing)
        self.path = path
        self.first: dict[str, str] = {}
        self.shown: dict[str, str] = {}
        self._addresses: list[int] = []
        self._lengths: dict[str, int] = {}
        self._numbers: list[object] = []  # held, so that a new one cannot get an old one's address

    def is_as_it_was(self, attributes: dict[str, Any]) -> bool:
        if list(map(id, attributes.values())) != self._addresses:
            return False
        return not self._lengths or all(len(attributes[name]) == length for name, length in self._lengths.items())

    def remember(self, attributes: dict[str, Any], shown: dict[str, str]) -> None:
        self.shown = shown
        self._addresses = list(map(id, attributes.values()))
        self._lengths = {name: len(value) for name, value in attributes.items() if type(value) is list}
        self._numbers = [value for value in attributes.values() if type(value) in (int, float, str)]


class Known(NamedTuple):
    model: "ref[Any]"
    holders: list[Holder]


_KNOWN: dict[int, Known] = {}  # it outlasts a recording, since one block's calls leave state for the next block's


class Attributes:
    def __init__(self, recorder: Recorder, snapshots: Snapshots) -> None:
        self.on_begin: list[Callable[[list[Holder], Stack], None]] = []
        self.on_end: list[Callable[[], None]] = []
        self._recorder = recorder
        self._snapshots = snapshots
        self._holders: dict[str, list[Holder]] = {}  # by the model's label
        self._calls_from: Counter[Stack] = Counter()
        self._is_changed_by_calls = False
        self._notes = 0

    def call_begins(self, model: Any, label: str, stack: Stack) -> None:
        if label in self._holders:
            self._note(label, ChangedBy.OTHER_CODE, list(self._changes(label)))
        elif len(self._holders) < _MOST_MODELS:
            self._holders[label] = self._holders_in(model)
            self._note(label, ChangedBy.EARLIER_WORK, list(self._changes(label, since_the_first_look=True)))
        for callback in self.on_begin:
            callback(self._holders.get(label, []), stack)

    def call_ended(self, label: str, stack: Stack) -> None:
        for callback in self.on_end:
            callback()
        self._calls_from[stack] += 1
        if label in self._holders and (self._is_changed_by_calls or self._calls_from[stack] <= _CALLS_SEEN_TO_END):
            changes = list(self._changes(label))
            self._is_changed_by_calls |= bool(changes)
            self._note(label, ChangedBy.CALL, changes)

    def _note(self, label: str, by: ChangedBy, changes: list[AttributeChange]) -> None:
        if changes and self._notes < MOST_ATTRIBUTE_NOTES:
            self._notes += 1
            self._recorder.note(AttributesChanged(label, self._recorder.writer.count, by, changes))

    def _holders_in(self, model: Any) -> list[Holder]:
        for address, known in list(_KNOWN.items()):
            if known.model() is None:
                _KNOWN.pop(address, None)
        if id(model) not in _KNOWN:
            _KNOWN[id(model)] = Known(ref(model), list(self._find_holders(model)))
        return _KNOWN[id(model)].holders

    def _find_holders(self, model: Any) -> Iterator[Holder]:
        found: set[int] = set()
        for piece in self._snapshots.pieces.within(Piece("", model, None, "", sys._getframe(1))):
            path, kind = piece.path.removesuffix(f"{piece.key}"), type(piece.holder)
            can_be_watched = kind.__weakrefoffset__ and kind.__dictoffset__ and not is_a(piece.holder, dict)
            is_private = "._" in f".{bare_path(path.strip('.'))}"  # such as its trainer
            if can_be_watched and id(piece.holder) not in found and not is_private:
                found.add(id(piece.holder))
                holder = Holder(piece.holder, path.removeprefix("."))
                self._read(holder, _attributes(piece.holder))
                holder.first = holder.shown
                yield holder

    def _changes(self, label: str, *, since_the_first_look: bool = False) -> Iterator[AttributeChange]:
        for holder in self._holders[label]:
            thing = holder.reference()
            if thing is None or (holder.is_as_it_was(_attributes(thing)) and not since_the_first_look):
                continue
            before = holder.first if since_the_first_look else holder.shown
            self._read(holder, _attributes(thing))
            for name in sorted(before.keys() | holder.shown.keys()):
                values = before.get(name, _NOT_SET), holder.shown.get(name, _NOT_SET)
                if values[0] != values[1] and any(_uses(type(thing), name, "LOAD_ATTR", "LOAD_CONST")):
                    yield AttributeChange(holder.path + name, *values, self._lines_that_assign(type(thing), name))

    def _read(self, holder: Holder, attributes: dict[str, Any]) -> None:
        attributes = attributes.copy()  # another thread may add one
        names = (name for name in attributes if is_a_name(name) and name != _MODE)
        holder.remember(attributes, {name: self._shown(name, attributes[name]) for name in names})

    def _shown(self, name: str, value: Any) -> str:
        if type(value) is str:
            return repr(value) if is_a_name(value) and not is_secret(name, value) else "a text"
        if is_a(value, dict):  # its tables of layers and hooks are among these
            return "a dict"
        return self._snapshots.shown(name, value) or f"a {type(value).__name__}"

    def _lines_that_assign(self, kind: type, name: str) -> tuple[Frame, ...]:
        frame = self._recorder.stacks.short_frame
        uses = _uses(kind, name, "STORE_ATTR")
        return tuple(frame(method.__code__.co_filename, line, method.__name__) for method, line in uses)


def _attributes(thing: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    return attributes


def _uses(kind: type, name: str, *instructions: str) -> Iterator[tuple[FunctionType, int]]:
    """The methods other than `__init__` that use a name in one of these ways, each with the line."""
    for method in methods_of(kind):
        if name in method.__code__.co_names or name in method.__code__.co_consts:
            for each in dis.get_instructions(method):
                if each.opname in instructions and each.argval == name and each.positions:
                    yield method, each.positions.lineno or 0

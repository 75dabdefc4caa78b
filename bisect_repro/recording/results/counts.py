"""Notes the whole numbers that the user's own objects hold, one step after a checkpoint is saved or loaded.

A count that a checkpoint leaves out then shows under its name, when the resumed run is compared with the first.
"""

import sys
import weakref
from collections import Counter
from types import FunctionType
from typing import Any

from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.hooking.imports import file_of
from bisect_repro.recording.objects.heap import classes_in_use, instances_of
from bisect_repro.trace.notes import Count, CountsNote
from bisect_repro.trace.secrets.names import is_secret

_MAX_NOTES = 256
_MAX_OBJECTS_OF_A_CLASS = 4  # a class with more is a record, such as a sample, and no part of the training
_MAX_COUNTS = 64


class Counts:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._objects: list[weakref.ref[Any]] | None = None
        self._notes = 0
        self._is_due = False
        recorder.steps.on_begin.append(self._note_if_due)

    def checkpoint_used(self) -> None:
        self._is_due = self._notes < _MAX_NOTES and self._recorder.options.level == "ops"

    def _note_if_due(self) -> None:
        if not (self._is_due and self._recorder.steps.number):
            return
        self._is_due = False
        self._notes += 1
        if self._objects is None:
            self._objects = self._find_objects()
        counts = [count for reference in self._objects for count in self._counts_of(reference())]
        # Nothing pairs two objects of one class with those of another run.
        names = Counter(count.name for count in counts)
        counts = [count for count in counts if names[count.name] == 1]
        if counts:
            self._recorder.note(CountsNote(self._recorder.steps.number, counts[:_MAX_COUNTS]))

    def _find_objects(self) -> "list[weakref.ref[Any]]":
        """The instances of the user's classes. Searching takes a while, so it is done once."""
        found = instances_of(filter(self._is_users, classes_in_use()))
        many = Counter(id(type(thing)) for thing in found)
        return [weakref.ref(thing) for thing in found if many[id(type(thing))] <= _MAX_OBJECTS_OF_A_CLASS]

    def _is_users(self, kind: type) -> bool:
        module = type.__getattribute__(kind, "__dict__").get("__module__")
        file = file_of(sys.modules.get(module)) if type(module) is str else None
        is_own = module == "__main__" or (file is not None and self._recorder.stacks.is_own(file))
        return is_own and bool(kind.__weakrefoffset__)

    def _counts_of(self, thing: Any) -> list[Count]:
        kind = type(thing)
        methods = [each.__code__ for each in vars(kind).values() if type(each) is FunctionType]
        methods = [code for code in methods if self._recorder.stacks.is_own(code.co_filename)]
        if not (methods and kind.__dictoffset__):
            return []
        attributes = object.__getattribute__(thing, "__dict__")
        lines = [line for code in methods for _, _, line in code.co_lines() if line]
        file = self._recorder.stacks.frame(methods[0].co_filename, 0, "").file
        numbers = [(name, value) for name, value in attributes.items() if type(value) is int and abs(value) < 2**63]
        return [
            Count(f"{kind.__name__}.{name}", value, file, min(lines), max(lines))
            for name, value in numbers
            if type(name) is str and not is_secret(name, str(value))
        ]

"""The values with which Keras's variables end on JAX and PyTorch, including those that are freed before the exit."""

import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.finalizers import before_freeing
from bisect_repro.recording.recorder import Reading
from bisect_repro.recording.snapshots import snapshot
from bisect_repro.recording.variables import Meaning, UniqueNames
from bisect_repro.trace.events import Holds, Missing


@dataclass(eq=False)
class Followed:
    variable: "weakref.ref[Any]"
    path: str
    meaning: Meaning | None = None  # None for one that follows the weights and is never used, as an average does
    is_read: bool = False
    reading: Reading | None = None


class LastState:
    def __init__(self, observer: Observer, back_end: Callable[[], BackEnd]) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._back_end = back_end
        # By id and not by weak reference: the garbage collector clears those before it calls a finalizer.
        self._living: dict[int, Followed] = {}
        self._followed: list[Followed] = []

    def install(self) -> None:
        before_freeing(self._observer, private.Variable, self._freeing)
        self._observer.wrap(private.Variable, "assign", self._assign)

    def named(self, variable: Any, meaning: Meaning) -> None:
        self._follow(variable).meaning = meaning

    def _follow(self, variable: Any) -> Followed:
        followed = self._living.get(id(variable))
        if followed is None:
            self._back_end()  # it must not first be made in a finalizer
            # Keras numbers its names through the whole process.
            path = re.sub(r"_[0-9]+(?=/|$)", "", variable.path)
            followed = self._living[id(variable)] = Followed(weakref.ref(variable), path)
            self._followed.append(followed)
        return followed

    def _assign(self, original: Callable[..., Any], variable: Any, value: Any) -> Any:
        result = original(variable, value)
        if self._recorder.scope.phase is None and not private.is_stateless():
            with self._observer.guard:
                shape = tuple(variable.shape)
                if shape and shape in self._recorder.weight_shapes.all:
                    self._follow(variable)
        return result

    def _freeing(self, variable: Any) -> None:
        followed = self._living.pop(id(variable), None)
        if followed and self._recorder.alive:
            self._read(followed, variable)

    def _read(self, followed: Followed, variable: Any) -> None:
        if _is_result(followed):
            reading = self._back_end().read_quietly(followed.path, variable)
            followed.reading = snapshot(self._recorder, reading) if reading else None
        followed.is_read = True

    def finish(self) -> None:
        models: dict[str, list[Reading]] = {}
        copies, unique = [], UniqueNames()
        for followed in filter(_is_result, self._followed):
            if (variable := followed.variable()) is not None:
                self._read(followed, variable)
            reading, meaning = followed.reading, followed.meaning
            if not followed.is_read:
                self._recorder.gaps.missing(Missing.FREED)
            elif reading and meaning and meaning.model:
                models.setdefault(meaning.model, []).append(_named(reading, meaning.name, meaning.holds))
            elif reading:
                copies.append(_named(reading, unique(followed.path), Holds.PARAMETER))
        for model, readings in sorted(models.items()):
            self._back_end().calls.look_at_end(model, sorted(readings, key=lambda reading: reading.slot.name))
        if copies:
            self._back_end().calls.look_at_copies(copies)


def _is_result(followed: Followed) -> bool:
    meaning = followed.meaning
    return meaning is None or bool(meaning.model and not meaning.stream)


def _named(reading: Reading, name: str, holds: Holds) -> Reading:
    return reading._replace(slot=reading.slot._replace(name=name, holds=holds))

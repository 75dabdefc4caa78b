"""The values with which Keras's variables end on JAX and PyTorch, including those that are freed before the exit."""

import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.compiled.variables import Meaning, UniqueNames
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.results.last_state import Followed, LastState, record_last_state
from bisect_repro.trace.events import Holds


@dataclass(eq=False, kw_only=True)
class Weight(Followed):
    path: str
    meaning: Meaning | None = None  # None for one that follows the weights and is never used, as an average does

    @property
    def is_result(self) -> bool:
        """Whether it belongs to a model or follows one, as opposed to an optimizer's state or a generator's."""
        return self.meaning is None or bool(self.meaning.model and not self.meaning.stream)


class FinalWeights:
    def __init__(self, observer: Observer, back_end: Callable[[], BackEnd]) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._back_end = back_end
        self._last_state = LastState(observer, self._read)
        self._weights: list[Weight] = []

    def install(self) -> None:
        self._last_state.watch(private.Variable)
        self._observer.wrap(private.Variable, "assign", self._assign)

    def named(self, variable: Any, meaning: Meaning) -> None:
        self._follow(variable).meaning = meaning

    def _follow(self, variable: Any) -> Weight:
        weight = self._last_state.find(variable)
        if weight is None:
            self._back_end()  # it must not first be made in a finalizer
            # Keras numbers its names through the whole process.
            path = re.sub(r"_[0-9]+(?=/|$)", "", variable.path)
            weight = self._last_state.follow(variable, Weight(weakref.ref(variable), path=path))
            self._weights.append(weight)
        return weight

    def _assign(self, original: Callable[..., Any], variable: Any, value: Any) -> Any:
        result = original(variable, value)
        if self._recorder.scope.phase is None and not private.is_stateless():
            with self._observer.guard:
                shape = tuple(variable.shape)
                if shape and shape in self._recorder.weight_shapes.all:
                    self._follow(variable)
        return result

    def _read(self, weight: Weight, variable: Any) -> list[Reading]:
        if not weight.is_result:
            return []
        reading = self._back_end().read_quietly(weight.path, variable)
        return [reading] if reading else []

    def finish(self) -> None:
        models: dict[str, list[Reading]] = {}
        copies, unique = [], UniqueNames()
        for weight in self._weights:
            if not weight.is_result:
                continue
            meaning = weight.meaning
            for reading in self._last_state.readings_of(weight) or ():
                if meaning and meaning.model:
                    models.setdefault(meaning.model, []).append(_named(reading, meaning.name, meaning.holds))
                else:
                    copies.append(_named(reading, unique(weight.path), Holds.PARAMETER))
        for model, readings in sorted(models.items()):
            record_last_state(self._recorder, model, sorted(readings, key=lambda reading: reading.slot.name))
        record_last_state(self._recorder, None, copies)


def _named(reading: Reading, name: str, holds: Holds) -> Reading:
    return reading._replace(slot=reading.slot._replace(name=name, holds=holds))

"""What the Keras hooks need from the library beneath Keras. This base serves a back end that has no adapter."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.names import Names
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.compiled.stateful_calls import StatefulCalls, hyperparameter_reading
from bisect_repro.recording.compiled.variables import record_entry
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.containers import ShowsResults, read_as_result
from bisect_repro.recording.objects.named import array_reading, leaves
from bisect_repro.trace.events import Holds, Phase, Role, Settings, Site


class BackEnd:
    looks_at_gradients = False  # as they are computed, so that the optimizer need not

    def __init__(self, observer: Observer, names: Names) -> None:
        self.observer = observer
        self.recorder = observer.recorder
        self.names = names
        self.guard = observer.guard
        self.calls = StatefulCalls(observer.context)

    def listening(self) -> bool:
        return True

    def is_tracing(self) -> bool:
        return False

    def trace_layer(self, layer: Any, mode: str | None, named: list[tuple[str, Any]], call: Callable[[], Any]) -> Any:
        """Run a layer's call of which no look can be taken now."""
        return call()

    def trace_phase(self, phase: Phase, call: Callable[[], Any]) -> Any:
        return call()

    def unheard(self, call: Callable[[], Any]) -> Any:
        """Run work that is recorded as a whole."""
        return call()

    def settings(self) -> Settings:
        return ()

    def is_tensor(self, value: Any) -> bool:
        return False

    def look(self, name: str, tensor: Any) -> Reading:
        adapter = next((adapter for adapter in self.observer.context.adapters if adapter.owns(tensor)), None)
        return adapter.reading(name, tensor) if adapter else array_reading(name, tensor)

    def look_inside(self, named: Iterable[tuple[str, Any]], role: Role = Role.OUTPUT) -> list[Reading]:
        def is_leaf(value: Any) -> bool:
            return self.is_tensor(value) or is_numbers(value)

        found = (leaf for name, value in named for leaf in leaves(value, name, is_leaf))
        readings = (self._enter(*leaf) if is_numbers(leaf[1]) else self.look(*leaf) for leaf in found)
        return [reading._replace(slot=reading.slot._replace(role=role)) for reading in readings]

    def _enter(self, name: str, array: Any) -> Reading:
        reading = array_reading(name, array)
        return reading._replace(source=record_entry(self.recorder, reading, self.observer.stack()))

    def held(self, variables: Iterable[Any]) -> list[Reading]:
        """Looks at the variables that have a value, under their names in the model."""
        readings = []
        for variable in variables:
            if (value := private.value_of(variable)) is not None:
                meaning = self.names.meaning_of(variable)
                reading = self.look(meaning.name, value)
                if meaning.holds is Holds.HYPERPARAMETER and reading.array:
                    readings.append(hyperparameter_reading(meaning.name, float(np.asarray(reading.array()))))
                else:
                    readings.append(reading._replace(slot=reading.slot._replace(holds=meaning.holds)))
        return readings

    def read_quietly(self, name: str, variable: Any) -> Reading | None:
        """Read a variable in any thread or finalizer, and record nothing."""
        value = private.value_of(variable)
        adapters = [adapter for adapter in self.observer.context.adapters if isinstance(adapter, ShowsResults)]
        owner = next((adapter for adapter in adapters if adapter.owns(value)), None)
        if owner:
            return read_as_result(owner, name, value)
        return array_reading(name, value) if is_numbers(value) else None

    def state_of(self, generator: Any) -> int | None:
        """A digest of a seed generator's state, or None if the back end is not about to draw for real."""
        return self.look("state", private.value_of(generator.state)).digest

    def drew(self, generator: Any, seed: Any, draw: Reading | None) -> None:
        """Note a draw from a seed generator.

        `seed` is what the generator gave. `draw` is None if that was not recorded.
        """

    def initialised(self, variable: Any, site: Site, draw: Reading) -> None:
        pass

    def follow_gradients(self, site: Site, index: int, outputs: Any) -> None:
        pass

    def watch_steps(self, model: Any, kind: str) -> None:
        """Called once a model has made its train, test or predict function."""

    def detach(self) -> None:
        pass


def is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMm"

"""Keras on TensorFlow. That adapter records the steps; this tells it where the layers are in what it records."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.names import Names
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.adapters.tensorflow import private as tensorflow_private
from bisect_repro.adapters.tensorflow import settings, tracing
from bisect_repro.adapters.tensorflow.adapter import FrameworkAdapter
from bisect_repro.adapters.tensorflow.tapes import named_in
from bisect_repro.adapters.tensorflow.tensors import examine, parts
from bisect_repro.adapters.tensorflow.variables import VariableCell
from bisect_repro.recording.compiled.stateful_calls import look_at
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Role, Settings, Site


class OnTensorFlow(BackEnd):
    looks_at_gradients = True

    def __init__(self, observer: Observer, names: Names) -> None:
        super().__init__(observer, names)
        self._adapter = next(each for each in observer.context.adapters if isinstance(each, FrameworkAdapter))
        self.guard, self.calls = self._adapter.observer.guard, self._adapter.observer.calls

    def listening(self) -> bool:
        return self._adapter.observer.listening()

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def trace_layer(self, layer: Any, mode: str | None, named: list[tuple[str, Any]], call: Callable[[], Any]) -> Any:
        graph = tensorflow_private.tracing_graph()
        if graph is None or private.is_rehearsal():
            return call()
        mode = mode or tracing.notes_of(graph).place.mode or "eval"
        with tracing.placed(graph, layer=weakref.ref(layer), mode=mode) as notes:
            notes.mode = notes.mode or mode
            result = call()
            with self.guard:
                self._mark(graph, layer, named, result)
        return result

    def _mark(self, graph: Any, layer: Any, named: list[tuple[str, Any]], result: Any) -> None:
        notes, stack = tracing.notes_of(graph), tracing.stack_within_trace(self.recorder.stacks)
        inputs = [tensor for name, value in named for tensor in named_in(graph, name, value)]
        outputs = named_in(graph, "output", result)
        mark = tracing.Mark(graph.version, Kind.LAYER, notes.place, stack, type(layer).__name__, outputs, inputs)
        notes.marks.append(mark)
        if self.recorder.options.inside:
            for name, tensor in parts("output", result):
                self._adapter.tapes.follow(name, tensor, graph, mark)

    def trace_phase(self, phase: Phase, call: Callable[[], Any]) -> Any:
        with tracing.placed(tensorflow_private.tracing_graph(), phase=phase):
            return call()

    def unheard(self, call: Callable[[], Any]) -> Any:
        return self._adapter.observer.unheard(call)

    def settings(self) -> Settings:
        self._adapter.observer.advise()
        return settings.kernel_settings()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tensorflow_private.EagerTensor)

    def look(self, name: str, tensor: Any) -> Reading:
        return self._adapter.tensors.look(name, tensor)

    def _cell(self, variable: Any) -> VariableCell | None:
        return self._adapter.variables.of_variable(variable)

    def held(self, variables: Iterable[Any]) -> list[Reading]:
        cells = list(filter(None, map(self._cell, variables)))
        for cell in cells:
            self._adapter.variables.name(cell)
        self._adapter.variables.freshen(cells)
        return list(map(look_at, cells))

    def state_of(self, generator: Any) -> int | None:
        cell = self._cell(generator.state)
        if cell is None:
            return None
        self._adapter.variables.name(cell)
        self._adapter.variables.refresh([cell])
        return cell.digest

    def drew(self, generator: Any, seed: Any, draw: Reading | None) -> None:
        if cell := self._cell(generator.state):
            cell.stale = True
        if draw:
            self._adapter.tensors.remember(seed, *examine(seed)[:2], draw.source, False)

    def initialised(self, variable: Any, site: Site, draw: Reading) -> None:
        cell = self._cell(variable)
        if cell and self._adapter.observer.tracks_ops:
            self._adapter.variables.refresh([cell])
            values = Reading(cell.form.slot(Role.OUTPUT, "output"), cell.digest, NO_EVENT)
            cell.source = self.recorder.emit(site._replace(settings=self.settings()), [draw, values])
            self._adapter.variables.publish([cell])

    def follow_gradients(self, site: Site, index: int, outputs: Any) -> None:
        for name, tensor in parts("output", outputs):
            self._adapter.tapes.follow(name, tensor, None, (site, index))

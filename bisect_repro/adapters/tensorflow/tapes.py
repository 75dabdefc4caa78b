"""Gradient tapes: the loss, the gradients of variables and of layers' outputs, and each backward op's forward op."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from bisect_repro.adapters.tensorflow import private, tracing
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.ops import Ops
from bisect_repro.adapters.tensorflow.tensors import Tensors, parts
from bisect_repro.adapters.tensorflow.tracing import Mark, Named
from bisect_repro.adapters.tensorflow.updates import Updates
from bisect_repro.adapters.tensorflow.variables import Variables
from bisect_repro.recording.compiled.variables import site_here
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Look, Phase, Site

_MAX_ACTIVATIONS = 4096
_MAX_FORWARD_OPS = 200_000


class Activation(NamedTuple):
    name: str
    tensor: Any
    graph: Any  # None in eager mode
    call: Any  # the layer's site and event, or its mark in the graph


def named_in(graph: Any, name: str, value: Any) -> Named:
    symbolic = (part for part in parts(name, value) if not isinstance(part[1], private.EagerTensor))
    return [(path, tensor.name) for path, tensor in symbolic if tensor.graph is graph]


class Tapes:
    def __init__(self, observer: Observer, tensors: Tensors, variables: Variables, ops: Ops, updates: Updates) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._tensors = tensors
        self._variables = variables
        self._ops = ops
        self._updates = updates
        self._activations: deque[Activation] = deque(maxlen=_MAX_ACTIVATIONS)
        # A tape hands a gradient function the very tuple of attributes that its forward op had, and nothing else of it.
        self._forward: dict[int, tuple[Any, Any]] = {}
        self._spent = False

    def install(self) -> None:
        self._observer.wrap(tf.GradientTape, "gradient", self._gradient, wakes=_work_of_gradient)
        self._observer.wrap(*private.RECORD_GRADIENT, self._record_gradient)
        self._ops.on_taped_op = lambda attributes, site, index: self._note_forward(attributes, (site, index))
        self._recorder.steps.on_begin.append(self.forget)
        private.use_gradient_function(self._observer.route(private.gradient_function, self._gradient_of_op))

    def remove(self) -> None:
        if not self._observer.board.members:
            private.use_gradient_function(private.gradient_function)
        self.forget()

    def forget(self) -> None:
        self._activations.clear()
        self._forward.clear()
        self._spent = False

    def follow(self, name: str, tensor: Any, graph: Any, call: Any) -> None:
        """Look at this tensor's gradient too. It becomes one more source, which adds no op to the backward pass."""
        if tensor.dtype.is_floating and private.is_on_tape([tensor]):
            if self._spent:
                self._activations.clear()
                self._spent = False
            self._activations.append(Activation(name, tensor, graph, call))

    def _note_forward(self, attributes: Any, forward: Any) -> None:
        if attributes:
            if len(self._forward) > _MAX_FORWARD_OPS:
                self._forward.clear()
            self._forward[id(attributes)] = attributes, forward

    def _record_gradient(
        self, original: Callable[..., None], op: str, inputs: Any, attributes: Any, outputs: Any
    ) -> None:
        original(op, inputs, attributes, outputs)
        with self._observer.guard:
            if self._recorder.options.inside and outputs and isinstance(outputs[0], private.SymbolicTensor):
                self._note_forward(attributes, outputs[0].op.name)

    def _gradient_of_op(self, original: Callable[..., Any], op: str, attributes: Any, *rest: Any) -> Any:
        forward = self._forward.get(id(attributes), (None, None))[1] if self._observer.listening() else None
        graph = private.tracing_graph()
        if graph is not None and isinstance(forward, str):
            with tracing.placed(graph, forward_op=forward):
                return original(op, attributes, *rest)
        if graph is not None or not isinstance(forward, tuple):
            return original(op, attributes, *rest)
        observer, recorder, (site, index) = self._observer, self._recorder, forward
        outer = recorder.scope, observer.stack_override, self._ops.link
        recorder.scope = Scope(Phase.BACKWARD, site.module, site.model)
        observer.stack_override, self._ops.link = site.stack, index
        try:
            return original(op, attributes, *rest)
        finally:
            recorder.scope, observer.stack_override, self._ops.link = outer

    def _gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        graph, recorder = private.tracing_graph(), self._recorder
        # With zeros asked for, a source that the target does not depend on would add an op.
        plain = len(args) < 2 and "unconnected_gradients" not in kwargs
        followed = [each for each in reversed(self._activations) if each.graph is graph] if plain else []
        self._spent = True

        def differentiate() -> Any:
            return original(tape, target, (sources, [each.tensor for each in followed]), *args, **kwargs)

        if graph is not None:
            self._mark_loss(graph, target)
            with tracing.placed(graph, phase=Phase.BACKWARD):
                result, of_layers = differentiate()
            self._mark_gradients(graph, sources, result, followed, of_layers)
            return result
        self._look_at_loss(target)
        outer, recorder.scope = recorder.scope, Scope(Phase.BACKWARD)
        try:
            result, of_layers = differentiate()
            self._look_at_gradients(sources, result, followed, of_layers)
        finally:
            recorder.scope = outer
        return result

    def _look_at_loss(self, target: Any) -> None:
        with self._observer.guard:
            self._updates.end_step()
            self._observer.advise()
            self._recorder.training.begin()
            if self._recorder.active and (loss := self._tensors.look_inside("loss", target)):
                site = site_here(self._recorder, Kind.LOSS, "loss", self._observer.stack())
                self._recorder.emit(site._replace(phase=Phase.FORWARD, derived=True), loss, keep=Keep.VALUES)

    def _look_at_gradients(self, sources: Any, result: Any, followed: list[Activation], of_layers: list[Any]) -> None:
        with self._observer.guard:
            found = [(self._variables.of_variable(source), gradient) for source, gradient in _paired(sources, result)]
            trained = [(cell, gradient) for cell, gradient in found if cell]
            for cell, _ in trained:
                self._variables.name(cell, trained=True)
            self._updates.took_gradient(cell for cell, _ in trained)
            if not self._recorder.active:
                return
            for each, gradient in zip(followed, of_layers, strict=True):
                layer, index = each.call
                self.look_at_layer_gradient(layer, index, self._tensors.look_inside(each.name, gradient))
            readings = [r for cell, gradient in trained for r in self._tensors.look_inside(cell.meaning.name, gradient)]
            self.look_at_variable_gradients(readings, trained[0][0].meaning.model if trained else None)

    def look_at_layer_gradient(self, layer: Site, index: int, readings: list[Reading]) -> None:
        if readings:
            self._recorder.emit(layer._replace(kind=Kind.GRADIENT, phase=Phase.BACKWARD), readings, index, Keep.VALUES)

    def look_at_variable_gradients(self, readings: list[Reading], model: str | None) -> None:
        if readings:
            site = Site(Kind.STATE, Look.GRADIENTS, Phase.BACKWARD, (), self._observer.stack(), None, model)
            held = [reading._replace(slot=reading.slot._replace(holds=Holds.GRADIENT)) for reading in readings]
            self._recorder.emit(site._replace(tags=self._observer.tags), held, NO_EVENT, Keep.VALUES)

    def _mark_loss(self, graph: Any, target: Any) -> None:
        with self._observer.guard:
            notes = tracing.notes_of(graph)
            stack = tracing.stack_within_trace(self._recorder.stacks)
            notes.marks.append(
                Mark(graph.version, Kind.LOSS, notes.place, stack, "loss", named_in(graph, "loss", target))
            )

    def _mark_gradients(
        self, graph: Any, sources: Any, result: Any, followed: list[Activation], of_layers: list[Any]
    ) -> None:
        with self._observer.guard:
            notes = tracing.notes_of(graph)
            for each, gradient in zip(followed, of_layers, strict=True):
                tensors = named_in(graph, each.name, gradient)
                notes.marks.append(Mark(graph.version, Kind.GRADIENT, each.call.place, (), "", tensors, of=each.call))
            variables = [
                (weakref.ref(handle), [(path[1:], name) for path, name in named_in(graph, "_", gradient)])
                for source, gradient in _paired(sources, result)
                if isinstance(handle := private.handle_of(private.value_of(source)), private.EagerTensor)
            ]
            stack = tracing.stack_within_trace(self._recorder.stacks)
            notes.marks.append(Mark(graph.version, Kind.STATE, notes.place, stack, variables=variables))


def _work_of_gradient(*_: Any) -> Work | None:
    """A distribution strategy traces in threads of its own, and then runs the function in ours."""
    return Work.RUNS if tf.executing_eagerly() else None


def _paired(sources: Any, gradients: Any) -> list[tuple[Any, Any]]:
    pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
    return [(source, gradient) for source, gradient in pairs if gradient is not None]

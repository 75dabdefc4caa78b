"""Layer calls that run at once, as in an eager loop: their paths, activations and activation gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras

from bisect_repro.adapters.keras import paths, private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.names import Names
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.compiled.variables import site_here
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import Kind, Phase, Role, Settings, Site
from bisect_repro.trace.facts import Fact, Mode

Named = list[tuple[str, Any]]


class Entered(NamedTuple):
    site: Site | None  # None if the layer's boundary is not recorded
    inputs: list[Reading]


class Layers:
    def __init__(self, observer: Observer, names: Names, back_end: Callable[[], BackEnd]) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._names = names
        self._back_end = back_end

    def install(self) -> None:
        self._observer.wrap(keras.layers.Layer, "__call__", self._call, wakes=self._work_of_call)

    def _work_of_call(self, layer: Any, *_: Any) -> Work | None:
        """Preprocessing layers, which a data pipeline runs in its threads, have nothing to train."""
        if private.is_rehearsal() or self._back_end().is_tracing():
            return None
        return Work.RUNS if any(trainable for _, trainable in private.own_variables(layer)) else None

    def _call(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        back_end, recorder, call = self._back_end(), self._recorder, partial(original, layer, *args, **kwargs)
        if not back_end.listening():
            return call()
        named = [*((f"input.{position}", value) for position, value in enumerate(args)), *sorted(kwargs.items())]
        training = kwargs.get("training")
        mode = (Mode.TRAIN if training else Mode.EVAL) if isinstance(training, bool) else None
        outer = recorder.scope
        if back_end.is_tracing() or not self._is_real(layer, args, outer):
            return back_end.trace_layer(layer, mode, named, call)
        entered = None
        try:
            with back_end.guard:
                entered = self._enter(back_end, layer, mode, named)
            result = call()
            if entered and entered.site and recorder.active:
                with back_end.guard:
                    self._leave(back_end, entered.site, entered.inputs, result)
        finally:
            recorder.scope = outer
        if outer.phase is None:
            back_end.guard.repeat(recorder.steps.model_call_finished)
        return result

    def _is_real(self, layer: Any, args: tuple[Any, ...], outer: Scope) -> bool:
        """A layer with no weights that is called on its own, such as an augmentation, is no model."""
        if private.is_rehearsal() or any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(args)):
            return False
        if outer.module is not None or self._names.is_placed(layer):
            return True
        return isinstance(layer, keras.Model) or bool(layer.weights)

    def _enter(self, back_end: BackEnd, layer: Any, mode: str | None, named: Named) -> Entered:
        """Make the layer the current scope, and read its inputs if its boundary is to be recorded."""
        recorder = self._recorder
        outer = recorder.scope
        place = self._names.place_of(layer)
        recomputed = outer.phase is Phase.BACKWARD  # rematerialisation runs the forward pass again
        outermost = outer.module is None and not recomputed
        if outermost:
            self._observer.advise()
            recorder.training.begin()
        phase = Phase.BACKWARD if recomputed else Phase.FORWARD
        recorder.scope = Scope(phase, place.path, place.model, _mode_settings(mode, outer))
        if recomputed or not recorder.active:
            return Entered(None, [])
        if not (outermost or self._records_inner_layer(outer)):
            return Entered(None, [])
        site = site_here(recorder, Kind.LAYER, type(layer).__name__, self._observer.stack())
        inputs = back_end.look_inside(named)
        if outermost:
            self._observer.context.generators.poll(site.stack)
            back_end.calls.look_at_model(place.model, back_end.held(self._state_of(layer)), site.stack)
        if outermost and inputs:
            recorder.emit(site._replace(kind=Kind.INPUT, op="model input", settings=()), inputs, keep=Keep.BATCH)
        inputs = [reading._replace(slot=reading.slot._replace(role=Role.INPUT)) for reading in inputs]
        return Entered(site._replace(settings=site.settings + back_end.settings(), derived=True), inputs)

    def _records_inner_layer(self, outer: Scope) -> bool:
        """Whether the layer that has just been entered from `outer` is one of those that the user chose."""
        scope, options = self._recorder.scope, self._recorder.options
        if (outer.module, outer.model) == (scope.module, scope.model):
            # A Sequential passes its input on to a functional model of the same layers.
            return False
        return options.level != "steps" and options.wants_layer(scope.module or "")

    def _state_of(self, model: Any) -> list[Any]:
        """A model's weights and recurrent states, without the states of its generators."""
        variables = [weight for weight in model.weights if not self._names.meaning_of(weight).stream]
        for layer in paths.family(model):
            variables += private.recurrent_state(layer)
        return variables

    def _leave(self, back_end: BackEnd, site: Site, inputs: list[Reading], result: Any) -> None:
        index = self._recorder.emit(site, [*inputs, *back_end.look_inside([("output", result)])], keep=Keep.VALUES)
        if self._recorder.options.level != "steps":
            back_end.follow_gradients(site, index, result)


def _mode_settings(mode: str | None, outer: Scope) -> Settings:
    """A layer that is not told whether it trains follows the one that calls it, and evaluates by default."""
    if mode:
        return ((Fact.MODE, mode),)
    return outer.settings or ((Fact.MODE, Mode.EVAL),)

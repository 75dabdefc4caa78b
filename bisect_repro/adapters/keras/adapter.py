"""Attaches the Keras hooks to a recording, and takes them off again."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import keras

from bisect_repro.adapters.keras import paths, private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.census import Census
from bisect_repro.adapters.keras.final_weights import FinalWeights
from bisect_repro.adapters.keras.layers import Layers
from bisect_repro.adapters.keras.names import Names
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.adapters.keras.optimizers import Optimizers
from bisect_repro.adapters.keras.seeds import Seeds
from bisect_repro.adapters.registry import ADAPTERS
from bisect_repro.errors import UsageError
from bisect_repro.recording.compiled.variables import Meaning
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.hooking.switchboard import builds_a_model, runs_a_model
from bisect_repro.recording.objects.inert import ByIdentity, is_a
from bisect_repro.recording.objects.walking import Parts
from bisect_repro.recording.results.weight_shapes import Shape
from bisect_repro.trace.events import Holds, Stack

_BACK_ENDS = {"tensorflow": "OnTensorFlow", "jax": "OnJax", "torch": "OnTorch"}


class FrameworkAdapter:
    def __init__(self, context: Context) -> None:
        observer = self._observer = Observer(context)
        self._census = Census(self._found_older, complete=context.from_start)
        # Made at first use: Keras and TensorFlow import each other, so either may be unfinished when this is built.
        self._back_end = cache(self._make_back_end)
        seeds = Seeds(observer, self._back_end, self._census.add)
        self._lines: ByIdentity[Stack] = ByIdentity()
        self._names = Names(self._census, seeds.stream_of)
        self._final_weights = FinalWeights(observer, self._back_end)
        self._parts = (
            seeds,
            Layers(observer, self._names, self._back_end),
            Optimizers(observer, self._names, self._back_end),
        )

    def _make_back_end(self) -> BackEnd:
        observer, name = self._observer, keras.config.backend()
        if name in _BACK_ENDS and _is_attached(name, observer.context):
            with observer.guard:
                kind: type[BackEnd] = getattr(import_module(f"{__package__}.on_{name}"), _BACK_ENDS[name])
                return kind(observer, self._names)
        observer.recorder.gaps.blind_spot(f"Keras ran on {name}, whose ops and compiled steps were not observed.")
        return BackEnd(observer, self._names)

    def attach(self) -> None:
        observer = self._observer
        observer.wrap(keras.layers.Layer, "__init__", self._construct, wakes=builds_a_model)
        observer.wrap(private.Optimizer, "__init__", self._construct, wakes=builds_a_model)
        for part in self._parts:
            part.install()
        if keras.config.backend() != "tensorflow":  # whose own adapter takes the last look
            self._final_weights.install()
            self._names.on_named = self._final_weights.named
        for kind in ("train", "test", "predict"):
            observer.wrap(keras.Model, f"make_{kind}_function", partial(self._make_function, kind), wakes=runs_a_model)

    def _found_older(self, thing: Any) -> None:
        """A window of steps needs the right clock before the first update."""
        if isinstance(thing, private.Optimizer) and self._observer.recorder.options.steps:
            self._observer.recorder.steps.optimizer_found()

    def _construct(self, original: Callable[..., None], thing: Any, /, *args: Any, **kwargs: Any) -> None:
        original(thing, *args, **kwargs)
        with self._observer.guard:
            self._census.add(thing)
            self._lines.set(thing, _line_that_makes(self._observer.stack()))
            if isinstance(thing, private.Optimizer):
                self._observer.recorder.steps.optimizer_found()

    def _make_function(self, kind: str, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        if keras.config.backend() == "jax":
            with self._observer.guard:
                self._back_end().watch_steps(model, kind)
        return result

    def meaning_of(self, variable: Any) -> Meaning | None:
        """Of a TensorFlow variable, if a Keras variable wraps it."""
        return self._names.meaning_of_value(variable)

    def scope_of(self, layer: Any) -> Scope:
        place = self._names.place_of(layer)
        return Scope(None, place.path, place.model)

    def line_of(self, layer: Any) -> Stack:
        return self._lines.get(layer) or ()

    def owns(self, value: Any) -> bool:
        return is_a(value, private.Variable)

    def reading(self, name: str, tensor: Any) -> Reading:
        with self._back_end().guard:
            for held in self._back_end().held([tensor]):
                return held._replace(slot=held.slot._replace(name=name, holds=Holds.NOTHING))
        raise UsageError(f"Cannot record {name!r}: the variable has no value at this moment.")

    def result_reading(self, name: str, tensor: Any) -> Reading | None:
        return self._back_end().read_quietly(name, tensor)

    def parts_of(self, value: Any) -> Parts | None:
        if is_a(value, keras.layers.Layer):
            return _weights_by_path(value)
        return enumerate(value.variables) if is_a(value, private.Optimizer) else None

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        """Variables have a last look of their own."""
        return None

    def name_model(self, model: Any) -> bool:
        if isinstance(model, keras.layers.Layer):
            self._census.complete()
            self._names.register(model)
        return isinstance(model, keras.layers.Layer)

    def finish(self) -> None:
        if self._observer.listening():
            with self._observer.guard:
                self._final_weights.finish()

    def detach(self) -> None:
        self._observer.remove()
        if self._back_end.cache_info().currsize:
            self._back_end().detach()


def _weights_by_path(model: Any) -> Iterator[tuple[str, Any]]:
    for path, layer in paths.layer_paths(model):
        for position, (variable, _) in enumerate(private.own_variables(layer)):
            name = f"variable {position}" if variable.name.startswith("variable") else variable.name
            yield paths.join(path, name), variable


def _is_attached(framework: str, context: Context) -> bool:
    package = f"bisect_repro.adapters.{ADAPTERS[framework]}."
    return any(type(adapter).__module__.startswith(package) for adapter in context.adapters)


def _line_that_makes(stack: Stack) -> Stack:
    """A layer of the user's own passes through its `super().__init__()`, which says nothing of where it is used."""
    return tuple(frame for frame in stack if "__init__(" not in frame.source)[:1]

"""The state in which each trained NNX model ends. Its variables can be given other arrays with no op to show it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from bisect_repro.adapters.jax.arrays import is_array
from bisect_repro.adapters.jax.flax_models import variables_of
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.recording.compiled.variables import UniqueNames
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.results.last_state import Followed, LastState, record_last_state
from bisect_repro.trace.events import Holds, Role

_MAX_MODELS = 64


@dataclass(eq=False, kw_only=True)
class TrainedModel(Followed):
    label: str


class TrainedModels:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._kind: type | None = None
        self._labels = UniqueNames()
        self._last_state = LastState(observer, self._read)
        self._models: list[TrainedModel] = []

    def install(self) -> None:
        self._observer.context.imports.when_imported("flax.nnx", self._watch)

    def _watch(self, nnx: ModuleType) -> None:
        self._kind = nnx.Module
        self._last_state.watch(nnx.Module)
        self._observer.wrap(nnx.Optimizer, "update", self._update)

    def _update(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._observer.eager_place(None):  # under `jit`, the model is a copy that holds tracers
            with self._observer.guard:
                self.follow(args[:1])
        return original(optimizer, *args, **kwargs)

    def follow(self, objects: Iterable[Any]) -> None:
        """Note the models among the objects that are being trained."""
        if self._kind is None:
            return
        for model in objects:
            is_new = isinstance(model, self._kind) and self._last_state.find(model) is None
            if is_new and len(self._models) < _MAX_MODELS:
                trained = TrainedModel(weakref.ref(model), label=self._labels(type(model).__name__))
                self._models.append(self._last_state.follow(model, trained))

    def _read(self, _: TrainedModel, model: Any) -> Iterator[Reading]:
        for name, array, holds in variables_of(model):
            if holds in (Holds.PARAMETER, Holds.BUFFER) and is_array(array):
                yield Value(name, self._observer.on_host(array), array, holds).reading(Role.OUTPUT)

    def finish(self) -> None:
        for model in self._models:
            readings = self._last_state.readings_of(model)
            record_last_state(self._observer.recorder, model.label, readings or ())

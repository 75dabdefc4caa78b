"""The state in which each trained NNX model ends. Its variables can be given other arrays with no op to show it."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from bisect_repro.adapters.jax.arrays import is_array
from bisect_repro.adapters.jax.flax_models import variables_of
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.recording.finalizers import before_freeing
from bisect_repro.recording.recorder import Reading
from bisect_repro.recording.snapshots import snapshot
from bisect_repro.recording.values import Keep
from bisect_repro.recording.variables import UniqueNames
from bisect_repro.trace.events import Holds, Kind, Look, Missing, Role, Site

_MAX_MODELS = 64


@dataclass(eq=False)
class Followed:
    model: "weakref.ref[Any]"
    label: str
    readings: list[Reading] | None = None


class LastState:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._kind: type | None = None
        self._labels = UniqueNames()
        # By id and not by weak reference: the garbage collector clears those before it calls a finalizer.
        self._living: dict[int, Followed] = {}
        self._followed: list[Followed] = []

    def install(self) -> None:
        self._observer.context.imports.when_imported("flax.nnx", self._watch)

    def _watch(self, nnx: ModuleType) -> None:
        self._kind = nnx.Module
        before_freeing(self._observer, nnx.Module, self._freeing)
        self._observer.wrap(nnx.Optimizer, "update", self._update)

    def _update(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._observer.eager_place(None):  # under `jit`, the model is a copy that holds tracers
            with self._observer.guard:
                self.follow(args[:1])
        return original(optimizer, *args, **kwargs)

    def follow(self, objects: Iterable[Any]) -> None:
        """Note the models among the objects that are being trained."""
        for model in objects:
            is_new = self._kind is not None and isinstance(model, self._kind) and id(model) not in self._living
            if is_new and len(self._followed) < _MAX_MODELS:
                self._followed.append(Followed(weakref.ref(model), self._labels(type(model).__name__)))
                self._living[id(model)] = self._followed[-1]

    def _freeing(self, model: Any) -> None:
        followed = self._living.pop(id(model), None)
        if followed and self._recorder.alive:
            followed.readings = self._read(model)

    def _read(self, model: Any) -> list[Reading]:
        readings = []
        for name, array, holds in variables_of(model):
            if holds in (Holds.PARAMETER, Holds.BUFFER) and is_array(array):
                value = Value(name, self._observer.on_host(array), array, holds)
                readings.append(snapshot(self._recorder, value.reading(Role.OUTPUT)))
        return readings

    def finish(self) -> None:
        for followed in self._followed:
            model = followed.model()
            readings = followed.readings if model is None else self._read(model)
            if readings is None:
                self._recorder.gaps.missing(Missing.FREED)
            elif readings:
                site = Site(Kind.STATE, Look.FINAL, self._recorder.phase, model=followed.label)
                self._recorder.emit(site, readings, keep=Keep.SKETCH)

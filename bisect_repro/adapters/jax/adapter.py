"""Attaches the JAX hooks to a recording, and takes them off again."""

import sys
from typing import Any

import jax

from bisect_repro.adapters.jax import private
from bisect_repro.adapters.jax.arrays import examine, is_array
from bisect_repro.adapters.jax.dispatch import Dispatch
from bisect_repro.adapters.jax.eager import EagerHooks
from bisect_repro.adapters.jax.flax_models import FlaxModels
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.adapters.jax.ops import Ops
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.roles import dotted
from bisect_repro.adapters.jax.trained_models import TrainedModels
from bisect_repro.adapters.jax.training import Training
from bisect_repro.errors import UsageError
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.walking import Parts
from bisect_repro.recording.results.weight_shapes import Shape
from bisect_repro.trace.events import Role


class FrameworkAdapter:
    def __init__(self, context: Context) -> None:
        private.check()
        self._observer = Observer(context)
        self.queue = self._observer.queue
        self._training = Training(self._observer)
        self._ops = Ops(self._observer)
        self._trained_models = TrainedModels(self._observer)
        self._training.on_trained_objects = self._trained_models.follow

    def attach(self) -> None:
        observer = self._observer
        observer.stacks.library_folders.append(private.FOLDER)
        dispatch = Dispatch(observer, self._training, self._ops)
        dispatch.install()
        EagerHooks(observer, self._training, dispatch).install()
        FlaxModels(observer, self._training, self._ops).install()
        self._trained_models.install()

    def owns(self, value: Any) -> bool:
        return is_array(value) or private.is_tracer(value)

    def reading(self, name: str, tensor: Any) -> Reading:
        if private.is_tracer(tensor):
            raise UsageError(
                f"Cannot record {name!r} inside jit, grad or vmap, where it has no values yet. "
                "Return it from the function, and record it outside."
            )
        observer = self._observer
        observer.advise()
        value = Value(name, observer.known(tensor) or examine(tensor, observer.queue), tensor)
        if observer.recorder.active and observer.listening():
            with observer.guard:
                self._ops.note_crossings([value], Place())
        return value.reading(Role.OUTPUT, observer.queue)

    def result_reading(self, name: str, tensor: Any) -> Reading | None:
        if private.is_tracer(tensor):
            return None
        return Value(name, self._observer.on_host(tensor), tensor).reading(Role.OUTPUT)

    def parts_of(self, value: Any) -> Parts | None:
        """The leaves of a tree whose class is registered with JAX, such as a train state or an NNX module."""
        if isinstance(value, dict | list | tuple):
            return None
        try:
            leaves = jax.tree.leaves_with_path(value)
        except Exception:  # its class cannot flatten it at this moment
            return None
        if len(leaves) == 1 and leaves[0][1] is value:
            return None
        return [(dotted(jax.tree_util.keystr(path)), leaf) for path, leaf in leaves]

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        seen = self._observer.known(tensor)
        return None if seen and not seen.derived else tuple(tensor.shape)

    def name_model(self, model: Any) -> bool:
        """Flax's layers are named from the outermost module that is called, so there is nothing to keep."""
        packages = (sys.modules.get(name) for name in ("flax.linen", "flax.nnx"))
        return any(isinstance(model, package.Module) for package in packages if package)

    def finish(self) -> None:
        with self._observer.guard:
            self._training.finish()
            self._trained_models.finish()

    def detach(self) -> None:
        self._observer.remove()
        self._training.forget()
        if private.is_native(private.Jitted.__call__):  # unless an outer capture still needs it off
            private.set_vectorcall(private.Jitted, True)

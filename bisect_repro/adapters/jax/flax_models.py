"""Flax's models: names for NNX's layers and variables, and looks around a model that is called outside `jit`."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

import jax

from bisect_repro.adapters.jax import private
from bisect_repro.adapters.jax.observer import Observer
from bisect_repro.adapters.jax.ops import Ops
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.roles import Known
from bisect_repro.adapters.jax.training import Named, Training, named_leaves
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.switchboard import Wakes, builds_a_model, runs_a_model
from bisect_repro.trace.events import Holds, Kind, Phase, Settings

_FRAMES_SEARCHED = 4  # between `nnx.jit`'s caller and the jitted function


class _Calls(threading.local):
    """The NNX modules that are being called in one thread."""

    def __init__(self) -> None:
        self.paths: dict[int, tuple[str, ...]] = {}
        self.open: list[tuple[str, ...]] = []


class FlaxModels:
    def __init__(self, observer: Observer, training: Training, ops: Ops) -> None:
        self._observer = observer
        self._training = training
        self._ops = ops
        self._calls = _Calls()

    def install(self) -> None:
        for name, watch in (("flax.linen", self._watch_linen), ("flax.nnx", self._watch_nnx)):
            self._observer.context.imports.when_imported(name, functools.partial(self._try_to_watch, watch))

    def _try_to_watch(self, watch: Callable[[ModuleType], None], package: ModuleType) -> None:
        try:
            watch(package)
        except (AttributeError, KeyError) as error:
            text = f"This version of {package.__name__} is not supported ({error!r}), so layers may go unnamed."
            self._observer.recorder.gaps.blind_spot(text)

    def _wrap(self, owner: type, name: str, hook: Callable[..., Any], wakes: Wakes) -> None:
        def hooked(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return hook(functools.partial(original, *args, **kwargs), args[0], args[1:])

        self._observer.intercept(owner, name, hooked, wakes=wakes)

    def _watch_linen(self, linen: ModuleType) -> None:
        self._wrap(linen.Module, "init_with_output", self._initialise, builds_a_model)
        self._wrap(linen.Module, "apply", self._apply, runs_a_model)

    def _initialise(self, call: Callable[[], Any], module: Any, args: tuple[Any, ...]) -> Any:
        observer = self._observer
        before, observer.initialising = observer.initialising, True
        try:
            return call()
        finally:
            observer.initialising = before

    def _apply(self, call: Callable[[], Any], module: Any, args: tuple[Any, ...]) -> Any:
        def parameters() -> Named:
            return named_leaves(args[0].get("params", {}), "params") if args and hasattr(args[0], "get") else []

        return self._model_call(call, module, parameters, args[1:])

    def _watch_nnx(self, nnx: ModuleType) -> None:
        """NNX opens no scopes of its own. A scope is only a label, and does not change what is compiled."""
        in_all_threads: list[FlaxModels] = self._observer.context.shared.get(FlaxModels, list)
        in_all_threads.append(self)
        own = vars(nnx.Module).get("__init_subclass__")

        def new_class(kind: Any, /, **kwargs: Any) -> None:
            (own.__get__(None, kind) if own else super(nnx.Module, kind).__init_subclass__)(**kwargs)
            for each in in_all_threads:
                each._watch_class(kind)

        if len(in_all_threads) == 1:
            self._observer.patches.replace(nnx.Module, "__init_subclass__", classmethod(new_class))
        for kind in set(_subclasses(nnx.Module)):
            self._watch_class(kind)

    def _watch_class(self, kind: type) -> None:
        if inspect.isfunction(vars(kind).get("__call__")):
            self._wrap(kind, "__call__", self._call_layer, runs_a_model)

    def _call_layer(self, call: Callable[[], Any], module: Any, args: tuple[Any, ...]) -> Any:
        calls = self._calls
        if calls.open:
            here = calls.open[-1]
            if id(module) not in calls.paths:  # a copy that a transformation made
                self._learn_paths(module, (*here, type(module).__name__))
            path = calls.paths.get(id(module), here)
            return self._scoped(call, path, path[len(here) :] if path[: len(here)] == here else path[-1:])
        root = _owner_of(module, sys._getframe(3))
        calls.paths.clear()
        self._learn_paths(root, ())
        path = calls.paths.get(id(module), ())
        label = type(root).__name__
        scoped = functools.partial(self._scoped, call, path, (label[:1].upper() + label[1:], *path))
        return self._model_call(scoped, root, lambda: _parameters(root), args) if root is module else scoped()

    def _learn_paths(self, root: Any, prefix: tuple[str, ...]) -> None:
        nnx = sys.modules["flax.nnx"]
        try:
            self._calls.paths |= {id(node): (*prefix, *map(str, path)) for path, node in private.modules_in(nnx, root)}
        except Exception:  # it is still being built, or holds something that NNX cannot walk
            self._calls.paths[id(root)] = prefix

    def _scoped(self, call: Callable[[], Any], path: tuple[str, ...], names: Sequence[str]) -> Any:
        if names:
            with jax.named_scope(names[0]):
                return self._scoped(call, path, names[1:])
        self._calls.open.append(path)
        try:
            return call()
        finally:
            self._calls.open.pop()

    def _model_call(self, call: Callable[[], Any], model: Any, parameters: Callable[[], Named], args: Any) -> Any:
        observer, training = self._observer, self._training
        place = observer.eager_place(sys._getframe())
        if place is None or place.scopes or place.phase is not None:
            return call()
        with observer.guard:
            observer.recorder.training.begin()
            if observer.recorder.active:
                training.look_at_model(training.values(parameters(), place, Holds.PARAMETER), place, type(model))
                batch = training.values(named_leaves(args, "input"), place)
                training.look(Kind.INPUT, type(model).__name__, batch, place, Keep.BATCH)
        result = call()
        with observer.guard:
            if observer.recorder.active:
                self._look_at_output(result, model, place)
        training.model_called()
        return result

    def _look_at_output(self, result: Any, model: Any, place: Place) -> None:
        outputs = self._training.values(named_leaves(result, "output"), place)
        if self._observer.tracks_layers:
            self._ops.note_crossings(outputs, place)
        else:
            forward = place._replace(phase=Phase.FORWARD)
            self._training.look(Kind.LAYER, type(model).__name__, outputs, forward, Keep.VALUES)


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _owner_of(module: Any, caller: FrameType | None) -> Any:
    """A model may be entered through another method than `__call__`, such as `model.encode(x)`."""
    nnx, owner = sys.modules["flax.nnx"], module
    while caller and caller.f_code.co_argcount and caller.f_code.co_varnames[0] == "self":
        candidate = caller.f_locals.get("self")
        if not isinstance(candidate, nnx.Module) or caller.f_code.co_name == "__init__":
            break
        owner, caller = candidate, caller.f_back
    return owner


def variables_of(node: Any) -> Iterator[tuple[str, Any, Holds]]:
    nnx = sys.modules["flax.nnx"]
    sorts = {nnx.Param: Holds.PARAMETER, nnx.RngState: Holds.KEY, nnx.OptState: Holds.OPTIMIZER}
    for path, variable in nnx.iter_graph(node):
        if isinstance(variable, nnx.Variable):
            holds = next((holds for kind, holds in sorts.items() if isinstance(variable, kind)), Holds.BUFFER)
            for leaf in jax.tree.leaves(variable):
                yield ".".join(map(str, path)), leaf, holds


def _parameters(model: Any) -> Named:
    return [(name, leaf) for name, leaf, holds in variables_of(model) if holds is Holds.PARAMETER]


def objects_given(frame: FrameType | None, arguments: Any) -> list[Any]:
    """NNX's modules and optimizers in a jitted call. `nnx.jit` passes on bare arrays, but its frame still has them."""
    kind = getattr(sys.modules.get("flax.nnx"), "Pytree", None)
    if kind is None:
        return []
    given = [arguments]
    for _ in range(_FRAMES_SEARCHED):
        if frame is None or not frame.f_globals.get("__name__", "").startswith("flax.nnx"):
            break
        given += [frame.f_locals.get("args"), frame.f_locals.get("kwargs")]
        frame = frame.f_back
    leaves = jax.tree.leaves(given, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def known_arguments(objects: Sequence[Any], leaves: Sequence[Any]) -> dict[int, Known]:
    found: dict[int, Known] = {}
    for node in objects:
        for name, leaf, holds in variables_of(node):
            found.setdefault(id(leaf), Known(name, holds))
    return {position: found[id(leaf)] for position, leaf in enumerate(leaves) if id(leaf) in found}


def modes(objects: Sequence[Any]) -> Settings:
    """What `model.train()` and `model.eval()` set, which is as good as a static argument."""
    found = {
        ".".join([*map(str, path), name]): str(vars(module)[name])
        for node in objects
        for path, module in private.modules_in(sys.modules["flax.nnx"], node)
        for name in ("deterministic", "use_running_average")
        if isinstance(vars(module).get(name), bool)
    }
    return tuple(found.items())

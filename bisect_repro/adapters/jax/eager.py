"""Hooks for what a script does outside `jit`: seeding a key, taking a gradient, applying an update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from bisect_repro.adapters.jax import catalog, private
from bisect_repro.adapters.jax.dispatch import Dispatch
from bisect_repro.adapters.jax.observer import Observer
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.training import Named, Training, named_leaves
from bisect_repro.recording.chance.draws import Seed
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.hooks import caller_of_hook
from bisect_repro.recording.hooking.switchboard import builds_a_model, runs_a_model
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Seeding


class EagerHooks:
    def __init__(self, observer: Observer, training: Training, dispatch: Dispatch) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._training = training
        self._dispatch = dispatch

    def install(self) -> None:
        self._observer.intercept(*private.SEEDING, self._seed, wakes=builds_a_model)
        self._observer.intercept(*private.PULLBACK, self._differentiate, wakes=runs_a_model)
        self._observer.context.imports.when_imported("optax", self._watch_optax)

    def _watch_optax(self, optax: ModuleType) -> None:
        self._observer.intercept(optax, "apply_updates", self._apply_updates)

    def _seed(self, original: Callable[..., Any], seeds: Any, *args: Any, **kwargs: Any) -> Any:
        """One op with the seed as its argument, in place of several that convert and rearrange it."""
        watch, frame = self._observer.context.generators, caller_of_hook()
        if watch.pinned_lines and not getattr(seeds, "shape", ()):
            pinned = watch.pinned(Seed(Seeding.SEEDED, watch.stacks.at(frame).frames), lambda _: None)
            seeds = seeds if pinned.value is None else pinned.value
        call, place = partial(original, seeds, *args, **kwargs), self._observer.eager_place(frame)
        return self._dispatch.op(catalog.SEEDING, call, place, [seeds], name_of=lambda _: "seed") if place else call()

    def _differentiate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frame = caller_of_hook()
        place = frame.f_code.co_name == private.GRADIENT_FUNCTION and self._observer.eager_place(frame)
        if not place:
            return original(*args, **kwargs)
        training, parameters, place = self._training, [], place._replace(phase=Phase.FORWARD)
        with self._observer.guard:
            parameters = _named(args[1:])
            self._recorder.training.begin()
            if self._recorder.active:
                state = training.values(parameters, place._replace(phase=None), Holds.PARAMETER)
                training.look_at_model(state, place, tuple(name for name, _ in parameters))
        with self._differentiating():
            loss, pullback, *extra = original(*args, **kwargs)
        self._look(Kind.LOSS, "loss", lambda: [("loss", loss)], place)
        return loss, partial(self._pull_back, pullback, parameters, place), *extra

    def _pull_back(self, pullback: Callable[..., Any], parameters: Named, place: Place, cotangent: Any) -> Any:
        with self._differentiating():
            gradients = pullback(cotangent)
        backward = place._replace(phase=Phase.BACKWARD)
        self._look(Kind.STATE, Look.GRADIENTS, partial(_named, gradients), backward, Holds.GRADIENT)
        self._training.gradients_computed(parameters)
        return gradients

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        self._training.differentiating = True
        try:
            yield
        finally:
            self._training.differentiating = False

    def _look(self, kind: Kind, op: str, named: Callable[[], Named], at: Place, holds: Holds = Holds.NOTHING) -> None:
        with self._observer.guard:
            if self._recorder.active:
                self._training.look(kind, op, self._training.values(named(), at, holds), at, Keep.VALUES)

    def _apply_updates(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        place = self._observer.eager_place(caller_of_hook())
        if place:
            self._training.update_began()
        parameters = original(*args, **kwargs)
        if place:
            self._training.updated(named_leaves(parameters, "params"), place)
        return parameters


def _named(arguments: tuple[Any, ...]) -> Named:
    return named_leaves(arguments[0] if len(arguments) == 1 else arguments, "params")

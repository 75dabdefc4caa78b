"""Updates that run at once, which mark the steps, with the gradients, state and hyperparameters that go into each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.names import Names
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Site


class Optimizers:
    def __init__(self, observer: Observer, names: Names, back_end: Callable[[], BackEnd]) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._names = names
        self._back_end = back_end

    def install(self) -> None:
        exported = (kind for kind in vars(keras.optimizers).values() if isinstance(kind, type))
        for kind in (private.Optimizer, *(kind for kind in exported if "apply" in vars(kind))):
            self._observer.wrap(kind, "apply", self._apply)

    def _apply(
        self, original: Callable[..., None], optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> None:
        back_end, recorder = self._back_end(), self._recorder
        variables = None if trainable_variables is None else list(trainable_variables)
        call = partial(original, optimizer, grads, variables)
        if not back_end.listening() or private.is_rehearsal() or recorder.scope.phase is Phase.OPTIMIZER:
            return call()
        if back_end.is_tracing():
            back_end.trace_phase(Phase.OPTIMIZER, call)
            return None
        variables = private.trained_by(optimizer) if variables is None else variables
        outer, recorder.scope = recorder.scope, Scope(Phase.OPTIMIZER)
        try:
            with back_end.guard:
                self._observer.advise()
                recorder.steps.optimizer_found()
                recorder.training.begin()
                if recorder.active:
                    self._look_before(back_end, optimizer, grads, variables)
            call()
            with back_end.guard:
                if recorder.active:
                    back_end.calls.look_at_update(
                        back_end.held(variables), self._observer.stack(), self._model(variables)
                    )
        finally:
            recorder.scope = outer
        back_end.guard.repeat(recorder.steps.update_finished)
        return None

    def _model(self, variables: list[Any]) -> str | None:
        ours = variables and isinstance(variables[0], private.Variable)
        return self._names.meaning_of(variables[0]).model if ours else None

    def _look_before(self, back_end: BackEnd, optimizer: Any, gradients: Any, variables: list[Any]) -> None:
        stack, model = self._observer.stack(), self._model(variables)
        if not back_end.looks_at_gradients:
            named = [
                (self._names.meaning_of(each).name, given) for each, given in zip(variables, gradients, strict=False)
            ]
            held = [
                each._replace(slot=each.slot._replace(holds=Holds.GRADIENT)) for each in back_end.look_inside(named)
            ]
            site = Site(Kind.STATE, Look.GRADIENTS, Phase.OPTIMIZER, (), stack, None, model)
            self._recorder.emit(site, held, keep=Keep.VALUES)
        known = self._names.name_optimizer(optimizer)
        back_end.calls.look_at_optimizer(known, back_end.held(optimizer.variables), stack, model)

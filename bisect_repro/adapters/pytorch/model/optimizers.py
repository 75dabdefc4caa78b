"""Optimizer updates, which mark the steps, with the gradients, state and hyperparameters that go into each."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels, Named
from bisect_repro.adapters.pytorch.device.streams import capturing
from bisect_repro.adapters.pytorch.model.models import Models
from bisect_repro.adapters.pytorch.model.state import StateLooks
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.recording.core.recorder import Reading, Scope, scalar_reading
from bisect_repro.recording.core.stacks import Node
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.hooks import caller_of_hook
from bisect_repro.recording.hooking.switchboard import builds_a_model, runs_a_model
from bisect_repro.recording.objects.heap import instances_of, with_subclasses
from bisect_repro.recording.objects.inert import all_of_type, built_in, is_a, plain_text
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Stack
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.layout import Clock

Trained = tuple[str | None, Named]  # the model, if it is one model, and its parameters

_PLAIN_OPTIONS = (bool, str, type(None))


class Update(NamedTuple):
    frame: FrameType
    node: Node
    outer_scope: Scope
    outer_anchor: tuple[FrameType | None, Node]
    first_event: int


class Optimizers:
    def __init__(self, observer: Observer, models: Models, state: StateLooks, kernels: CustomKernels) -> None:
        self.on_update: list[Callable[[str | None, Named, Stack], None]] = []  # given its model, parameters and line
        self._kernels = kernels
        self._observer = observer
        self._recorder = observer.recorder
        self._models = models
        self._state = state
        self._update: Update | None = None
        self._trained: Trained | None = None  # by the running update, once they have been named
        self._searched = False

    def install(self) -> None:
        observer = self._observer
        observer.wrap(Optimizer, "__init__", self._construct, wakes=builds_a_model)
        observer.wrap(torch.amp.GradScaler, "scale", self._scale)
        observer.wrap(torch.amp.GradScaler, "step", self._step_unless_overflow)
        self._hooks = (
            observer.route(_before_update, self._before, wakes=runs_a_model),
            observer.route(_after_update, self._after),
        )
        if observer.is_first:
            self.add_hooks()
        # A window of steps needs the right clock from the start, and the optimizer may be older than the capture.
        older = self._recorder.options.steps and not observer.context.from_start
        if older and instances_of(with_subclasses(Optimizer)):
            self._recorder.steps.optimizer_found()

    def add_hooks(self) -> None:
        """For all threads."""
        private.set_optimizer_hooks(self._observer.board, *self._hooks)

    def remove_hooks(self) -> None:
        private.set_optimizer_hooks(self._observer.board, None, None)

    def _construct(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._recorder.steps.optimizer_found()

    def _scale(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self._look_at_scaler(scaler)
        return result

    def _step_unless_overflow(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The script's loop goes on after an update that the scaler skips, and so do the steps."""
        steps = self._recorder.steps
        number = steps.number
        result = original(*args, **kwargs)
        if steps.number == number and steps.clock is Clock.UPDATES and self._update is None:
            self._observer.after_backward = False
            steps.passed_without_hooks()
        return result

    def _look_at_scaler(self, scaler: Any) -> None:
        with self._observer.guard:
            scale = private.loss_scale(scaler) if scaler.is_enabled() else None
            if scale is not None and self._recorder.active:
                stack = self._observer.stacks.at(sys._getframe()).frames
                self._state.emit(Look.SCALER, [("scale", scale, Holds.SCALER)], stack, None, Keep.VALUES)

    def recover(self, frame: FrameType | None) -> None:
        """An update that raised never reaches its closing hook."""
        update = self._update
        while update and frame and frame is not update.frame:
            frame = frame.f_back
        if update and frame is None:
            self._restore(update)

    def _restore(self, update: Update) -> None:
        self._recorder.scope, self._observer.stacks.anchor, self._update = update.outer_scope, update.outer_anchor, None
        self._trained = None

    def _before(self, _: object, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observer, recorder, frame = self._observer, self._recorder, caller_of_hook()
        if not observer.listening():
            return None
        self.recover(frame)
        if self._update:
            return None  # a wrapper's update calls the inner optimizer's
        recorder.steps.optimizer_found()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with observer.guard:
            recorder.training.begin()
            node, anchor = observer.stacks.at(frame), observer.stacks.anchor
            update = self._update = Update(frame, node, recorder.scope, anchor, recorder.writer.count)
            recorder.scope, observer.stacks.anchor = Scope(Phase.OPTIMIZER), (frame, update.node)
            if not callable(closure):
                self._look_before(optimizer, update)
                return None
            wrapped = self._around(closure, optimizer, update)
            if "closure" in kwargs:
                return args, kwargs | {"closure": wrapped}
            return (args[0], wrapped, *args[2:]), kwargs
        return None

    def _around(self, closure: Callable[[], Any], optimizer: Optimizer, update: Update) -> Callable[[], Any]:
        """With a closure, as in Lightning or L-BFGS, the forward and backward passes run inside the update."""

        def run_closure() -> Any:
            inner, self._recorder.scope = self._recorder.scope, update.outer_scope
            try:
                result = closure()
            finally:
                self._recorder.scope = inner
            with self._observer.guard:
                self._look_before(optimizer, update)
            return result

        return run_closure

    def _look_before(self, optimizer: Optimizer, update: Update) -> None:
        if not self._recorder.active:
            return
        self._observer.memory.epoch += 1
        model, parameters = self._trained = self._named_parameters(optimizer)
        self._state.gradients_of(parameters, update.node.frames, model)
        moments = []
        for name, parameter in parameters:
            moments += _tensors_in(optimizer.state.get(parameter), name)
        readings, texts = self._state.read(moments), [("optimizer", type(optimizer).__name__)]
        for name, value in _hyperparameters(optimizer):
            if type(value) is float:
                readings.append(_hyperparameter(name, value))
            elif type(value) in _PLAIN_OPTIONS:
                texts.append((name, str(value)))
            elif _is_number(value):
                readings.append(_hyperparameter(name, float(built_in(value))))
            elif is_tensor(value):
                readings.append(self._observer.look(name, value, holds=Holds.HYPERPARAMETER))
            else:
                texts.append((name, plain_text(value)))
        site = self._observer.site(Kind.STATE, Look.OPTIMIZER, update.node.frames)
        in_force = (*settings.common_settings(settings.common_state()), (Fact.LABELS, _labels(optimizer)))
        self._recorder.emit(site._replace(model=model, arguments=tuple(texts), settings=in_force), readings)

    def _after(self, _: object, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        update = self._update
        if update is None or update.frame is not caller_of_hook():
            return
        if self._recorder.active or capturing():
            with self._observer.guard:
                self._look_after(optimizer, update)
        self._restore(update)
        self._observer.after_backward = False
        if not self._only_makes_its_state(optimizer):
            self._recorder.steps.update_finished()

    def _only_makes_its_state(self, optimizer: Optimizer) -> bool:
        """Before a load in place, an optimizer is stepped at a rate of zero, so that it has tensors to load into."""
        if self._recorder.steps.number or self._recorder.training.backward_seen:
            return False
        rates = [dict.get(group, "lr") if is_a(group, dict) else None for group in optimizer.param_groups]
        return all(type(rate) in (int, float) and rate == 0 for rate in rates)

    def _look_after(self, optimizer: Optimizer, update: Update) -> None:
        model, parameters = self._trained or self._named_parameters(optimizer)
        for callback in self.on_update:
            callback(model, parameters, update.node.frames)
        if self._recorder.active and self._observer.tracks_ops:
            self._kernels.after_update(optimizer, update.node, update.first_event, parameters)
        if self._recorder.active:
            self._state.updated(model, parameters, update.node.frames)

    def _named_parameters(self, optimizer: Optimizer) -> Trained:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        places = [self._models.place_of_parameter(parameter) for parameter in parameters]
        if None in places and not self._searched:
            self._searched = True
            for _, root in self._models.roots():
                self._models.register(root)
            self._models.adopt_owner_of(parameters[places.index(None)])
            return self._named_parameters(optimizer)
        labels = {place.model.label for place in places if place}
        names = [
            f"parameter {position}"
            if not place
            else place.path
            if len(labels) == 1
            else f"{place.model.label}.{place.path}"
            for position, place in enumerate(places)
        ]
        return labels.pop() if len(labels) == 1 else None, list(zip(names, parameters, strict=True))


def _before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """What PyTorch's hook before an update does where nothing is recorded."""


def _after_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The same, for its hook after an update."""


def _tensors_in(state: Any, name: str) -> list[tuple[str, torch.Tensor, Holds]]:
    holds = Holds.OPTIMIZER
    if type(state) is dict and all_of_type(state, str) and all_of_type(state.values(), torch.Tensor):
        return [(f"{name}.{key}", state[key], holds) for key in sorted(state)]
    return [(path, tensor, holds) for path, tensor in leaves(state, name, is_tensor)]


@functools.lru_cache(maxsize=256)
def _hyperparameter(name: str, value: float) -> Reading:
    return scalar_reading(name, value, Holds.HYPERPARAMETER)


def _labels(optimizer: Optimizer) -> str:
    """The entries of its groups that the optimizer has no default for, such as a name or a scheduler's notes."""
    options = {"params", *vars(optimizer).get("defaults", ())}
    if len(options) == 1:  # it declares none, so any entry may be an option
        return ""
    keys = {key for group in optimizer.param_groups for key in group if type(key) is str}
    return "\n".join(sorted(keys - options))


def _is_number(value: Any) -> bool:
    """One that a float can hold."""
    if is_a(value, int):
        return type(value) is not bool and int.bit_length(value) < sys.float_info.max_exp
    return is_a(value, float)


def _is_setting(value: Any) -> bool:
    return value is None or is_a(value, (int, float, str, torch.Tensor))


def _hyperparameters(optimizer: Optimizer) -> list[tuple[str, Any]]:
    found = []
    for number, group in enumerate(optimizer.param_groups):
        named = group
        if type(group) is not dict or not all_of_type(group, str):
            named = {plain_text(key): value for key, value in group.items() if is_a(key, (str, int))}
        for key in sorted(named.keys() - {"params", "param_names"}):
            name, value = f"group {number}.{key}" if number else key, named[key]
            if type(value) is float or type(value) in _PLAIN_OPTIONS:
                found.append((name, value))
            else:
                found += leaves(value, name, _is_setting)
    return found

"""Notes the lines that load a checkpoint into a model, an optimizer or a scheduler."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import lr_scheduler

from bisect_repro.adapters.pytorch.memory.layouts import layout_of
from bisect_repro.adapters.pytorch.model.models import state_tensors
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.recording.objects.inert import is_a
from bisect_repro.recording.state.overwrites import Overwrites
from bisect_repro.trace.notes import Act, Restoration

_MAX_NOTES = 256
_MAX_KEYS = 64

Shapes = dict[str, tuple[int, ...]]


class Restoring:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._overwrites = Overwrites(observer.recorder, observer.context.snapshots)
        self._notes = 0

    def install(self) -> None:
        self._watch(torch.nn.Module, "load_state_dict", Act.MODEL_LOADED)
        self._watch(torch.optim.Optimizer, "load_state_dict", Act.OPTIMIZER_LOADED)
        schedulers = {kind for kind in vars(lr_scheduler).values() if isinstance(kind, type)}
        for kind in schedulers:
            if issubclass(kind, lr_scheduler.LRScheduler) and "load_state_dict" in vars(kind):
                self._watch(kind, "load_state_dict", Act.SCHEDULE_LOADED)

    def _watch(self, kind: type, method: str, act: Act) -> None:
        self._observer.wrap(kind, method, functools.partial(self._call, act))

    def _call(self, act: Act, original: Callable[..., Any], thing: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(thing, *args, **kwargs)
        if self._notes < _MAX_NOTES:
            with self._observer.guard:
                checkpoint = next(iter((*args, *kwargs.values())), None)
                self._note(act, sys._getframe(), _left_out(thing, checkpoint, result))
        return result

    def _note(self, act: Act, frame: FrameType, left_out: tuple[Shapes, Shapes]) -> None:
        recorder = self._observer.recorder
        self._notes += 1
        if not recorder.steps.number:
            self._observer.context.snapshots.loaded(frame)
            self._overwrites.loaded(frame)
        stack = recorder.stacks.at(frame).frames
        recorder.note(Restoration(act, recorder.steps.number, stack, *left_out))


def _left_out(model: Any, checkpoint: Any, result: Any) -> tuple[Shapes, Shapes]:
    """The model's tensors that a load with strict=False did not fill, and the checkpoint's that it did not use."""
    if not (is_a(model, torch.nn.Module) and is_a(result, tuple) and is_a(checkpoint, dict)):
        return {}, {}
    missing, unexpected = result
    own = {name: tensor for name, tensor, _ in state_tensors(model, "")} if missing else {}
    return _shapes_of(missing, own), _shapes_of(unexpected, checkpoint)


def _shapes_of(keys: list[str], tensors: dict[str, Any]) -> Shapes:
    found = {key: dict.get(tensors, key) for key in keys[:_MAX_KEYS]}
    return {key: layout_of(tensor).shape for key, tensor in found.items() if tensor is not None and is_tensor(tensor)}

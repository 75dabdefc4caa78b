"""Notes the lines that load a checkpoint into a model, an optimizer or a scheduler, and those that can undo that."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import lr_scheduler

from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.recording.objects.inert import is_a
from bisect_repro.trace.notes import Act, Restoration

_MAX_NOTES = 256


class Restoring:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._notes = 0

    def install(self) -> None:
        self._watch(torch.nn.Module, "load_state_dict", Act.MODEL_LOADED)
        self._watch(torch.optim.Optimizer, "load_state_dict", Act.OPTIMIZER_LOADED)
        self._watch(lr_scheduler.LRScheduler, "__init__", Act.SCHEDULE_BUILT)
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
                self._note(act, thing, sys._getframe())
        return result

    def _note(self, act: Act, thing: Any, frame: FrameType) -> None:
        recorder = self._observer.recorder
        self._notes += 1
        if act is Act.MODEL_LOADED and not recorder.steps.number:
            self._observer.context.counts.checkpoint_used()
        rates = _rates_of(thing) if act is Act.OPTIMIZER_LOADED else []
        stack = recorder.stacks.at(frame).frames
        recorder.note(Restoration(act, recorder.steps.number, stack, tuple(rates)))


def _rates_of(optimizer: torch.optim.Optimizer) -> list[float]:
    rates = [dict.get(group, "lr") for group in optimizer.param_groups if is_a(group, dict)]
    return [rate for rate in rates if type(rate) is float]

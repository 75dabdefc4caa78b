"""Notes the lines that switch a model between train and eval mode, which is no op."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from bisect_repro.adapters.pytorch.model.models import Models
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.trace.notes import ModeSwitch

_MAX_SWITCHES = 2_000


class Modes:
    def __init__(self, observer: Observer, models: Models) -> None:
        self._observer = observer
        self._models = models
        self._switches = 0
        self._inside = False  # a switch goes on to every layer beneath

    def install(self) -> None:
        self._observer.wrap(nn.Module, "train", self._train)

    def _train(self, original: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        if self._inside or module.training == mode:
            return original(module, mode)
        self._inside = True
        try:
            with self._observer.guard:
                self._note(module, mode)
            return original(module, mode)
        finally:
            self._inside = False

    def _note(self, module: nn.Module, training: bool) -> None:
        recorder, place = self._observer.recorder, self._models.place_of(module)
        self._switches += 1
        if self._switches <= _MAX_SWITCHES:
            # The last note has no model and no line, so that no older one passes for the latest switch.
            known = self._switches < _MAX_SWITCHES
            switch = ModeSwitch(
                event=recorder.writer.count,
                step=recorder.steps.number,
                mode="train" if training else "eval",
                model=place.model.label if place and known else None,
                stack=recorder.stacks.at(sys._getframe()).frames if known else (),
            )
            recorder.note(switch)

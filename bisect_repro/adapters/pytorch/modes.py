"""Notes the lines that switch a model between train and eval mode, which is no op."""

import functools
import sys
from typing import Any

from torch import nn

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.models import Models
from bisect_repro.adapters.pytorch.observer import Observer

_MAX_SWITCHES = 2_000


class Modes:
    def __init__(self, observer: Observer, models: Models) -> None:
        self._observer = observer
        self._models = models
        self._switches = 0
        self._inside = False  # a switch goes on to every layer beneath

    def install(self) -> None:
        original, observer = nn.Module.train, self._observer

        @functools.wraps(original)
        def train(module: nn.Module, mode: bool = True) -> Any:
            if self._inside or observer.paused or module.training == mode or not observer.listening():
                return original(module, mode)
            self._inside = True
            try:
                with observer.guard():
                    self._note(module, mode)
                return original(module, mode)
            finally:
                self._inside = False

        private.hide_from_dynamo(train)
        observer.patches.replace(nn.Module, "train", train)

    def _note(self, module: nn.Module, training: bool) -> None:
        recorder, place = self._observer.recorder, self._models.place_of(module)
        self._switches += 1
        if self._switches <= _MAX_SWITCHES:
            # The last note has no model and no line, so that no older one passes for the latest switch.
            known = self._switches < _MAX_SWITCHES
            switch = {
                "event": recorder.writer.count,
                "step": recorder.steps.number,
                "mode": "train" if training else "eval",
                "model": place.model.label if place and known else None,
                "stack": recorder.stacks.at(sys._getframe()).frames if known else (),
            }
            recorder.note("mode switch", switch)

"""Looks at a model's parameters, buffers and the tensors it keeps in plain attributes."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from bisect_repro.adapters.pytorch.model.models import LayerPath, Models, state_tensors
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.collectives import is_replicated
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import Holds, Kind, Look, Role, Site, Stack, Tag

_PARAMETER, _GRADIENT = Holds.PARAMETER, Holds.GRADIENT  # looking up an enum's member is slow
_REPLICATED: frozenset[str] = frozenset({Tag.REPLICATED})


class StateLooks:
    def __init__(self, observer: Observer, models: Models) -> None:
        self._observer = observer
        self._models = models
        self._sketched: set[tuple[str, str]] = set()

    def before_call(self, module: nn.Module, place: LayerPath, stack: Stack) -> None:
        tensors = state_tensors(module, place.path)
        root = place.model.root()
        if place.path and root is not None:
            tensors += state_tensors(root, "", deep=False)
        recorder = self._observer.recorder
        graft_step = recorder.options.graft_step
        is_measured = (place.model.label, place.path) not in self._sketched
        is_measured |= graft_step is not None and graft_step.number == recorder.steps.number
        self._sketched.add((place.model.label, place.path))
        self.emit(Look.MODEL, tensors, stack, place.model.label, Keep.SKETCH if is_measured else Keep.NOTHING, root)

    def updated(self, model: str | None, parameters: Iterable[tuple[str, torch.Tensor]], stack: Stack) -> None:
        self.emit(Look.UPDATE, [(name, tensor, _PARAMETER) for name, tensor in parameters], stack, model)

    def gradients(self, stack: Stack) -> None:
        for model, root in self._models.roots():
            parameters = [(name, tensor) for name, tensor, holds in state_tensors(root, "") if holds is Holds.PARAMETER]
            self.gradients_of(parameters, stack, model.label)

    def gradients_of(self, parameters: Iterable[tuple[str, torch.Tensor]], stack: Stack, model: str | None) -> None:
        leaves = [(name, parameter.grad) for name, parameter in parameters if parameter.is_leaf]
        gradients = [(name, gradient, _GRADIENT) for name, gradient in leaves if gradient is not None]
        self.emit(Look.GRADIENTS, gradients, stack, model, Keep.VALUES)

    def emit(
        self,
        look: Look,
        tensors: Sequence[tuple[str, torch.Tensor, Holds]],
        stack: Stack,
        model: str | None,
        keep: Keep = Keep.NOTHING,
        root: nn.Module | None = None,
    ) -> None:
        readings = self.read(tensors)
        if readings:
            recorder, tags = self._observer.recorder, _REPLICATED if is_replicated(root) else frozenset()
            site = Site(Kind.STATE, look, recorder.phase, (), stack, None, model, "", (), recorder.scope.settings, tags)
            recorder.emit(site, readings, keep=keep)

    def read(self, tensors: Sequence[tuple[str, torch.Tensor, Holds]]) -> list[Reading]:
        observer = self._observer
        readings = observer.look_at_each(tensors, Role.OUTPUT)
        if observer.tracks_ops:
            for _, tensor, holds in tensors:
                if holds is _PARAMETER:
                    observer.memory.mark_derived(tensor)
        return readings

"""Keras on PyTorch. That adapter records the ops; Keras has its own layers and optimizers, which it does not know."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.pytorch import settings
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import Kind, Phase, Settings, Site


class OnTorch(BackEnd):
    def trace_layer(self, layer: Any, mode: str | None, named: list[tuple[str, Any]], call: Callable[[], Any]) -> Any:
        """Within a model's scope, PyTorch's adapter does not take a layer for a model of its own."""
        outer = self.recorder.scope
        self.recorder.scope = outer._replace(model=outer.model or type(layer).__name__)
        try:
            return call()
        finally:
            self.recorder.scope = outer

    def settings(self) -> Settings:
        return settings.common_settings(settings.common_state())

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def state_of(self, generator: Any) -> int | None:
        return super().state_of(generator) if self.is_tensor(generator.state.value) else None

    def follow_gradients(self, site: Site, index: int, outputs: Any) -> None:
        site = site._replace(kind=Kind.GRADIENT, phase=Phase.BACKWARD)
        for name, tensor in leaves(outputs, "output", self.is_tensor):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._gradient, site, index, name, tensor.output_nr))

    def _gradient(self, site: Site, layer: int, name: str, position: int, gradients: Any) -> None:
        if self.observer.attached and self.recorder.active and gradients[position] is not None:
            with self.guard:
                self.recorder.emit(site, [self.look(name, gradients[position])], layer, Keep.VALUES)

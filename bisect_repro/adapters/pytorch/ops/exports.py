"""Tensors with a weight's shape that leave PyTorch for NumPy or Python. No op shows that, at any level."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from bisect_repro.adapters.pytorch.memory.layouts import layout_of
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.recording.core.stacks import Owner
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.hooks import caller_of_hook
from bisect_repro.trace.events import Holds, Kind, Look, Site


class Exports:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._recorder = observer.recorder

    def install(self) -> None:
        for method in ("numpy", "tolist"):
            self._observer.intercept(torch.Tensor, method, self._export)

    def _export(self, original: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        values = original(tensor, *args, **kwargs)
        if not self._observer.muted and self._is_watching():
            with self._observer.guard:
                self._look(tensor, caller_of_hook())
        return values

    def _is_watching(self) -> bool:
        """Within a model or an update, what the values become is seen anyway."""
        recorder = self._recorder
        return recorder.active and recorder.scope.phase is None and self._observer.on_own_thread()

    def _look(self, tensor: torch.Tensor, caller: FrameType) -> None:
        observer, recorder = self._observer, self._recorder
        if layout_of(tensor).shape not in recorder.weight_shapes.telling or not observer.may_be_derived(tensor):
            return
        if observer.stacks.owner(caller.f_code.co_filename) is Owner.OURS:
            return
        site = Site(Kind.STATE, Look.EXPORTED, recorder.phase, stack=observer.stacks.at(caller).frames)
        recorder.emit(site, [observer.look_quietly("values", tensor, Holds.COPY)], keep=Keep.SKETCH)

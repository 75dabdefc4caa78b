"""CUDA graphs. A replay runs no Python, so it is given the results and the steps of the work that was captured."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from bisect_repro.adapters.pytorch.device.custom_kernels import Named
from bisect_repro.adapters.pytorch.model.state import StateLooks
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Stack
from bisect_repro.trace.layout import Clock

_Held = list[tuple[str, "ref[torch.Tensor]"]]


@dataclass
class Captured:
    """It keeps no tensor alive. The script holds those that it reads after a replay."""

    results: _Held = field(default_factory=list)  # the model's outputs and the loss
    updates: list[tuple[str | None, _Held, Stack]] = field(default_factory=list)
    steps: int = 0


class Graphs:
    def __init__(self, observer: Observer, state: StateLooks) -> None:
        self._observer = observer
        self._steps = observer.recorder.steps
        self._state = state
        self._graphs: WeakKeyDictionary[Any, tuple[Captured, Clock]] = WeakKeyDictionary()
        self._capturing: Captured | None = None

    def install(self) -> None:
        self._observer.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        self._observer.wrap(torch.cuda.CUDAGraph, "capture_end", self._end)
        self._observer.wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        self._steps.on_begin.append(self._step_began)

    def _begin(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._capturing = Captured()

    def _end(self, original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        captured, self._capturing = self._capturing, None
        original(graph, *args, **kwargs)
        self._graphs[graph] = captured or Captured(), self._steps.clock
        self._observer.memory.epoch += 1

    def _step_began(self) -> None:
        if self._capturing:
            self._capturing.steps += 1

    def note_results(self, tensors: Named) -> None:
        if self._capturing:
            self._capturing.results += _weakly(tensors)

    def note_update(self, model: str | None, parameters: Named, stack: Stack) -> None:
        if self._capturing:
            self._capturing.updates.append((model, _weakly(parameters), stack))

    def _replay(self, original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        observer = self._observer
        original(graph, *args, **kwargs)
        observer.memory.epoch += 1  # it may have written any tensor
        captured, clock = self._graphs.get(graph, (Captured(), None))
        if observer.recorder.active:
            with observer.guard:
                self._record(captured)
        for _ in range(captured.steps if clock is self._steps.clock else 0):
            self._steps.passed_without_hooks()

    def _record(self, captured: Captured) -> None:
        observer = self._observer
        weights = [each for _, parameters, _ in captured.updates for each in _alive(parameters)]
        results = [(f"{number}.{name}", tensor) for number, (name, tensor) in enumerate(_alive(captured.results))]
        if not (results or weights):
            return
        site = observer.site(Kind.CALL, "CUDA graph replay", sys._getframe())._replace(phase=Phase.FORWARD)
        observer.record_call(site, [], [*results, *weights], NO_EVENT)
        for model, parameters, stack in captured.updates:
            self._state.updated(model, _alive(parameters), stack)


def _weakly(tensors: Named) -> _Held:
    return [(name, ref(tensor)) for name, tensor in tensors]


def _alive(held: _Held) -> Named:
    return [(name, tensor) for name, reference in held if (tensor := reference()) is not None]

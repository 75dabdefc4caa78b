"""Notes the lines that turn cuDNN's benchmarking on, and which of PyTorch's two ways to set TF32 the script uses."""

import sys
from collections.abc import Callable
from typing import Any

from bisect_repro.adapters.pytorch import advice, private
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import AdviceNote, TurnedOn


class Switches:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._noted: set[Node] = set()
        self._uses_new_setters = False

    def install(self) -> None:
        for owner, name in private.SET_BENCHMARK:
            self._observer.wrap(owner, name, self._set_benchmark)
        if private.HAS_FP32_PRECISION:
            self._observer.wrap(*private.SET_FP32_PRECISION, self._set_precision)

    def _set_benchmark(self, original: Callable[[Any], None], is_on: Any, /) -> None:
        original(is_on)
        with self._observer.guard:
            node = self._observer.stacks.at(sys._getframe())
            if is_on and node not in self._noted:
                self._noted.add(node)
                self._observer.recorder.note(TurnedOn(Fact.CUDNN_BENCHMARK, node.frames, node.library))

    def _set_precision(self, original: Callable[..., None], backend: str, op: str, value: str, /) -> None:
        original(backend, op, value)
        # `cudnn.flags()` and its kin pass "none" through the new setter, whichever way the script uses.
        if value != "none" and not self._uses_new_setters:
            self._uses_new_setters = True
            self._observer.recorder.note(AdviceNote(influences=advice.PRECISION_BY_NEW_SETTERS))

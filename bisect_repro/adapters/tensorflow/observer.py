"""What the adapter's hooks share."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import advice, gpus, private
from bisect_repro.adapters.tensorflow.device import TensorFlowDevice
from bisect_repro.recording.compiled.stateful_calls import StatefulCalls
from bisect_repro.recording.compiled.variables import Namer
from bisect_repro.recording.compiled.xla_queue import XlaQueue
from bisect_repro.recording.context import Context
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.trace.events import Setting, Settings, Stack, Tag
from bisect_repro.trace.notes import Environment


class Observer(Hooks):
    advice = advice.ADVICE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.calls = StatefulCalls(context)
        self.queue = XlaQueue(context.recorder, TensorFlowDevice(self.unheard))
        self.stack_override: Stack | None = None  # while a graph's ops are run on their own
        self.tags: frozenset[Tag] = frozenset()  # for every event, in a shadow run
        self._knows_gpu = False
        self._namers: tuple[int, list[Namer]] = 0, []

    def describe(self) -> dict[str, Setting]:
        return {"tensorflow": tf.__version__}

    def on_gpu(self, tags: Collection[str], *, by_xla: bool = False) -> Settings:
        """The further settings of work that runs on a GPU."""
        self.gpu_used()
        return gpus.autotuning(tags, by_xla=by_xla)

    def gpu_used(self) -> None:
        """Note which GPU it is, the first time."""
        if not self._knows_gpu:
            self._knows_gpu = True
            self.recorder.note(Environment(gpus.describe()))

    def stack(self) -> Stack:
        return super().stack() if self.stack_override is None else self.stack_override

    def namers(self) -> list[Namer]:
        adapters = self.context.adapters
        if self._namers[0] != len(adapters):  # checking a protocol is slow
            self._namers = len(adapters), [adapter for adapter in adapters if isinstance(adapter, Namer)]
        return self._namers[1]

    def hide(self, function: Callable[..., Any]) -> None:
        if inspect.isfunction(function):  # what a hidden function calls is not converted either
            private.hide_from_autograph(function)

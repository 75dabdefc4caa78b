"""What the adapter's hooks share."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import advice, private
from bisect_repro.recording.context import Context
from bisect_repro.recording.hooks import Hooks
from bisect_repro.recording.stateful_calls import StatefulCalls
from bisect_repro.recording.variables import Namer
from bisect_repro.trace.events import Setting, Stack, Tag


class Observer(Hooks):
    advice = advice.ADVICE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.calls = StatefulCalls(context)
        self.stack_override: Stack | None = None  # while a graph's ops are run on their own
        self.tags: frozenset[Tag] = frozenset()  # for every event, in a shadow run
        self._namers: tuple[int, list[Namer]] = 0, []

    def describe(self) -> dict[str, Setting]:
        return {"tensorflow": tf.__version__}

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

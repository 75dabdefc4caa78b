"""What the adapter's hooks share."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from bisect_repro.adapters.tensorflow import advice, private, settings
from bisect_repro.recording.context import Context
from bisect_repro.recording.guard import Guard
from bisect_repro.recording.patches import Patches
from bisect_repro.recording.stateful_calls import StatefulCalls
from bisect_repro.recording.variables import Namer
from bisect_repro.trace.events import Stack


class Observer:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.recorder = context.recorder
        self.guard = Guard(context.recorder)
        self.calls = StatefulCalls(context)
        self.patches = Patches()
        self.tracks_ops = context.recorder.options.level == "ops"
        self.attached = True
        self.muted = False  # within work that is recorded as a whole
        self.stack_override: Stack | None = None  # while a graph's ops are run on their own
        self._thread = threading.get_ident()
        self._advised = False
        self._namers: tuple[int, list[Namer]] = 0, []

    def listening(self) -> bool:
        if self.muted or self.guard.depth or not (self.attached and self.recorder.alive):
            return False
        return self.on_own_thread()

    def on_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def stack(self) -> Stack:
        if self.stack_override is not None:
            return self.stack_override
        return self.recorder.stacks.at(sys._getframe(1)).frames

    def namers(self) -> list[Namer]:
        adapters = self.context.adapters
        if self._namers[0] != len(adapters):  # checking a protocol is slow
            self._namers = len(adapters), [adapter for adapter in adapters if isinstance(adapter, Namer)]
        return self._namers[1]

    def advise(self) -> None:
        """Called on real work, since scripts for other frameworks import TensorFlow too, or use only its datasets."""
        if not self._advised:
            self._advised = True
            self.recorder.writer.note("environment", settings.describe_build())
            self.recorder.writer.note("advice", advice.ADVICE)

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any], elsewhere: str = "") -> None:
        """Have `hook(original, *args, **kwargs)` stand in for a function while we listen.

        `elsewhere` is the blind spot to declare if another thread calls it.
        """
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.listening():
                return hook(original, *args, **kwargs)
            if elsewhere and not self.on_own_thread() and private.tracing_graph() is None:
                self.recorder.blind_spot(elsewhere)
            return original(*args, **kwargs)

        private.hide_from_autograph(wrapper)
        self.patches.replace(owner, name, wrapper)

    def unheard(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the user's work with our hooks off."""
        before, self.muted = self.muted, True
        try:
            return function(*args, **kwargs)
        finally:
            self.muted = before

"""What the adapter's hooks share."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import keras

from bisect_repro.adapters.keras import advice
from bisect_repro.recording.context import Context
from bisect_repro.recording.guard import Guard
from bisect_repro.recording.patches import Patches
from bisect_repro.trace.events import Stack


class Observer:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.recorder = context.recorder
        self.guard = Guard(context.recorder)
        self.patches = Patches()
        self.attached = True
        self._thread = threading.get_ident()
        self._advised = False

    def listening(self) -> bool:
        # The generator watch is paused while a compiler reads the program.
        busy = self.guard.depth or self.context.generators.paused
        return self.attached and self.recorder.alive and not busy and threading.get_ident() == self._thread

    def stack(self) -> Stack:
        return self.recorder.stacks.at(sys._getframe(1)).frames

    def advise(self) -> None:
        """Called on real work, since importing TensorFlow imports Keras too."""
        if not self._advised:
            self._advised = True
            self.recorder.writer.note(
                "environment", {"keras": keras.__version__, "Keras back end": keras.config.backend()}
            )
            self.recorder.writer.note("advice", advice.ADVICE)

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """Have `hook(original, *args, **kwargs)` stand in for a method while we listen."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs) if self.listening() else original(*args, **kwargs)

        self.patches.replace(owner, name, wrapper)

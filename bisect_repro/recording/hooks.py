"""What the hooks of one adapter share: when they listen, and how they stand in for a framework's functions."""

import functools
import inspect
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from bisect_repro.recording.context import Context
from bisect_repro.recording.guard import Guard
from bisect_repro.recording.patches import Patches
from bisect_repro.trace.events import Setting, Stack


class Hooks(ABC):
    advice: ClassVar[Mapping[str, object]]

    def __init__(self, context: Context) -> None:
        self.context = context
        self.recorder = context.recorder
        self.guard = Guard(context.recorder)
        self.patches = Patches()
        self.attached = True
        self.tracks_ops = context.recorder.options.level == "ops"
        self.muted = False  # within work that is recorded as a whole
        self._thread = threading.get_ident()
        self._advised = False

    def listening(self) -> bool:
        return self.attached and self.recorder.alive and not (self.muted or self.guard.depth) and self.on_own_thread()

    def unheard(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the user's work with our hooks off. Its errors are theirs to see."""
        before, self.muted = self.muted, True
        try:
            return function(*args, **kwargs)
        finally:
            self.muted = before

    def advise(self) -> None:
        """Called on real work and not at import, since frameworks import one another and leave them idle."""
        if not self._advised:
            self._advised = True
            self.recorder.note("environment", self.describe())
            self.recorder.note("advice", self.advice)

    @abstractmethod
    def describe(self) -> dict[str, Setting]:
        """The framework's version, and other facts that can change a result."""

    def on_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def stack(self) -> Stack:
        return self.recorder.stacks.at(sys._getframe(1)).frames

    def wrap(
        self, owner: Any, name: str, hook: Callable[..., Any], missed: Callable[[], None] | None = None
    ) -> Callable[..., Any]:
        """Have `hook(original, *args, **kwargs)` stand in for a function while we listen. Otherwise call `missed`."""
        original = getattr(owner, name)
        signature = inspect.signature(original)
        _check_fit(original, signature, hook)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.listening():
                try:
                    return hook(original, *args, **kwargs)
                except BaseException:
                    self.guard.reset()
                    raise
            if missed:
                missed()
            return original(*args, **kwargs)

        wrapper.__signature__ = signature  # type: ignore[attr-defined]  # Keras reads it with getfullargspec
        self.patches.replace(owner, name, wrapper)
        return wrapper

    def remove(self) -> None:
        self.attached = False
        self.patches.remove()


def _check_fit(original: Callable[..., Any], signature: inspect.Signature, hook: Callable[..., Any]) -> None:
    """A release that changes a signature must fail now, and not in the middle of the user's call."""
    parameters = signature.parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    keywords = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    try:
        inspect.signature(hook).bind(original, *positional, **keywords)
    except TypeError:
        raise TypeError(f"{original.__qualname__} takes other arguments than expected") from None

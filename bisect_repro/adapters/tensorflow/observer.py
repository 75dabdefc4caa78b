"""What the adapter's hooks share."""

from collections.abc import Callable
from typing import Any

from bisect_repro.adapters.tensorflow import advice, private, settings
from bisect_repro.recording.context import Context
from bisect_repro.recording.hooks import Hooks
from bisect_repro.recording.stateful_calls import StatefulCalls
from bisect_repro.recording.variables import Namer
from bisect_repro.trace.events import Stack, Tag


class Observer(Hooks):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.calls = StatefulCalls(context)
        self.tracks_ops = context.recorder.options.level == "ops"
        self.muted = False  # within work that is recorded as a whole
        self.stack_override: Stack | None = None  # while a graph's ops are run on their own
        self.tags: frozenset[Tag] = frozenset()  # for every event, in a shadow run
        self._advised = False
        self._namers: tuple[int, list[Namer]] = 0, []

    def listening(self) -> bool:
        return not self.muted and super().listening()

    def stack(self) -> Stack:
        return super().stack() if self.stack_override is None else self.stack_override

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

    def wrap(
        self, owner: Any, name: str, hook: Callable[..., Any], missed: Callable[[], None] | None = None
    ) -> Callable[..., Any]:
        wrapper = super().wrap(owner, name, hook, missed)
        private.hide_from_autograph(wrapper)
        return wrapper

    def unheard(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the user's work with our hooks off."""
        before, self.muted = self.muted, True
        try:
            return function(*args, **kwargs)
        finally:
            self.muted = before

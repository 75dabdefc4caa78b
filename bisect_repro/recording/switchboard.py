"""Patches each of a framework's functions once, and sends a call to the hook of the thread that makes it."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from bisect_repro.recording.patches import Patches
from bisect_repro.recording.threads import Task, Threads, Work

if TYPE_CHECKING:
    from bisect_repro.recording.hooks import Hooks

Wakes = Callable[..., Work | None]  # given the positional arguments of a call from a thread that has no recording


def builds_a_model(*_: object) -> Work:
    return Work.BUILDS


def runs_a_model(*_: object) -> Work:
    return Work.RUNS


class Listener(NamedTuple):
    hooks: "Hooks"
    hook: Callable[..., Any]
    missed: Callable[[], None] | None


class Junction:
    """One function's stand-in. A thread that has no hook of its own gets the first, which then is not listening."""

    def __init__(self, original: Any, first: Listener, threads: Threads, wakes: Wakes | None, *, always: bool) -> None:
        self.original = original
        self.listeners: dict[Task | None, Listener] = {}
        self._first = first
        self._threads = threads
        self._wakes = wakes
        self.wrapper = self._make_wrapper(always)

    def _make_wrapper(self, always: bool) -> Callable[..., Any]:
        original, listeners, here = self.original, self.listeners, self._threads.here

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            hooks, hook, missed = listeners.get(here.task) or self.for_newcomer(args)
            if hooks.waiting:
                hooks.catch_up()
            if always and hooks.attached:
                return hook(original, *args, **kwargs)
            if hooks.listening():
                try:
                    return hook(original, *args, **kwargs)
                except BaseException:
                    hooks.guard.reset()
                    raise
            if missed:
                missed()
            return original(*args, **kwargs)

        if signature := signature_of(original):
            wrapper.__signature__ = signature  # type: ignore[attr-defined]  # Keras reads it with getfullargspec
        return wrapper

    def for_newcomer(self, args: tuple[Any, ...]) -> Listener:
        work = None
        if self._wakes and self._first.hooks.attached:
            with suppress(Exception):  # arguments that the function itself will refuse
                work = self._wakes(*args)
        if work is None:
            return self._first
        self._threads.works_with_a_model(work)
        return self.listeners.get(self._threads.here.task, self._first)


class Switchboard:
    """What the hooks of one adapter, in all threads, have in common."""

    def __init__(self) -> None:
        self.members: list[Hooks] = []
        self.junctions: dict[Hashable, Junction] = {}
        self.patches = Patches()  # lifted while a compiler reads the program
        self.lasting_patches = Patches()
        self.lock = threading.RLock()

    def leave(self, hooks: "Hooks") -> None:
        if hooks in self.members:
            self.members.remove(hooks)
        if not self.members:
            self.junctions.clear()
            self.patches.remove()
            self.lasting_patches.remove()


def signature_of(function: Any) -> inspect.Signature | None:
    """None for a built-in function that declares none."""
    try:
        return inspect.signature(function)
    except ValueError:
        return None

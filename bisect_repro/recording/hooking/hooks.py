"""What the hooks of one adapter in one thread share: when they listen, and how they stand in for functions."""

import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, ClassVar

from bisect_repro.recording.context import Context
from bisect_repro.recording.hooking.guard import Guard
from bisect_repro.recording.hooking.switchboard import Junction, Listener, Switchboard, Wakes, signature_of
from bisect_repro.trace.events import Setting, Stack
from bisect_repro.trace.notes import AdviceNote, Environment

Hook = Callable[..., Any]  # called with the original function, and then the arguments of the call


def caller_of_hook() -> FrameType:
    """Called in a hook, this gives the frame that called the function for which it stands in."""
    return sys._getframe(3)


class Hooks(ABC):
    advice: ClassVar[AdviceNote]

    def __init__(self, context: Context) -> None:
        self.context = context
        self.recorder = context.recorder
        self.task = context.task
        self.attached = True
        self.tracks_ops = context.recorder.options.level == "ops"
        self.muted = False  # within work that is recorded as a whole
        self.waiting: list[Callable[[], object]] = []  # for the thread's next hooked call
        self.board = context.shared.get(type(self), Switchboard)
        self.board.members.append(self)
        self.is_first = len(self.board.members) == 1  # what is done once for all threads falls to the first
        self.patches = self.board.patches
        self._here = context.threads.here
        self._hooks_on: Counter[Hashable] = Counter()
        self._advised = False

    @functools.cached_property
    def guard(self) -> Guard:
        return Guard(self.recorder)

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
            self.recorder.note(Environment(self.describe()))
            self.recorder.note(self.advice)

    @abstractmethod
    def describe(self) -> dict[str, Setting]:
        """The framework's version, and other facts that can change a result."""

    def hide(self, function: Callable[..., Any]) -> None:  # noqa: B027
        """Keep a function of ours from the framework's compiler, if it has one that reads Python."""

    def on_own_thread(self) -> bool:
        return self._here.task is self.task

    def in_own_thread(self, set_up: Callable[[], object]) -> None:
        """Do set-up that holds for one thread only. The framework may have been imported by another."""
        self.waiting.append(set_up)
        self.catch_up()

    def catch_up(self) -> None:
        while self.waiting and self.attached and self.on_own_thread():
            try:
                self.waiting.pop(0)()
            except Exception as error:
                self.recorder.fail(error)

    def stack(self) -> Stack:
        return self.recorder.stacks.at(sys._getframe(1)).frames

    def wrap(
        self, owner: Any, name: str, hook: Hook, missed: Callable[[], None] | None = None, *, wakes: Wakes | None = None
    ) -> Callable[..., Any]:
        """Have `hook(original, *args, **kwargs)` stand in for a function while we listen. Otherwise call `missed`.

        `wakes` tells whether a call from a thread with no recording should begin one.
        """
        return self._patch(owner, name, Listener(self, hook, missed), wakes, always=False, lasting=False)

    def intercept(
        self, owner: Any, name: str, hook: Hook, *, wakes: Wakes | None = None, lasting: bool = False
    ) -> Callable[..., Any]:
        """As `wrap`, for a hook that gets every call and decides for itself. The first also gets other threads'."""
        return self._patch(owner, name, Listener(self, hook, None), wakes, always=True, lasting=lasting)

    def route(self, default: Callable[..., Any], hook: Hook, *, wakes: Wakes | None = None) -> Callable[..., Any]:
        """As `intercept`, for a framework that takes one callback for all threads. Returns that callback."""
        wrapper, _ = self._wrapper_at(default, default, Listener(self, hook, None), wakes, always=True)
        return wrapper

    def junction(self, name: str, hook: Hook, *, always: bool = False) -> Junction:
        """A junction for many functions, with this thread's hook in it. The first thread wraps those functions.

        This is for a library with so many of them that each thread cannot afford a hook for each.
        """
        with self.board.lock:
            return self._join(name, Listener(self, hook, None), always=always)

    def _patch(
        self, owner: Any, name: str, listener: Listener, wakes: Wakes | None, *, always: bool, lasting: bool
    ) -> Callable[..., Any]:
        with self.board.lock:
            wrapper, is_new = self._wrapper_at((id(owner), name), getattr(owner, name), listener, wakes, always=always)
            if is_new:
                patches = self.board.lasting_patches if lasting else self.patches
                patches.replace(owner, name, wrapper)
        return wrapper

    def _wrapper_at(
        self, place: Hashable, original: Any, listener: Listener, wakes: Wakes | None, *, always: bool
    ) -> tuple[Callable[..., Any], bool]:
        """Add a hook on one function. Returns the wrapper that calls it, and whether no thread had made that yet."""
        junction = self._join(place, listener, always=always)
        if junction in self.board.wrappers:
            return self.board.wrappers[junction], False
        _check_fit(original, listener.hook)
        wrapper = self.board.wrappers[junction] = junction.wrapper_for(original, wakes)
        for function in (wrapper, listener.hook, Junction.for_newcomer, wakes):
            if function is not None:
                self.hide(function)
        return wrapper, True

    def _join(self, place: Hashable, listener: Listener, *, always: bool) -> Junction:
        """Add a hook to the junction for its place. Each further hook of a thread on one place has another."""
        self._hooks_on[place] += 1
        key = place, self._hooks_on[place]
        if key not in self.board.junctions:
            self.board.junctions[key] = Junction(listener, self.context.threads, always=always)
        junction = self.board.junctions[key]
        junction.listeners[self.task] = listener
        return junction

    def remove(self) -> None:
        self.attached = False
        self.board.leave(self)


def _check_fit(original: Callable[..., Any], hook: Hook) -> None:
    """A release that changes a signature must fail now, and not in the middle of the user's call."""
    signature = signature_of(original)
    if signature is None:
        return
    parameters = signature.parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    keywords = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    try:
        inspect.signature(hook).bind(original, *positional, **keywords)
    except TypeError:
        raise TypeError(f"{original.__qualname__} takes other arguments than expected") from None

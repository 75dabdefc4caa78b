"""Patches each of a framework's functions once, and sends a call to the hook of the thread that makes it."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from bisect_repro.recording.hooking.guard import Guard
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.recording.threads import Task, Threads, Work

Wakes = Callable[..., Work | None]  # given the positional arguments of a call from a thread that has no recording

# For all captures, since each hooks hundreds of functions and a signature is slow to work out.
_signatures: ByIdentity[inspect.Signature] = ByIdentity()


def builds_a_model(*_: object) -> Work:
    return Work.BUILDS


def runs_a_model(*_: object) -> Work:
    return Work.RUNS


class Member(Protocol):
    """The hooks of one adapter in one thread."""

    attached: bool
    waiting: list[Callable[[], object]]

    @property
    def guard(self) -> Guard: ...

    def listening(self) -> bool: ...

    def catch_up(self) -> None: ...


class Listener(NamedTuple):
    member: Member
    hook: Callable[..., Any]
    missed: Callable[[], None] | None  # called in place of the hook while its thread is not listening


class Junction:
    """Holds one hook for each recorded thread, and makes the wrappers that choose among them.

    A call from a thread that is not recorded goes to the hook of the first thread. That one listens only in its own
    thread, so the call runs unrecorded unless the junction is `always` open.
    """

    def __init__(self, first: Listener, threads: Threads, *, always: bool) -> None:
        self.listeners: dict[Task | None, Listener] = {}
        self._first = first
        self._threads = threads
        self._always = always

    def wrapper_for(self, original: Any, wakes: Wakes | None = None, subject: object = None) -> Callable[..., Any]:
        """The function to put in place of another. A hook's first argument is `subject`, or else the original."""
        listeners, here, always = self.listeners, self._threads.here, self._always
        if subject is None:
            subject = original

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            member, hook, missed = listeners.get(here.task) or self.for_newcomer(wakes, args)
            if member.waiting:
                member.catch_up()
            if always and member.attached:
                return hook(subject, *args, **kwargs)
            if member.listening():
                try:
                    return hook(subject, *args, **kwargs)
                except BaseException:
                    member.guard.reset()
                    raise
            if missed:
                missed()
            return original(*args, **kwargs)

        if signature := signature_of(original):
            wrapper.__signature__ = signature  # type: ignore[attr-defined]  # Keras reads it with getfullargspec
        return wrapper

    def for_newcomer(self, wakes: Wakes | None, args: tuple[Any, ...]) -> Listener:
        """The listener for a thread that has none yet. Its recording begins here if the call shows a model."""
        work = None
        if wakes and self._first.member.attached:
            with suppress(Exception):  # arguments that the function itself will refuse
                work = wakes(*args)
        if work is None:
            return self._first
        self._threads.works_with_a_model(work)
        return self.listeners.get(self._threads.here.task, self._first)


class Switchboard:
    """What the hooks of one adapter, in all threads, have in common."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.junctions: dict[Hashable, Junction] = {}
        self.wrappers: dict[Junction, Callable[..., Any]] = {}  # of the junctions that serve one function
        self.patches = Patches()  # lifted while a compiler reads the program
        self.lasting_patches = Patches()
        self.lock = threading.RLock()

    def leave(self, member: Member) -> None:
        """Take one thread's hooks off. The patches go with the last."""
        if member in self.members:
            self.members.remove(member)
        if not self.members:
            self.junctions.clear()
            self.wrappers.clear()
            self.patches.remove()
            self.lasting_patches.remove()


def signature_of(function: Any) -> inspect.Signature | None:
    """None for a built-in function that declares none."""
    signature = _signatures.get(function)
    if signature is not None:
        return signature
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    if inspect.isfunction(function):  # others may take no weak reference
        _signatures.set(function, signature)
    return signature

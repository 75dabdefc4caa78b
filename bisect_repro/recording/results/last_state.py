"""Reads an object's tensors once, at its end: when it is freed or, if it lives that long, when the run ends.

All is recorded when the run ends, because the moment at which the garbage collector frees an object varies.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.finalizers import before_freeing
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.recording.results.snapshots import snapshot
from bisect_repro.trace.events import Kind, Look, Missing, Site, Stack


@dataclass(eq=False)
class Followed:
    """What is known of one object, which outlasts it. Each adapter adds its own fields."""

    reference: "weakref.ref[Any]"
    is_freed: bool = False
    readings: list[Reading] | None = None  # None until it has been read


F = TypeVar("F", bound=Followed)


class LastState(Generic[F]):
    def __init__(self, hooks: Hooks, read: Callable[[F, Any], Iterable[Reading]]) -> None:
        """`read` gives the tensors of an object. It may run in any thread, and must record no event."""
        # By address and not by weak reference: the garbage collector clears those before it calls a finalizer.
        self.by_address: dict[int, F] = {}
        self._hooks = hooks
        self._read = read

    def watch(self, kind: type, when_freed: Callable[[F, Any], None] | None = None) -> None:
        """Read each followed instance of a class as it is freed, or else call `when_freed` with it."""
        act = when_freed or self.read

        def freeing(thing: Any) -> None:
            followed = self.by_address.get(id(thing))
            if followed is None or followed.is_freed or not self._hooks.recorder.alive:
                return
            followed.is_freed = True
            act(followed, thing)

        before_freeing(self._hooks, kind, freeing)

    def find(self, thing: Any) -> F | None:
        """What is known of a living object. None if only an earlier object at its address was followed."""
        followed = self.by_address.get(id(thing))
        if followed is None or followed.reference() is not thing:
            return None
        return followed

    def follow(self, thing: Any, followed: F) -> F:
        self.by_address[id(thing)] = followed
        return followed

    def read(self, followed: F, thing: Any) -> None:
        """Take an object's readings, unless that has been done."""
        if followed.readings is None:
            followed.readings = [snapshot(self._hooks.recorder, reading) for reading in self._read(followed, thing)]

    def readings_of(self, followed: F, made_at: Stack = ()) -> list[Reading] | None:
        """An object's last readings. If it was freed unseen, this notes the missing result and returns None."""
        thing = followed.reference()
        if thing is not None:
            self.read(followed, thing)
        if followed.readings is None:  # its class has a finalizer of its own
            self._hooks.recorder.gaps.missing(Missing.FREED, made_at)
        return followed.readings


def record_last_state(
    recorder: Recorder,
    model: str | None,
    readings: Sequence[Reading],
    made_at: Stack = (),
    tags: frozenset[str] = frozenset(),
) -> None:
    """Record the tensors with which a model ends. With no name, it is a copy of one, which itself never ran."""
    if not readings:
        return
    look = Look.COPY if model is None else Look.FINAL
    site = Site(Kind.STATE, look, recorder.phase, stack=made_at, model=model, tags=tags)
    recorder.emit(site, readings, keep=Keep.SKETCH)

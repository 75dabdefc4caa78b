"""Noticing where random generators are seeded and drawn from. Only reads their state, and never draws."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from bisect_repro.recording.patches import Patches
from bisect_repro.recording.stacks import Owner, Stacks
from bisect_repro.trace.events import NO_EVENT, Frame, Seeding, Stack


class Seed(NamedTuple):
    how: Seeding
    stack: Stack = ()
    value: int | None = None
    via: str = ""
    state_before: int | None = None  # for a restore, which may only be undoing a few draws
    library: Frame | None = None


class Draw(NamedTuple):
    method: str
    state: int
    stack: Stack
    via: str = ""
    moved_to: int | None = None  # the state after, for a draw that was noticed only then
    library: Frame | None = None


class Stream:
    """What is known of one generator."""

    def __init__(self, name: str, seed: Seed, *, shared: bool = False) -> None:
        self.name = name
        self.seed = seed
        self.shared = shared
        self.last_event = NO_EVENT
        self.polled_state: int | None = None  # None while a noticed draw or seed accounts for any change


class Sink(Protocol):
    def seeded(self, stream: Stream, seed: Seed) -> None: ...

    def drew(self, stream: Stream, draw: Draw) -> None: ...

    def progress(self) -> int | None:
        """A number that changes when anything but a draw is recorded, or None while nothing is being recorded."""

    def drew_in_other_thread(self, stream: Stream, stack: Stack) -> None: ...


class Backlog:
    """Holds what happens before a framework is imported and the recording proper begins."""

    _LIMIT = 10_000

    def __init__(self) -> None:
        self._notices: list[tuple[Stream, Seed, Draw | None]] = []

    def seeded(self, stream: Stream, seed: Seed) -> None:
        self._notices.append((stream, seed, None))

    def drew(self, stream: Stream, draw: Draw) -> None:
        self._notices.append((stream, stream.seed, draw))

    def progress(self) -> int | None:
        return 0 if len(self._notices) < self._LIMIT else None

    def drew_in_other_thread(self, stream: Stream, stack: Stack) -> None:
        pass

    def replay(self, sink: Sink) -> None:
        latest = {stream: stream.seed for stream, _, _ in self._notices}
        for stream, seed, draw in self._notices:
            stream.seed = seed
            if draw:
                sink.drew(stream, draw)
            else:
                sink.seeded(stream, seed)
        for stream, seed in latest.items():
            stream.seed = seed


class GeneratorWatch:
    def __init__(self, stacks: Stacks, on_error: Callable[[Exception], None], *, from_start: bool) -> None:
        self.stacks = stacks
        self.sink: Sink = Backlog()
        self.paused = False
        self.thread = threading.get_ident()
        self.unseeded = Seed(Seeding.NEVER if from_start else Seeding.UNKNOWN)
        self.methods = Patches()
        self.functions = Patches()  # module-level names, which compilers recognise by identity
        self.pinned_lines: dict[tuple[str, int], int] = {}  # in experiments only; the value counts the seedings there
        self.wrappers: list[Callable[..., Any]] = []
        self._on_error = on_error
        self._polled: list[tuple[Stream, Callable[[], int]]] = []
        self._recent: set[tuple[object, ...]] = set()
        self._progress: int | None = None

    def remove(self) -> None:
        self.paused = True
        self.functions.remove()
        self.methods.remove()

    def take_over(self, sink: Sink) -> None:
        """Report to another sink, in a process that has become a worker."""
        self.sink, self.thread = sink, threading.get_ident()
        self._recent.clear()

    def seed_here(self, how: Seeding, value: object, caller: FrameType | None, before: int | None = None) -> Seed:
        node = self.stacks.at(caller)
        return Seed(how, node.frames, _seed_value(value), self.stacks.via(caller), before, node.library)

    def pinned(self, seed: Seed, reseed: Callable[[int], object]) -> Seed:
        """Apply the remedy of a fixed seed, if an experiment asks for it at this line."""
        line = seed.stack[0][:2] if seed.stack else ("", 0)
        if line not in self.pinned_lines or seed.how is Seeding.RESTORED:
            return seed
        value = self.pinned_lines[line]
        self.pinned_lines[line] += 1
        reseed(value)
        return seed._replace(how=Seeding.SEEDED, value=value)

    def note_seed(self, stream: Stream, seed: Seed) -> None:
        stream.seed, stream.polled_state = seed, None
        self._recent.clear()
        # A private generator's seed is recorded at its first draw, since libraries make many that they never use.
        wanted = stream.shared or stream.last_event != NO_EVENT
        if wanted and threading.get_ident() == self.thread and self.sink.progress() is not None:
            self.sink.seeded(stream, seed)
        else:
            stream.last_event = NO_EVENT

    def watch_seeding(self, original: Callable[..., Any], after: Callable[..., None]) -> Callable[..., Any]:
        """Wrap a seeding method. `after` gets the calling frame and the call's arguments."""

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not self.paused:
                try:
                    after(sys._getframe().f_back, *args, *kwargs.values())
                except Exception as error:
                    self._on_error(error)
            return result

        self.wrappers.append(seed)
        return seed

    def watch_draws(
        self, original: Callable[..., Any], stream_of: Callable[[Any], Stream | None], state_of: Callable[[Any], int]
    ) -> Callable[..., Any]:
        name = original.__name__

        @functools.wraps(original)
        def draw(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self.paused:
                try:
                    caller = sys._getframe().f_back
                    # The standard library draws for temporary names, and one draw may call another.
                    if caller and self.stacks.owner(caller.f_code.co_filename) in _DRAWERS:
                        self._note_draw(stream_of(generator), name, generator, state_of, caller)
                except Exception as error:
                    self._on_error(error)
            return original(generator, *args, **kwargs)

        self.wrappers.append(draw)
        return draw

    def _note_draw(
        self, stream: Stream | None, method: str, generator: Any, state_of: Callable[[Any], int], caller: FrameType
    ) -> None:
        progress = self.sink.progress()
        if stream is None or progress is None:
            return
        if threading.get_ident() != self.thread:
            stream.polled_state = None
            self.sink.drew_in_other_thread(stream, self.stacks.at(caller).frames)
            return
        if progress != self._progress:
            self._progress = progress
            self._recent.clear()
        stream.polled_state = None
        # A loop that draws a million numbers is one event: the next state seen shows how far it went.
        node = self.stacks.at(caller)
        place = stream, node.users, method
        if place in self._recent:
            return
        if len(self._recent) > 10_000:
            self._recent.clear()
        self._recent.add(place)
        seeded_by_user = stream.shared and stream.seed is not self.unseeded
        if seeded_by_user or not self.stacks.importing_a_library(caller):
            via = self.stacks.via(caller)
            self.sink.drew(stream, Draw(method, state_of(generator), node.frames, via, library=node.library))

    def also_poll(self, stream: Stream, state: Callable[[], int]) -> None:
        """Draws can bypass the wrappers, from compiled code or a name bound earlier. `poll` finds them late."""
        stream.polled_state = state()
        self._polled.append((stream, state))

    def poll(self, stack: Stack) -> None:
        for stream, read in self._polled:
            self.poll_one(stream, read(), stack)

    def poll_one(self, stream: Stream, state: int, stack: Stack) -> None:
        before, stream.polled_state = stream.polled_state, state
        if before is not None and before != state and self.sink.progress() is not None:
            self.sink.drew(stream, Draw("draws", before, stack, moved_to=state))


_DRAWERS = (Owner.USER, Owner.LIBRARY)


def _seed_value(value: Any) -> int | None:
    try:
        number = value.__index__()
    except (AttributeError, TypeError):
        return None
    return int(number) if -(2**63) <= number < 2**64 else None

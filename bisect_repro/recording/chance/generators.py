"""Noticing where random generators are seeded and drawn from. Only reads their state, and never draws."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from bisect_repro.recording.chance.draws import Draw, Seed, Stream
from bisect_repro.recording.chance.extremes import Extremes
from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.recording.threads import Task, Threads
from bisect_repro.trace.events import Seeding, Stack

_DRAWERS = (Owner.USER, Owner.LIBRARY)


class _Pause(threading.local):
    is_on = False


class GeneratorWatch:
    def __init__(
        self, stacks: Stacks, threads: Threads, on_error: Callable[[Exception], None], *, from_start: bool
    ) -> None:
        self.stacks = stacks
        self.stopped = False
        self.unseeded = Seed(Seeding.NEVER if from_start else Seeding.UNKNOWN)
        self.methods = Patches()
        self.functions = Patches()  # module-level names, which compilers recognise by identity
        self.pinned_lines: dict[tuple[str, int], int] = {}  # in experiments only; the value counts the seedings there
        self.extremes: Extremes | None = None  # in experiments only
        self.wrappers: list[Callable[..., Any]] = []
        self._threads = threads
        self._on_error = on_error
        self._pause = _Pause()
        self._polled: list[tuple[Stream, Callable[[], int]]] = []

    @property
    def paused(self) -> bool:
        """Whether the calling thread's use of generators goes unnoticed."""
        return self.stopped or self._pause.is_on

    @paused.setter
    def paused(self, paused: bool) -> None:
        self._pause.is_on = paused

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self._pause.is_on = self._pause.is_on, True
        try:
            yield
        finally:
            self._pause.is_on = before

    def remove(self) -> None:
        self.stopped = True
        self.functions.remove()
        self.methods.remove()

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

    def note_seed(self, stream: Stream, seed: Seed, on_behalf_of: Task | None = None) -> None:
        stream.seed, stream.polled_state = seed, None
        task = on_behalf_of or self._threads.here.task
        if task is not None:
            task.drawer.seeded(stream, seed)
        if stream.shared:
            self._tell_other_threads(task, stream, seed.stack)

    def watch_seeding(self, original: Callable[..., Any], after: Callable[..., None]) -> Callable[..., Any]:
        """Wrap a seeding method. `after` gets the calling frame and the call's arguments."""

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not (self.stopped or self._pause.is_on):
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
            if not (self.stopped or self._pause.is_on):
                try:
                    caller = sys._getframe().f_back
                    # The standard library draws for temporary names, and one draw may call another.
                    is_wanted = caller and self.stacks.owner(caller.f_code.co_filename) in _DRAWERS
                    if is_wanted and (stream := stream_of(generator)):
                        self.note_draw(stream, name, functools.partial(state_of, generator), caller)
                except Exception as error:
                    self._on_error(error)
            if self.extremes and _has_no_seed(stream_of(generator)):
                return self.extremes.draw(sys._getframe().f_back, lambda: original(generator, *args, **kwargs))
            return original(generator, *args, **kwargs)

        self.wrappers.append(draw)
        return draw

    def note_draw(self, stream: Stream, method: str, state: Callable[[], int], caller: FrameType | None) -> None:
        """Record a draw that is no op of a recording. `state` gives the state that it finds."""
        task = self._threads.here.task
        progress = 0 if task is None else task.drawer.sink.progress()
        if progress is None:
            return
        stream.polled_state = None
        node = self.stacks.at(caller)
        self._tell_other_threads(task, stream, node.frames)
        if task is None or not task.drawer.is_news((stream, node.users, method), progress):
            return
        seeded_by_user = stream.shared and stream.seed is not self.unseeded
        if seeded_by_user or not self.stacks.importing_a_library(caller):
            draw = Draw(method, state(), node.frames, self.stacks.via(caller), library=node.library)
            task.drawer.sink.drew(stream, draw)
            task.drawer.remember(stream, draw)

    def note_op(self, task: Task, stream: Stream, draw: Draw) -> None:
        """Take note of a draw that a task has itself recorded, as an op."""
        task.drawer.remember(stream, draw)
        self._tell_other_threads(task, stream, draw.stack)

    def _tell_other_threads(self, task: Task | None, stream: Stream, stack: Stack) -> None:
        """A thread that starts a recorded one may only be waiting for it, so that one's own recording must tell."""
        recorded = task is not None and task.recorder is not None
        for other in self._threads.recording:
            if other is not task and not (task and recorded and task.descends_from(other)):
                other.drawer.sink.used_by_other_thread(stream, stack, threading.get_ident(), recorded=recorded)

    def also_poll(self, stream: Stream, state: Callable[[], int]) -> None:
        """Draws can bypass the wrappers, from compiled code or a name bound earlier. `poll` finds them late."""
        stream.polled_state = state()
        self._polled.append((stream, state))

    def poll(self, stack: Stack) -> None:
        for stream, read in self._polled:
            self.poll_one(stream, read(), stack)

    def poll_one(self, stream: Stream, state: int, stack: Stack) -> None:
        before, stream.polled_state = stream.polled_state, state
        if before is None or before == state:
            return
        task = self._threads.here.task or self._threads.first
        if task.drawer.sink.progress() is not None:
            draw = Draw("draws", before, stack, moved_to=state)
            task.drawer.sink.drew(stream, draw)
            self.note_op(task, stream, draw)


def _has_no_seed(stream: Stream | None) -> bool:
    return stream is not None and stream.seed.how in (Seeding.NEVER, Seeding.ENTROPY)


def _seed_value(value: Any) -> int | None:
    try:
        number = value.__index__()
    except (AttributeError, TypeError):
        return None
    return int(number) if -(2**63) <= number < 2**64 else None

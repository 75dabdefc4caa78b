"""What is known of random generators: their seeds and draws, and what one thread does with them."""

from typing import NamedTuple, Protocol

from bisect_repro.trace.events import Frame, Seeding, Stack

_MAX_BACKLOG = 10_000
_MAX_HISTORY = 256
_MAX_RECENT = 10_000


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
        self.polled_state: int | None = None  # None while a noticed draw or seed accounts for any change


class Notice(NamedTuple):
    """A seeding, or a draw with the seed that was then in force."""

    stream: Stream
    seed: Seed
    draw: Draw | None = None


class Sink(Protocol):
    def seeded(self, stream: Stream, seed: Seed) -> None: ...

    def drew(self, stream: Stream, draw: Draw) -> None: ...

    def has_seen(self, stream: Stream) -> bool: ...

    def forget(self, stream: Stream) -> None:
        """Forget a generator's last draw.

        It has a seed that was not reported, and its next draw must begin with that.
        """

    def progress(self) -> int | None:
        """A number that changes when anything but a draw is recorded, or None while nothing is being recorded."""

    def used_by_other_thread(self, stream: Stream, stack: Stack, thread: int, *, recorded: bool) -> None: ...


class Backlog:
    """Holds what a thread does before its recording begins."""

    def __init__(self) -> None:
        self.notices: list[Notice] = []

    def seeded(self, stream: Stream, seed: Seed) -> None:
        self.notices.append(Notice(stream, seed))

    def drew(self, stream: Stream, draw: Draw) -> None:
        self.notices.append(Notice(stream, stream.seed, draw))

    def has_seen(self, stream: Stream) -> bool:
        return False

    def forget(self, stream: Stream) -> None:
        pass

    def progress(self) -> int | None:
        return 0 if len(self.notices) < _MAX_BACKLOG else None

    def used_by_other_thread(self, stream: Stream, stack: Stack, thread: int, *, recorded: bool) -> None:
        pass


class Drawer:
    """One thread's use of generators.

    A thread works on what the thread that started it had made. So it inherits that thread's first draw at each line,
    and its recording begins with those.
    """

    def __init__(self, inherited: tuple[Notice, ...] = ()) -> None:
        self.inherited = inherited
        self.history = inherited
        self.sink: Sink = Backlog()
        self._places_in_history: set[tuple[Stream, Stack]] = set()
        self._recent: set[tuple[object, ...]] = set()
        self._progress: int | None = None

    def report_to(self, sink: Sink) -> None:
        self.sink = sink
        self._recent.clear()

    def seeded(self, stream: Stream, seed: Seed) -> None:
        self._recent.clear()
        # A private generator's seed is recorded at its first draw, since libraries make many that they never use.
        is_wanted = stream.shared or self.sink.has_seen(stream)
        if is_wanted and self.sink.progress() is not None:
            self.sink.seeded(stream, seed)
        else:
            self.sink.forget(stream)

    def is_news(self, place: tuple[object, ...], progress: int) -> bool:
        """Whether to record a draw. A loop that draws a million numbers is one event, and the next state shows it."""
        if progress != self._progress or len(self._recent) > _MAX_RECENT:
            self._progress = progress
            self._recent.clear()
        if place in self._recent:
            return False
        self._recent.add(place)
        return True

    def remember(self, stream: Stream, draw: Draw) -> None:
        """Keep a draw for the threads that this one will start."""
        if len(self.history) < _MAX_HISTORY and (stream, draw.stack) not in self._places_in_history:
            self._places_in_history.add((stream, draw.stack))
            self.history = (*self.history, Notice(stream, stream.seed, draw))

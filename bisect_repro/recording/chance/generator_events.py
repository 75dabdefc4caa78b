"""Turns what the generator watch notices into events, each linked to the generator's previous one."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from bisect_repro.recording.chance.draws import Backlog, Draw, Drawer, Notice, Seed, Stream
from bisect_repro.recording.core.recorder import Reading, Recorder, scalar_reading
from bisect_repro.trace.events import NO_EVENT, Kind, Role, Site, Slot, Stack, Tag
from bisect_repro.trace.notes import LastSeed, ThreadDraw

_MAX_THREAD_DRAWS = 256


class GeneratorEvents:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._own_events = 0
        self._last_events: WeakKeyDictionary[Stream, int] = WeakKeyDictionary()
        self._thread_draws: set[tuple[object, ...]] = set()

    def take_over(self, drawer: Drawer) -> None:
        """Record what a thread has inherited and has done so far, and all that it does from now on."""
        backlog = drawer.sink
        drawer.report_to(self)
        if not (isinstance(backlog, Backlog) and self._recorder.active):
            return
        for stream, seed in self._replay(drawer.inherited).items():
            if stream.seed is not seed:
                self.forget(stream)
        self._replay(backlog.notices)

    def _replay(self, notices: Iterable[Notice]) -> dict[Stream, Seed]:
        """Returns the last seed of each generator."""
        seeds: dict[Stream, Seed] = {}
        for stream, seed, draw in notices:
            if seeds.get(stream) is not seed:
                seeds[stream] = seed
                self.seeded(stream, seed._replace(state_before=None) if draw else seed)
            if draw:
                self.drew(stream, draw)
        return seeds

    def seeded(self, stream: Stream, seed: Seed) -> None:
        readings = [] if seed.value is None else [scalar_reading("seed", seed.value)]
        if seed.state_before is not None:
            last_event = self._last_events.get(stream, NO_EVENT)
            readings.append(Reading(Slot(Role.GENERATOR, stream.name), seed.state_before, last_event))
        site = self._site(Kind.SEED, seed.how, seed)
        self._emit(stream, site._replace(arguments=(("generator", stream.name),)), readings)

    def drew(self, stream: Stream, draw: Draw) -> None:
        tags = frozenset({Tag.RANDOM} if draw.moved_to is None else {Tag.RANDOM, Tag.POLLED})
        after = [] if draw.moved_to is None else [scalar_reading("state after", draw.moved_to)]
        site = self._site(Kind.DRAW, draw.method, draw)._replace(tags=tags)
        self._emit(stream, site, [self.state_reading(stream, draw.state), *after])

    def state_reading(self, stream: Stream, state: int) -> Reading:
        """The operand that ties a draw to its generator."""
        if stream not in self._last_events:
            self.seeded(stream, stream.seed._replace(state_before=None))
        return Reading(Slot(Role.GENERATOR, stream.name), state, self._last_events[stream])

    def link(self, stream: Stream, event: int) -> None:
        """Note the event of a draw that an adapter has recorded itself."""
        self._last_events[stream] = event

    def has_seen(self, stream: Stream) -> bool:
        return stream in self._last_events

    def forget(self, stream: Stream) -> None:
        self._last_events.pop(stream, None)

    def progress(self) -> int | None:
        return self._recorder.writer.count - self._own_events if self._recorder.active else None

    def used_by_other_thread(self, stream: Stream, stack: Stack, thread: int, *, recorded: bool) -> None:
        recorder = self._recorder
        shared = stream.shared or self.has_seen(stream)
        if not recorder.active or (recorded and not shared):
            return
        place = stream, thread, stack[:1], shared
        if place in self._thread_draws or len(self._thread_draws) >= _MAX_THREAD_DRAWS:
            return
        self._thread_draws.add(place)
        if not recorded:
            recorder.gaps.blind_spot(f"Other threads drew from {stream.name}, in an order that was not recorded.")
        seed = LastSeed(**stream.seed._asdict())
        recorder.note(ThreadDraw(stream.name, id(stream), thread, stack, shared, seed=seed))

    def _site(self, kind: Kind, op: str, where: Seed | Draw) -> Site:
        scope = self._recorder.scope
        return Site(
            kind,
            op,
            self._recorder.phase,
            stack=where.stack,
            module=scope.module,
            model=scope.model,
            via=where.via,
            library=where.library,
        )

    def _emit(self, stream: Stream, site: Site, readings: list[Reading]) -> None:
        self.link(stream, self._recorder.emit(site, readings))
        self._own_events += 1

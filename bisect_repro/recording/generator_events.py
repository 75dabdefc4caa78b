"""Turns what the generator watch notices into events, each linked to the generator's previous one."""

import threading

from bisect_repro.recording.generators import Draw, Seed, Stream
from bisect_repro.recording.recorder import Reading, Recorder, scalar_reading
from bisect_repro.trace.events import NO_EVENT, Kind, Role, Site, Slot, Stack, Tag

_MAX_THREAD_DRAWS = 256


class GeneratorEvents:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._own_events = 0
        self._thread_draws: set[tuple[object, ...]] = set()

    def seeded(self, stream: Stream, seed: Seed) -> None:
        readings = [] if seed.value is None else [scalar_reading("seed", seed.value)]
        if seed.state_before is not None:
            readings.append(Reading(Slot(Role.GENERATOR, stream.name), seed.state_before, stream.last_event))
        site = self._site(Kind.SEED, seed.how, seed)
        self._emit(stream, site._replace(arguments=(("generator", stream.name),)), readings)

    def drew(self, stream: Stream, draw: Draw) -> None:
        tags = frozenset({Tag.RANDOM} if draw.moved_to is None else {Tag.RANDOM, Tag.POLLED})
        after = [] if draw.moved_to is None else [scalar_reading("state after", draw.moved_to)]
        site = self._site(Kind.DRAW, draw.method, draw)._replace(tags=tags)
        self._emit(stream, site, [self.state_reading(stream, draw.state), *after])

    def state_reading(self, stream: Stream, state: int) -> Reading:
        """The operand that ties a draw to its generator."""
        if stream.last_event == NO_EVENT:
            self.seeded(stream, stream.seed._replace(state_before=None))
        return Reading(Slot(Role.GENERATOR, stream.name), state, stream.last_event)

    def progress(self) -> int | None:
        return self._recorder.writer.count - self._own_events if self._recorder.active else None

    def drew_in_other_thread(self, stream: Stream, stack: Stack) -> None:
        recorder = self._recorder
        recorder.gaps.blind_spot(f"Other threads drew from {stream.name}, in an order that was not recorded.")
        thread, shared = threading.get_ident(), stream.shared or stream.last_event != NO_EVENT
        place = stream, thread, stack[:1], shared
        if place in self._thread_draws or len(self._thread_draws) >= _MAX_THREAD_DRAWS or not recorder.alive:
            return
        self._thread_draws.add(place)
        note = {"generator": stream.name, "stream": id(stream), "thread": thread, "stack": stack, "shared": shared}
        with recorder.lock:
            recorder.note("thread draw", note)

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
        stream.last_event = self._recorder.emit(site, readings)
        self._own_events += 1

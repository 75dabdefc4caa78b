"""Keras's own randomness: initializers and seed generators. Each has a seed, by default drawn from Python's random."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from bisect_repro.adapters.keras import advice, private
from bisect_repro.adapters.keras.back_end import BackEnd
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.chance.draws import Seed, Stream
from bisect_repro.recording.compiled.variables import site_here
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.trace.events import Kind, Seeding, Tag, scalar_digest


class Seeds:
    def __init__(self, observer: Observer, back_end: Callable[[], BackEnd], made: Callable[[Any], None]) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._back_end = back_end
        self._made = made
        self._streams: ByIdentity[Stream] = ByIdentity()

    def install(self) -> None:
        wrap = self._observer.wrap
        wrap(private.RandomInitializer, "__init__", self._construct_initializer)
        wrap(keras.random.SeedGenerator, "__init__", self._construct_generator)
        wrap(keras.random.SeedGenerator, "next", self._next)
        wrap(*private.INITIALIZE, self._initialise)

    def stream_of(self, thing: Any) -> Stream:
        name = advice.SEED_GENERATOR if isinstance(thing, keras.random.SeedGenerator) else advice.INITIALIZER
        return self._streams.get(thing) or self._streams.set(thing, Stream(name, Seed(Seeding.UNKNOWN)))

    def _construct_initializer(self, original: Callable[..., None], initializer: Any, seed: Any = None) -> None:
        original(initializer, self._pinned(seed))
        if isinstance(initializer.seed, int):
            self._seeded(initializer, initializer.seed)

    def _construct_generator(
        self, original: Callable[..., None], generator: Any, seed: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        seed = self._pinned(seed)
        self._back_end().unheard(partial(original, generator, seed, *args, **kwargs))
        self._made(generator)
        self._seeded(generator, seed)

    def _pinned(self, seed: Any) -> Any:
        """The seed to use. In an experiment, one that is given at a suspect line is replaced with a fixed one."""
        watch = self._observer.context.generators
        if not (watch.pinned_lines and isinstance(seed, int)):
            return seed
        return watch.pinned(watch.seed_here(Seeding.SEEDED, seed, sys._getframe()), lambda _: None).value

    def _seeded(self, thing: Any, value: object) -> None:
        """Recorded at once, next to the draw that a default seed comes from."""
        with self._observer.guard:
            self._observer.advise()
            stream = self.stream_of(thing)
            stream.seed = self._observer.context.generators.seed_here(Seeding.SEEDED, value, sys._getframe())
            if self._recorder.active:
                self._observer.context.generator_events.seeded(stream, stream.seed)

    def _next(self, original: Callable[..., Any], generator: Any, *args: Any, **kwargs: Any) -> Any:
        back_end, call, draw = self._back_end(), partial(original, generator, *args, **kwargs), None
        if not back_end.listening() or back_end.is_tracing() or private.is_rehearsal():
            return call()
        with back_end.guard:
            readable = self._recorder.active and isinstance(generator.state, private.Variable)
            if readable and (state := back_end.state_of(generator)) is not None:
                site = site_here(self._recorder, Kind.DRAW, advice.SEED_DRAW, self._observer.stack())
                draw = back_end.calls.draw(self.stream_of(generator), state, site)
        seed = back_end.unheard(call)
        with back_end.guard:
            back_end.drew(generator, seed, draw)
        return seed

    def _initialise(self, original: Callable[..., None], variable: Any, initializer: Any) -> None:
        back_end, draw = self._back_end(), None
        seeded = isinstance(initializer, private.RandomInitializer) and isinstance(initializer.seed, int)
        if seeded and self._recorder.active and back_end.listening():
            with back_end.guard:
                site = site_here(self._recorder, Kind.OP, type(initializer).__name__, self._observer.stack())
                draw = back_end.calls.draw(self.stream_of(initializer), scalar_digest(initializer.seed), site)
        if draw is None:
            return original(variable, initializer)
        back_end.unheard(partial(original, variable, initializer))
        with back_end.guard:
            back_end.initialised(variable, site._replace(tags=frozenset({Tag.RANDOM})), draw)
        return None

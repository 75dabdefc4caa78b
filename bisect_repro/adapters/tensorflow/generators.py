"""TensorFlow's randomness: the global seed, the kernels that it seeds, and `tf.random.Generator`."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.tensorflow import advice, private
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.recording.generators import Seed, Stream
from bisect_repro.recording.variables import Meaning, UniqueNames, site_here
from bisect_repro.trace.events import Holds, Kind, Seeding

# A kernel's state cannot be read, but its seeds and the number of its runs since the last seeding stand for it.
# Kernels outlive a capture, and so do these counts.
_runs: Counter[object] = Counter()
_MAX_COUNTED = 100_000


class Generators:
    def __init__(self, observer: Observer, variables: Variables) -> None:
        self._observer = observer
        self._variables = variables
        self._watch = observer.context.generators
        earlier = private.global_seed()
        known = Seed(Seeding.UNKNOWN, value=earlier if isinstance(earlier, int) else None)
        self._seeded = Stream(advice.GLOBAL_GENERATOR, known, shared=True)
        self._unseeded = Stream(advice.GLOBAL_GENERATOR, Seed(Seeding.NEVER), shared=True)
        self._unique = UniqueNames()
        self._advised = False

    def install(self) -> None:
        self._observer.wrap(*private.GLOBAL_SEED, self._set_seed)
        self._observer.wrap(*private.OP_SEEDS, self._get_seeds)
        self._observer.wrap(tf.random.Generator, "__init__", self._construct)
        self._observer.wrap(tf.random.Generator, "reset_from_seed", self._reset)

    def advise(self) -> None:
        if not self._advised:
            self._advised = True
            self._observer.recorder.writer.note("advice", advice.DATA_ADVICE)

    def _unwatched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """TensorFlow takes its ops' seeds from a random.Random, which is no generator of the user's."""
        before, self._watch.paused = self._watch.paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._watch.paused = before

    def _set_seed(self, original: Callable[..., None], context: Any, seed: Any) -> None:
        self._unwatched(original, context, seed)
        with self._observer.guard:
            _runs.clear()
            noted = self._watch.seed_here(Seeding.ENTROPY if seed is None else Seeding.SEEDED, seed, sys._getframe())
            pinned = self._watch.pinned(noted, lambda value: self._unwatched(original, context, value))
            self._watch.note_seed(self._seeded, pinned)

    def _get_seeds(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seeds = self._unwatched(original, *args, **kwargs)
        with self._observer.guard:
            if self._observer.recorder.active and _for_a_dataset():
                stream, state = self.state_of_kernel(tuple(seed or 0 for seed in seeds), counted=False)
                site = site_here(self._observer.recorder, Kind.DRAW, "a dataset's draw", self._observer.stack())
                self._observer.calls.draw(stream, state, site)
        return seeds

    def state_of_kernel(
        self, seeds: tuple[Any, ...], owner: object = None, *, counted: bool = True
    ) -> tuple[Stream, int]:
        """The stream that a run of stateful kernels draws from, and its state. `seeds` has two numbers for each."""
        self.advise()
        if any(pair == (0, 0) for pair in zip(seeds[::2], seeds[1::2], strict=True)):
            return self._unseeded, int.from_bytes(os.urandom(8))  # as the kernel itself does
        if len(_runs) > _MAX_COUNTED:  # each eager op has seeds of its own, and runs once
            for key in [key for key, count in _runs.items() if count == 1]:
                del _runs[key]
        _runs[seeds, owner] += counted
        return self._seeded, xxh3_64_intdigest(repr((seeds, _runs[seeds, owner])).encode())

    def _construct(self, original: Callable[..., None], generator: Any, *args: Any, **kwargs: Any) -> None:
        original(generator, *args, **kwargs)
        with self._observer.guard:
            maker = sys._getframe(2)
            from_entropy = maker.f_code.co_name == "from_non_deterministic_state"
            value = maker.f_locals.get("seed") if maker.f_code.co_name == "from_seed" else None
            self._note_seed(generator, Seeding.ENTROPY if from_entropy else Seeding.SEEDED, value)

    def _reset(self, original: Callable[..., None], generator: Any, seed: Any) -> None:
        self._observer.unheard(original, generator, seed)
        with self._observer.guard:
            self._note_seed(generator, Seeding.SEEDED, seed)

    def _note_seed(self, generator: Any, how: Seeding, value: object) -> None:
        if tf.executing_eagerly() and (cell := self._variables.of_variable(generator.state)):
            seed = self._watch.pinned(self._watch.seed_here(how, value, sys._getframe()), generator.reset_from_seed)
            self._watch.note_seed(self.stream_of(cell), seed)

    def stream_of(self, cell: VariableCell) -> Stream:
        """Makes the variable a generator's state, if it was not known as one."""
        if cell.meaning.stream is None:
            self.advise()
            stream = Stream(advice.EXPLICIT_GENERATOR, Seed(Seeding.UNKNOWN))
            cell.mean(Meaning(self._unique("generator"), Holds.ATTRIBUTE, stream=stream, drawn_by="RngReadAndSkip"))
        assert cell.meaning.stream is not None
        return cell.meaning.stream

    def restored(self, stream: Stream) -> None:
        self._watch.note_seed(stream, self._watch.seed_here(Seeding.RESTORED, None, sys._getframe()))


def _for_a_dataset() -> bool:
    """Datasets draw in their own threads, so the moment at which one takes its seeds stands for all its draws."""
    graph = private.tracing_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None or sys._getframe(3).f_globals["__name__"].startswith("tensorflow.python.data.")

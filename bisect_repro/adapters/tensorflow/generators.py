"""TensorFlow's randomness: the global seed, the kernels that it seeds, and `tf.random.Generator`."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import tensorflow as tf
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.tensorflow import advice, private
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.recording.chance.draws import Seed, Stream
from bisect_repro.recording.compiled.variables import Meaning, UniqueNames, site_here
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.trace.events import Holds, Kind, Seeding, Site

Seeds = tuple[int, int]  # a kernel's: one from the global seed, one from its op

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
        known = self._watch.unseeded if earlier is None else Seed(Seeding.UNKNOWN, value=_number(earlier))
        self._seeded = Stream(advice.GLOBAL_GENERATOR, known, shared=True)
        self._unseeded = Stream(advice.GLOBAL_GENERATOR, Seed(Seeding.NEVER), shared=True)
        self._own: dict[Seeds, Stream] = {}  # for the ops that were given a seed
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
            self._observer.recorder.note(advice.DATA_ADVICE)

    def _unwatched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function without recording its draws.

        TensorFlow takes its ops' seeds from a random.Random, which is no generator of the user's.
        """
        with self._watch.pausing():
            return function(*args, **kwargs)

    def _set_seed(self, original: Callable[..., None], context: Any, seed: Any) -> None:
        self._unwatched(original, context, seed)
        with self._observer.guard:
            _runs.clear()
            noted = self._watch.seed_here(Seeding.ENTROPY if seed is None else Seeding.SEEDED, seed, sys._getframe())
            pinned = self._watch.pinned(noted, lambda value: self._unwatched(original, context, value))
            self._watch.note_seed(self._seeded, pinned)

    def _get_seeds(self, original: Callable[..., Any], op_seed: Any) -> Any:
        own = None
        with self._observer.guard:
            if (given := _number(op_seed)) is not None:
                own = self._watch.pinned(self._watch.seed_here(Seeding.SEEDED, given, sys._getframe()), lambda _: None)
                op_seed = op_seed if own.value == given else own.value
        found = self._unwatched(original, op_seed)
        with self._observer.guard:
            seeds = _number(found[0]) or 0, _number(found[1]) or 0
            if own and seeds not in self._own:
                if len(self._own) > _MAX_COUNTED:
                    self._own.clear()
                self._own[seeds] = Stream(advice.OP_GENERATOR, own)
            # A seed that is computed in a graph has no value yet.
            if self._observer.recorder.active and (own or op_seed is None) and _for_a_dataset():
                site = site_here(self._observer.recorder, Kind.DRAW, "tf.data", self._observer.stack())
                self.record_draws(self.states_of([seeds], counted=False), site)
        return found

    def states_of(
        self, kernels: Sequence[Seeds], owner: object = None, *, counted: bool = True
    ) -> list[tuple[Stream, int]]:
        """The streams that one run of stateful kernels depends on, with their states. The global one comes first."""
        self.advise()
        if (0, 0) in kernels:
            return [(self._unseeded, int.from_bytes(os.urandom(8)))]  # as the kernel itself does
        if len(_runs) > _MAX_COUNTED:  # each eager op has seeds of its own, and runs once
            for key in [key for key, count in _runs.items() if count == 1]:
                del _runs[key]
        _runs[*kernels, owner] += counted
        runs, own = _runs[*kernels, owner], [seeds for seeds in kernels if seeds in self._own]
        shared = [seeds[0] if seeds in own else (seeds, runs) for seeds in kernels]
        states = [(self._seeded, shared), *((self._own[seeds], [seeds[1], runs]) for seeds in own)]
        return [(stream, xxh3_64_intdigest(repr(state).encode())) for stream, state in states]

    def record_draws(self, states: Sequence[tuple[Stream, int]], site: Site) -> list[Reading]:
        return [self._observer.calls.draw(*state, site, f"seed.{n}") for n, state in enumerate(states)]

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
            cell.stale = True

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


def _number(seed: Any) -> int | None:
    if isinstance(seed, private.EagerTensor):
        seed = private.plain_number(seed)
    return int(seed) if isinstance(seed, Integral) else None


def _for_a_dataset() -> bool:
    """Datasets draw in their own threads, so the moment at which one takes its seeds stands for all its draws."""
    graph = private.tracing_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None or sys._getframe(3).f_globals["__name__"].startswith("tensorflow.python.data.")

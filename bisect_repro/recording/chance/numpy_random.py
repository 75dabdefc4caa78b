"""Watching NumPy's global generator and private ones. All private NumPy names that we use are here."""

import ctypes
import sys
from collections import deque
from hashlib import blake2b
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from bisect_repro.recording.chance.draws import Seed, Stream
from bisect_repro.recording.chance.generators import GeneratorWatch
from bisect_repro.recording.hooking.built_in import as_bound, as_method
from bisect_repro.trace.events import Seeding
from bisect_repro.trace.generator_names import NUMPY_GLOBAL, NUMPY_PRIVATE

_MT19937_BYTES = 625 * 4
_NOT_DRAWS = {"seed", "get_state", "set_state", "spawn"}


class NumpyGenerators:
    """Generators take no weak references, but each makes a lock as it is built. That lock stands in for it."""

    def __init__(self, watch: GeneratorWatch, random: ModuleType) -> None:
        self._watch = watch
        self._random = random
        self._shared = random.mtrand._rand
        self._global = Stream(NUMPY_GLOBAL, watch.unseeded, shared=True)
        self._streams: WeakKeyDictionary[Any, Stream] = WeakKeyDictionary()
        self._built: WeakKeyDictionary[Any, Seed] = WeakKeyDictionary()
        self._entropy: deque[tuple[int, Seed]] = deque(maxlen=4096)

    def install(self) -> None:
        watch, random = self._watch, self._random
        self._watch_construction()
        for kind in (random.Generator, random.RandomState):
            for name in list(vars(kind)):
                method = getattr(kind, name, None)
                if callable(method) and not name.startswith("_") and name not in _NOT_DRAWS:
                    self._replace(kind, name, watch.watch_draws(method, self._stream_of, _state_of))
        legacy = random.RandomState
        self._replace(legacy, "seed", watch.watch_seeding(legacy.seed, self._seeded))
        self._replace(legacy, "set_state", watch.watch_seeding(legacy.set_state, self._restored))
        watch.also_poll(self._global, lambda: _state_of(self._shared))

    def _replace(self, kind: type, name: str, wrapper: Any) -> None:
        self._watch.methods.replace(kind, name, as_method(wrapper, kind))
        if kind is self._random.RandomState and hasattr(getattr(self._random, name, None), "__self__"):
            self._watch.functions.replace(self._random, name, as_bound(wrapper, self._shared))

    def _watch_construction(self) -> None:
        watch, module = self._watch, self._random.bit_generator
        lock_name = "RLock" if hasattr(module, "RLock") else "Lock"
        new_lock, new_entropy = getattr(module, lock_name), module.randbits

        def lock() -> Any:
            made = new_lock()
            if not watch.paused:
                self._built[made] = watch.seed_here(Seeding.SEEDED, None, sys._getframe().f_back)
            return made

        def randbits(bits: int) -> Any:
            entropy = new_entropy(bits)
            if not watch.paused:
                self._entropy.append((entropy, watch.seed_here(Seeding.ENTROPY, None, sys._getframe().f_back)))
            return entropy

        watch.wrappers += [lock, randbits]
        watch.methods.replace(module, lock_name, lock)
        watch.methods.replace(module, "randbits", randbits)

    def _stream_of(self, generator: Any) -> Stream:
        if generator is self._shared:
            return self._global
        bits = generator._bit_generator
        stream = self._streams.get(bits.lock)
        if stream is None:
            stream = self._streams[bits.lock] = Stream(NUMPY_PRIVATE, self._pinned(bits, self._first_seed(bits)))
        return stream

    def _pinned(self, bits: Any, seed: Seed) -> Seed:
        return self._watch.pinned(seed, lambda value: setattr(bits, "state", type(bits)(value).state))

    def _first_seed(self, bits: Any) -> Seed:
        entropy = getattr(bits.seed_seq, "entropy", None)
        if isinstance(entropy, int):
            for known, seed in reversed(self._entropy):
                if known == entropy:
                    return seed
        built = self._built.get(bits.lock)
        if isinstance(entropy, int) and entropy >= 2**100:  # no one types a seed this long
            return (built or Seed(Seeding.UNKNOWN))._replace(how=Seeding.ENTROPY)
        value = entropy if isinstance(entropy, int) and entropy < 2**64 else None
        return (built or Seed(Seeding.UNKNOWN))._replace(value=value)

    def _seeded(self, caller: FrameType | None, generator: Any, value: object = None) -> None:
        self._note(
            generator, self._watch.seed_here(Seeding.ENTROPY if value is None else Seeding.SEEDED, value, caller)
        )

    def _restored(self, caller: FrameType | None, generator: Any, *_: object) -> None:
        self._note(generator, self._watch.seed_here(Seeding.RESTORED, None, caller))

    def _note(self, generator: Any, seed: Seed) -> None:
        stream = self._stream_of(generator)
        self._watch.note_seed(stream, self._pinned(generator._bit_generator, seed))
        if stream.shared:
            stream.polled_state = _state_of(generator)


def _state_of(generator: Any) -> int:
    hasher, bits = blake2b(digest_size=8), generator._bit_generator
    if type(bits).__name__ == "MT19937":  # polled at each step, and its `state` takes ten times as long
        hasher.update(ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES))
        return int.from_bytes(hasher.digest(), "little")
    for value in bits.state["state"].values():
        hasher.update(value.tobytes() if hasattr(value, "tobytes") else repr(value).encode())
    return int.from_bytes(hasher.digest(), "little")

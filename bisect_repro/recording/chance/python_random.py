"""Watching Python's `random` module and private `random.Random` generators."""

import inspect
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from bisect_repro.recording.chance.draws import Stream
from bisect_repro.recording.chance.generators import GeneratorWatch
from bisect_repro.recording.core.stacks import Owner
from bisect_repro.recording.hooking.built_in import as_bound, as_method
from bisect_repro.recording.objects.inert import ByIdentity, is_a
from bisect_repro.trace.events import Seeding
from bisect_repro.trace.generator_names import PYTHON_GLOBAL, PYTHON_PRIVATE

_NOT_DRAWS = {"seed", "getstate", "setstate"}


def watch_python_random(watch: GeneratorWatch, random: ModuleType) -> None:
    shared, set_seed = random.seed.__self__, random.Random.seed
    own_seed_code = inspect.unwrap(set_seed).__code__
    streams: ByIdentity[Stream] = ByIdentity()
    shared_stream = streams.set(shared, Stream(PYTHON_GLOBAL, watch.unseeded, shared=True))

    def stream_of(generator: Any) -> Stream | None:
        if is_a(generator, random.SystemRandom):
            return None
        return streams.get(generator) or streams.set(generator, Stream(PYTHON_PRIVATE, watch.unseeded))

    def state_of(generator: Any) -> int:
        return hash(random.Random.getstate(generator)[1]) % 2**64  # tuples of integers hash alike in every process

    def note(caller: FrameType | None, generator: Any, how: Seeding, value: object) -> None:
        if stream := stream_of(generator):
            watch.note_seed(stream, watch.pinned(watch.seed_here(how, value, caller), partial(set_seed, generator)))
            if stream.shared:
                stream.polled_state = state_of(generator)

    def seeded(caller: FrameType | None, generator: Any, value: object = None, *_: object) -> None:
        note(caller, generator, Seeding.ENTROPY if value is None else Seeding.SEEDED, value)

    def seeded_beneath(method: FrameType | None, generator: Any, value: object = None) -> None:
        """Note a seed that reached the base class of `random.Random`.

        `random.seed` is left unwrapped once Numba is imported, but it still calls its base class's method.
        """
        caller = method.f_back if method and method.f_code is own_seed_code else None
        if caller and watch.stacks.owner(caller.f_code.co_filename) is not Owner.OURS:
            seeded(caller, generator, value)

    def restored(caller: FrameType | None, generator: Any, *_: object) -> None:
        note(caller, generator, Seeding.RESTORED, None)

    names = [name for name in random.__all__ if getattr(getattr(random, name), "__self__", None) is shared]
    wrappers = {
        name: watch.watch_draws(getattr(random.Random, name), stream_of, state_of)
        for name in names
        if name not in _NOT_DRAWS
    }
    wrappers["seed"] = watch.watch_seeding(random.Random.seed, seeded)
    wrappers["setstate"] = watch.watch_seeding(random.Random.setstate, restored)
    for name, wrapper in wrappers.items():
        watch.methods.replace(random.Random, name, as_method(wrapper, random.Random))
        watch.functions.replace(random, name, as_bound(wrapper, shared))
    base = random.Random.__base__
    watch.methods.replace(base, "seed", as_method(watch.watch_seeding(base.seed, seeded_beneath), base))
    watch.also_poll(shared_stream, lambda: state_of(shared))

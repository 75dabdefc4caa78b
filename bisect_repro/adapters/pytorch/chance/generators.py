"""PyTorch's generators: the default one of each device, and explicit ones."""

import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.advice import CPU_GENERATOR, DEVICE_GENERATOR, EXPLICIT_GENERATOR
from bisect_repro.adapters.pytorch.device.streams import capturing
from bisect_repro.adapters.pytorch.memory.tensors import ADDRESS_SPACE
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.inner_ops import run_op
from bisect_repro.recording.chance.draws import Draw, Seed, Stream
from bisect_repro.recording.core.stacks import Owner
from bisect_repro.trace.events import Seeding, Stack

_MAX_UNSEEDED = 1024
_MAX_UNSEEDED_STATES = 4096
_device_of = vars(torch.Generator)["device"].__get__


def state_of(generator: torch.Generator) -> int:
    """A digest of a generator's state, read past any method that a subclass overrides."""
    if _device_of(generator).type == "cuda":
        if capturing():
            return 0  # the offset cannot be read while a graph is captured
        return _cuda_state(generator, torch.Generator.get_offset(generator))
    with private.no_torch_function(), private.no_dispatch():
        state = torch.Generator.get_state(generator)
        start = state.data_ptr()
        return xxh3_64_intdigest(ADDRESS_SPACE[start : start + state.numel()])


def _cuda_state(generator: torch.Generator, offset: int) -> int:
    return xxh3_64_intdigest(f"{torch.Generator.initial_seed(generator)} {offset}".encode())


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda" and torch.cuda.is_initialized():
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return None


def generator_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that a random op with these arguments draws from."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
    device = kwargs.get("device") or next((value.device for value in args if isinstance(value, torch.Tensor)), "cpu")
    return default_generator(torch.device(device))


class Generators:
    """All threads have one of these between them. Its observer is the first thread's."""

    def __init__(self, observer: Observer) -> None:
        self.in_worker = False
        self._observer = observer
        self._watch = observer.context.generators
        self._streams: dict[int, Stream] = {}
        self._manual_seed = torch.Generator.manual_seed
        self._unseeded: dict[int, tuple[Stream, int]] = {}
        self._unseeded_states: set[tuple[Stream, int]] = set()
        self._held: dict[int, torch.Generator] = {}
        self._deferred: Seed | None = None

    def install(self) -> None:
        watch, kind = self._watch, torch.Generator
        watch.methods.replace(kind, "manual_seed", self._wrap(kind.manual_seed, Seeding.SEEDED))
        watch.methods.replace(kind, "seed", self._wrap(kind.seed, Seeding.ENTROPY))
        watch.methods.replace(kind, "set_state", self._wrap(kind.set_state, Seeding.RESTORED))
        for name in ("manual_seed", "manual_seed_all"):
            wrapper = self._wrap_deferring(getattr(torch.cuda, name))
            for owner in (torch.cuda, torch.cuda.random):
                self._observer.patches.replace(owner, name, wrapper)
        self.poll(())

    def stream_of(self, generator: torch.Generator, state: int | None = None) -> Stream:
        identity = private.generator_identity(generator)
        stream = self._streams.get(identity)
        if stream is not None:
            return stream
        on_cpu = identity == private.generator_identity(torch.default_generator)
        # CUDA's are seeded as it starts, before it counts as initialised.
        if on_cpu or identity in map(private.generator_identity, torch.cuda.default_generators):
            return self._streams.setdefault(identity, self._default_stream(generator, on_cpu))
        # We hold no object to watch for its death, and addresses are reused. An unbroken state shows it is the same.
        stream, last_state = self._unseeded.get(identity, (None, None))
        return stream if stream and last_state == state else Stream(EXPLICIT_GENERATOR, self._watch.unseeded)

    def _default_stream(self, generator: torch.Generator, on_cpu: bool) -> Stream:
        seed = self._watch.unseeded
        if seed.how is Seeding.UNKNOWN:
            seed = seed._replace(value=generator.initial_seed())
        if on_cpu:
            return Stream(CPU_GENERATOR, seed, shared=True)
        # Its seed is recorded at its first draw, so that neither the count of GPUs nor the time CUDA starts shows.
        stream = Stream(DEVICE_GENERATOR, seed)
        if seed.how is Seeding.NEVER and torch.cuda.is_initialized():
            stream.polled_state = _cuda_state(generator, 0)
        return stream

    def drew(
        self, observer: Observer, generator: torch.Generator, stream: Stream, event: int, draw: Draw, state_after: int
    ) -> None:
        """Take note of a draw that an observer has recorded as this event."""
        observer.context.generator_events.link(stream, event)
        self._watch.note_op(observer.task, stream, draw)
        self._remember_if_unseeded(stream, draw.state)
        self._moved(generator, stream, state_after)

    def run_unrecorded_draw(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> Any:
        """Run a random op of a thread that has no recording, and note its line."""
        generator, before = None, 0
        with self._observer.guard:
            generator = None if self._watch.paused else generator_of(args, kwargs)
            before = state_of(generator) if generator else 0
        result = run_op(op, *args, **kwargs)
        with self._observer.guard:
            if generator and (after := state_of(generator)) != before:
                stream = self.stream_of(generator, before)
                self._watch.note_draw(stream, op.overloadpacket.__name__, lambda: before, caller)
                self._moved(generator, stream, after)
        return result

    def _moved(self, generator: torch.Generator, stream: Stream, state_after: int) -> None:
        identity = private.generator_identity(generator)
        if identity not in self._streams:
            if len(self._unseeded) > _MAX_UNSEEDED:
                self._unseeded.clear()
            self._unseeded[identity] = stream, state_after

    def poll(self, stack: Stack) -> None:
        """Without ops to watch, draws show only as a state that has moved since the last look."""
        if not self._observer.tracks_ops:
            for generator in default_generators():
                stream, state = self.stream_of(generator), state_of(generator)
                self._remember_if_unseeded(stream, state)
                self._watch.poll_one(stream, state, stack)

    def _wrap(self, original: Callable[..., Any], how: Seeding) -> Callable[..., Any]:
        watch = self._watch

        def seed(generator: torch.Generator, /, *args: Any, **kwargs: Any) -> Any:
            if watch.paused:
                return original(generator, *args, **kwargs)
            before = None
            with self._observer.guard:
                before = state_of(generator)
            result = original(generator, *args, **kwargs)
            with self._observer.guard:
                self._seeded(generator, how, before, sys._getframe().f_back)
            return result

        watch.wrappers.append(seed)
        return seed

    def _wrap_deferring(self, original: Callable[..., None]) -> Callable[..., None]:
        """Until CUDA starts these only queue the seed, so its line must be remembered."""

        @wraps(original)
        def seed(*args: Any, **kwargs: Any) -> None:
            if not (self._watch.paused or torch.cuda.is_initialized()):
                with self._observer.guard:
                    self._deferred = self._watch.seed_here(Seeding.SEEDED, None, sys._getframe().f_back)
            original(*args, **kwargs)

        private.hide_from_dynamo(seed)
        return seed

    def _seeded(self, generator: torch.Generator, how: Seeding, before: int | None, caller: FrameType | None) -> None:
        watch, identity = self._watch, private.generator_identity(generator)
        stream = self.stream_of(generator, before)
        if identity not in self._streams:
            self._streams[identity] = stream
            self._forget_when_freed(generator, identity)
        value = torch.Generator.initial_seed(generator) if how is Seeding.SEEDED else None
        seed = watch.seed_here(how, value, caller, before if how is Seeding.RESTORED else None)
        if before is not None:
            self._remember_if_unseeded(stream, before)
        if how is Seeding.RESTORED and (stream, state_of(generator)) in self._unseeded_states:
            seed = seed._replace(how=Seeding.NEVER, state_before=None)  # as when `fork_rng` ends
        if self._deferred and how is Seeding.SEEDED and stream.name == DEVICE_GENERATOR:
            seed = seed if torch.cuda.is_initialized() else self._deferred._replace(value=seed.value)
        seed = watch.pinned(seed, partial(self._manual_seed, generator))
        polled = stream.name != EXPLICIT_GENERATOR and not self._observer.tracks_ops and not self.in_worker
        if polled and before is not None:
            watch.poll_one(stream, before, seed.stack)
        self._note_seed(stream, seed)
        if polled:
            stream.polled_state = state_of(generator)
        if self.in_worker and _called_by_user(self._observer, caller):
            # A worker's ops are not recorded, so its own seeding stands in for the draws that follow.
            self._observer.context.threads.first.drawer.sink.drew(
                stream, Draw("draws", state_of(generator), seed.stack)
            )

    def _remember_if_unseeded(self, stream: Stream, state: int) -> None:
        if stream.seed.how is Seeding.NEVER and len(self._unseeded_states) < _MAX_UNSEEDED_STATES:
            self._unseeded_states.add((stream, state))

    def _forget_when_freed(self, generator: torch.Generator, identity: int) -> None:
        try:
            weakref.finalize(generator, self._streams.pop, identity, None).atexit = False
        except TypeError:  # older versions take no weak reference, so hold it and its address is not reused
            self._held[identity] = generator
            if len(self._held) % _MAX_UNSEEDED == 0:
                for unused in [key for key in self._held if sys.getrefcount(self._held[key]) <= 2]:
                    del self._held[unused], self._streams[unused]

    def _note_seed(self, stream: Stream, seed: Seed) -> None:
        """Activation checkpointing restores generators during backward, which on a GPU runs in another thread."""
        observer = self._observer
        self._watch.note_seed(stream, seed, observer.task if observer.on_device_thread() else None)


def _called_by_user(observer: Observer, frame: FrameType | None) -> bool:
    """Whether the user's code runs between this frame and the worker's loop."""
    while frame and (owner := observer.stacks.owner(frame.f_code.co_filename)) is not Owner.OURS:
        if owner is Owner.USER:
            return True
        frame = frame.f_back
    return False

"""The dropout inside cuDNN's RNNs, which draws from a state of its own.

PyTorch seeds that state from the CUDA generator at the first call, and again after each seeding or restoring of that
generator. Every call in training mode then moves it. Its bytes have gaps, so it is known by its seed and its calls.
"""

from types import FrameType
from typing import Any

from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch.advice import RNN_DROPOUT
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.recording.chance.draws import Seed, Stream
from bisect_repro.trace.events import Seeding


class RnnDropout:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._stream = Stream(RNN_DROPOUT, Seed(Seeding.UNKNOWN, ()))
        self._state = 0

    def after_op(self, arguments: dict[str, Any], caller: FrameType | None) -> tuple[Stream, int] | None:
        """The stream and its state before the op, if the op drew from it."""
        context = self._observer.context
        if "dropout_seed" in arguments:
            self._stream.seed = context.generators.seed_here(Seeding.SEEDED, arguments["dropout_seed"], caller)
            context.generator_events.seeded(self._stream, self._stream.seed)
            self._state = xxh3_64_intdigest(str(arguments["dropout_seed"]).encode())
            return None
        if not (arguments["train"] and arguments["dropout"] > 0 and arguments["num_layers"] > 1):
            return None
        before = self._state
        self._state = xxh3_64_intdigest(f"{before} {tuple(arguments['input'].shape)}".encode())
        return self._stream, before

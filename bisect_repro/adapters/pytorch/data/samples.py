"""What a batch is made of: its samples with their indices, and what the functions that made the first ones returned."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.recording.data.samples import SampleDigests, Stages, describe_function
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.notes import Fetch, Stage

_MAX_BYTES = 4 * 2**20  # of notes about samples, in one capture
_BYTES_FOR_A_SAMPLE = 30
_BYTES_FOR_A_STAGE = 200
_TENSORS_THAT_NAME_A_BATCH = 8


class Samples:
    def __init__(
        self, observer: Observer, note: Callable[[CaptureNote], None], bytes_noted: Callable[[], int] | None = None
    ) -> None:
        """Workers come and go, so they are given `bytes_noted`, which counts those of them all."""
        self._observer = observer
        self._note = note
        self._own_bytes = 0
        self._bytes_noted = bytes_noted or (lambda: self._own_bytes)
        self._digests = SampleDigests(is_tensor, self._digest_tensor)
        self._stages: ByIdentity[Stages] = ByIdentity()  # by fetcher, of which each pass over the data has its own

    def watch_worker(self) -> None:
        """Hook a worker, which has no adapter any more, for as long as it lives."""
        for owner, name in private.FETCHES:
            hook = self._fetch_in_worker(getattr(owner, name))
            self._observer.context.generators.methods.replace(owner, name, hook)

    def _fetch_in_worker(self, original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda fetcher, indices: self.fetch(original, fetcher, indices)

    def fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if self._bytes_noted() > _MAX_BYTES:
            return original(fetcher, indices)
        stages = self._stages.get(fetcher) or self._stages.set(fetcher, Stages(self._observer.stacks, self._digests))
        collate = fetcher.collate_fn
        digests: list[tuple[int, int]] = []

        def look_and_collate(samples: Any) -> Any:
            stages.stop()
            with suppress(Exception):  # these notes only add detail, so they must not end the recording
                is_batch = fetcher.auto_collation and type(samples) is list
                digests.extend(map(self._digests.of, samples if is_batch else [samples]))
            return collate(samples)

        fetcher.collate_fn = look_and_collate
        try:
            self._start(stages)
            batch = original(fetcher, indices)
        finally:
            stages.stop()
            fetcher.collate_fn = collate
        with suppress(Exception):  # these notes only add detail, so they must not end the recording
            self._note_batch(batch, indices, digests, collate, stages.take())
        return batch

    def _start(self, stages: Stages) -> None:
        def profile(frame: FrameType, event: str, value: Any) -> None:
            if event == "return" and not private.dynamo_is_on():
                with suppress(Exception):  # an error here would be raised in the user's function
                    ends_a_sample = frame.f_back is not None and frame.f_back.f_code.co_filename == private.FETCH_FILE
                    stages.returned(frame, value, ends_a_sample=ends_a_sample)

        for function in (profile, private.dynamo_is_on):
            private.hide_from_dynamo(function)
        if stages.has_room and sys.getprofile() is None:
            stages.start(profile)

    def _note_batch(
        self, batch: Any, indices: Any, digests: list[tuple[int, int]], collate: Any, stages: list[Stage]
    ) -> None:
        tensors = [tensor for _, tensor in leaves(batch, "", is_tensor)][:_TENSORS_THAT_NAME_A_BATCH]
        listed = indices if type(indices) is list else [indices]
        fetch = Fetch(
            batch=[self._digest_tensor(tensor) for tensor in tensors],
            indices=listed if all(type(index) is int for index in listed) else [],
            samples=digests,
            collated_by=describe_function(collate, self._observer.stacks),
            stages=stages,
        )
        self._own_bytes += _BYTES_FOR_A_SAMPLE * len(digests) + _BYTES_FOR_A_STAGE * (len(stages) + 1)
        self._note(fetch)

    def _digest_tensor(self, tensor: torch.Tensor) -> int:
        with private.no_torch_function(), private.no_dispatch():
            return self._observer.look_quietly("", tensor).digest if tensor.is_cpu else 0

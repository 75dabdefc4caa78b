"""The CUDA streams on which we read. We make none of them wait, since that may be the wait that a script forgot."""

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.layouts import Layout
from bisect_repro.trace.events import Settings
from bisect_repro.trace.facts import Fact

Stream = int | None  # its number, which is 0 for a GPU's default stream. None for the host and for other devices


def current_stream(layout: Layout) -> Stream:
    return None if layout.gpu is None else private.current_stream(layout.gpu)


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Streams:
    def __init__(self) -> None:
        self.latest_gpu: int | None = None
        self._known: dict[tuple[int, int], torch.Stream] = {}
        self._used: set[tuple[int, int]] = set()
        self._settings: dict[int, Settings] = {0: ()}

    def use(self, layout: Layout) -> Stream:
        """Note that a read of ours is launched on the current stream."""
        gpu = layout.gpu
        if gpu is None:
            return None
        stream = private.current_stream(gpu)
        if (gpu, stream) not in self._known:
            self._known[gpu, stream] = torch.accelerator.current_stream(gpu)
        self._used.add((gpu, stream))
        self.latest_gpu = gpu
        return stream

    def setting(self) -> Settings:
        """Numbers the current stream in the order of first use, unless it is the default."""
        if self.latest_gpu is None:
            return ()
        stream = private.current_stream(self.latest_gpu)
        if stream not in self._settings:
            self._settings[stream] = ((Fact.STREAM, len(self._settings)),)
        return self._settings[stream]

    def wait_for_reads(self) -> None:
        """Not for the whole device: a receive that NCCL has begun may end only after this process goes on to send."""
        while self._used:
            self._known[self._used.pop()].synchronize()

    def has_arrived(self, tensor: torch.Tensor) -> bool:
        """A non-blocking copy to pinned host memory returns before it is done. This waits for it, if it may."""
        if self.latest_gpu is None or not tensor.is_pinned():
            return True
        if capturing():
            return False
        for gpu in {gpu for gpu, _ in self._known}:
            torch.accelerator.current_stream(gpu).synchronize()
        return True

"""Keeps our reads of GPU memory in order with the program's work, whichever CUDA stream each is on."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device.index) if device.type == "cuda" else None


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Streams:
    def __init__(self) -> None:
        self.gpus: set[torch.device] = set()
        self._used: set[torch.Stream] = set()
        self._homes: WeakKeyDictionary[torch.UntypedStorage, torch.Stream] = WeakKeyDictionary()

    @contextmanager
    def reading(self, tensor: torch.Tensor) -> Iterator[bool]:
        """A program may take a view on one stream while another writes or frees the memory, but we read the view.

        So a read takes its turn on the stream where that memory was first seen. Gives whether that is another.
        """
        stream = current_stream(tensor.device)
        if stream is None:
            yield False
            return
        self.gpus.add(tensor.device)
        self._used.add(stream)
        home = self._homes.setdefault(tensor.untyped_storage(), stream)
        if home == stream:
            yield False
            return
        stream.wait_stream(home)
        yield True
        home.wait_stream(stream)

    def wait_for_reads(self) -> None:
        """Not for the whole device: a receive that NCCL has begun may end only after this process goes on to send."""
        while self._used:
            self._used.pop().synchronize()

    def has_arrived(self, tensor: torch.Tensor) -> bool:
        """A non-blocking copy to pinned host memory returns before it is done. This waits for it, if it may."""
        if not tensor.is_pinned():
            return True
        if capturing():
            return False
        for stream in filter(None, map(current_stream, list(self.gpus))):
            stream.synchronize()
        return True

"""Gathers many tensors in one buffer on their device, so that a single product digests them all.

It runs for every op, and each view of a tensor costs as much as a dozen lines of Python. So sizes are kept as numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from bisect_repro.adapters.pytorch.device.formulas import ROW, ROWS_TOGETHER, row_sums
from bisect_repro.recording.core.memo import Memo

_ROWS = 2**10  # of the buffer, which is 8 MB
_LARGE = ROW * ROWS_TOGETHER  # bytes; from this size on, a tensor is read where it lies
_ALIGNMENT = 16

Bytes = tuple[torch.UntypedStorage, int, int]  # the offset and the size, in a storage


class Rows(NamedTuple):
    """The rows that hold one digest's bytes."""

    digest: int  # its position among those that wait
    start: int
    stop: int


class Tray:
    """It belongs to one stream, which keeps its copies and its products in order."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            self._buffer = torch.zeros(_ROWS * ROW, dtype=torch.int8, device=device)
            zeros = torch.zeros(ROW, dtype=torch.int8, device=device)
        self._padding: Memo[int, torch.Tensor] = Memo(lambda size: zeros[:size], ROW)
        self._pieces: list[torch.Tensor] = []  # that are still to be copied
        self._copied = self._promised = 0  # rows
        self._places: list[Rows] = []
        self._done: list[tuple[torch.Tensor, list[Rows]]] = []

    def add(self, digest: int, parts: Sequence[Bytes]) -> None:
        """The bytes must not change before `copy` is called."""
        parts = [piece for part in parts for piece in self._shrunk(part)]
        size = sum(part[2] for part in parts)
        if size > _ROWS * ROW:  # a wrapper of very many tensors
            parts = self._shrunk(bytes_of(torch.cat([self._view(*part) for part in parts])))
            size = sum(part[2] for part in parts)
        rows = -(-size // ROW)
        if self._promised + rows > _ROWS:
            self._sum()
        self._pieces += [self._view(*part) for part in parts if part[2]]
        if size % ROW:
            self._pieces.append(self._padding[-size % ROW])
        self._places.append(Rows(digest, self._promised, self._promised + rows))
        self._promised += rows

    def _shrunk(self, part: Bytes) -> list[Bytes]:
        """Bytes that stand for these: the sums of the bulk, 256 times smaller, and then what was left over."""
        storage, offset, size = part
        left_over = size % _LARGE
        if size == left_over:
            return [part]
        bulk = self._view(storage, offset, size - left_over).view(-1, ROW)
        sums = row_sums(bulk.clone() if offset % _ALIGNMENT else bulk)
        return [*self._shrunk(bytes_of(sums)), (storage, offset + size - left_over, left_over)]

    def _view(self, storage: torch.UntypedStorage, offset: int, size: int) -> torch.Tensor:
        """From the storage, which knows nothing of autograd, subclasses or lazy conjugation."""
        return self._buffer.new_empty(0).set_(storage, offset, (size,), (1,))

    def copy(self) -> None:
        if self._promised > self._copied:
            torch.cat(self._pieces, out=self._buffer[self._copied * ROW : self._promised * ROW])
        self._pieces, self._copied = [], self._promised

    def _sum(self) -> None:
        self.copy()
        if self._places:
            rows = max(-(-self._promised // ROWS_TOGETHER), 1) * ROWS_TOGETHER
            self._done.append((row_sums(self._buffer[: rows * ROW].view(rows, ROW)), self._places))
        self._places, self._copied, self._promised = [], 0, 0

    def take(self) -> list[tuple[torch.Tensor, list[Rows]]]:
        """The sums of all rows so far, with the digests that they belong to."""
        self._sum()
        done, self._done = self._done, []
        return done


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """A tensor's values in row-major order. They are copied only if they are stored otherwise."""
    dense = tensor.contiguous()
    return dense.untyped_storage(), int(dense.storage_offset()) * dense.itemsize, dense.nbytes

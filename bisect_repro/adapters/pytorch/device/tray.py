"""Gathers many tensors in one buffer on their device, so that a single product digests them all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from bisect_repro.adapters.pytorch.device.formulas import ROW, ROWS_TOGETHER, row_sums

_ROWS = 2**10  # of the buffer, which is 8 MB
_LARGE = ROW * ROWS_TOGETHER  # bytes; from this size on, a tensor is read where it lies
_ALIGNMENT = 16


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
            self._zeros = torch.zeros(ROW, dtype=torch.int8, device=device)
        self._pieces: list[torch.Tensor] = []  # that are still to be copied
        self._copied = self._promised = 0  # rows
        self._places: list[Rows] = []
        self._done: list[tuple[torch.Tensor, list[Rows]]] = []

    def add(self, digest: int, tensors: Sequence[torch.Tensor]) -> None:
        """Take contiguous, one-dimensional tensors. They must not change before `copy` is called."""
        pieces = [piece for tensor in tensors for piece in _shrunk(tensor.view(torch.int8)) if len(piece)]
        if sum(map(len, pieces)) > _ROWS * ROW:  # a wrapper of very many tensors
            pieces = _shrunk(torch.cat(pieces))
        size = sum(map(len, pieces))
        rows = -(-size // ROW)
        if self._promised + rows > _ROWS:
            self._sum()
        self._pieces += [*pieces, self._zeros[: rows * ROW - size]]
        self._places.append(Rows(digest, self._promised, self._promised + rows))
        self._promised += rows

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


def _shrunk(data: torch.Tensor) -> list[torch.Tensor]:
    """Bytes that stand for these: the sums of the bulk, 256 times smaller, and then what was left over."""
    bulk = len(data) - len(data) % _LARGE
    if not bulk:
        return [data]
    if data.storage_offset() % _ALIGNMENT:
        data = data.clone()
    sums = row_sums(data[:bulk].view(-1, ROW))
    return [*_shrunk(sums.view(-1).view(torch.int8)), data[bulk:]]

"""Finishes the sketches of small tensors many at a time. One alone costs more in calls to NumPy than in arithmetic."""

import math

import numpy as np

from bisect_repro.trace.arrays import FLOAT32, Array
from bisect_repro.trace.layout import Form
from bisect_repro.trace.sketch import BLOCK, WIDTH, finish_sketches, sketch, sum_columns
from bisect_repro.trace.writer import Writer

_ROOM = 32  # sketches, whose sums take 4 kB each


class Sketches:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._sums = np.zeros((_ROOM, 2, WIDTH), np.float32)
        self._latest: tuple[object, Array] | None = None
        self._waiting: list[tuple[int, int]] = []  # the event and the slot of each

    def add(self, event: int, position: int, array: Array, digest: int = 0) -> None:
        """The sketch reaches the writer now, or at the next `finish`. `digest` is that of the array, if it is known."""
        if len(self._waiting) == _ROOM:
            self.finish()
        if array.size <= BLOCK and array.dtype == FLOAT32:
            sums = self._sums[len(self._waiting)]
            sums.fill(0)
            sum_columns(array.ravel(), sums)
            if math.isfinite(np.vdot(sums, sums)):  # so that no later sum can overflow either
                self._waiting.append((event, position))
                return
        self._writer.keep(event, position, Form.SKETCH, self._sketch_now(array, digest))

    def _sketch_now(self, array: Array, digest: int) -> Array:
        """A block's output is also that of its last layer, and likewise its gradient, so the last sketch is kept."""
        identity = digest, array.dtype, array.size
        if not digest or self._latest is None or self._latest[0] != identity:
            self._latest = identity, sketch(array)
        return self._latest[1]

    def finish(self) -> None:
        if self._waiting:
            self._writer.keep_each(self._waiting, Form.SKETCH, finish_sketches(self._sums[: len(self._waiting)]))
            self._waiting = []

"""Sketches small tensors many at a time. One alone costs more in calls to NumPy than in arithmetic."""

import numpy as np

from bisect_repro.trace.arrays import Array
from bisect_repro.trace.layout import Form
from bisect_repro.trace.sketch import BLOCK, WIDTH, sketch, sketch_each
from bisect_repro.trace.writer import Writer

_ROOM = 8 * BLOCK  # 2.5 MB, which stays in the processor's cache
_FLOAT32 = np.dtype(np.float32)


class Sketches:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._copies = np.empty(_ROOM, np.float32)
        self._used = 0
        self._latest: tuple[object, Array] | None = None
        self._waiting: list[tuple[int, int, int, int]] = []  # the event, the slot, and where the copy starts and stops

    def add(self, event: int, position: int, array: Array, digest: int = 0) -> None:
        """The sketch reaches the writer now, or at the next `finish`. `digest` is that of the array, if it is known."""
        size = array.size
        if size > BLOCK or array.dtype != _FLOAT32:
            self._writer.keep(event, position, Form.SKETCH, self._sketch_now(array, digest))
            return
        if self._used + size > _ROOM:
            self.finish()
        start, stop = self._used, self._used + size
        self._copies[start:stop] = array.reshape(size)
        self._used = stop + -size % WIDTH
        self._waiting.append((event, position, start, stop))

    def _sketch_now(self, array: Array, digest: int) -> Array:
        """A block's output is also that of its last layer, and likewise its gradient, so the last sketch is kept."""
        identity = digest, array.dtype, array.size
        if not digest or self._latest is None or self._latest[0] != identity:
            self._latest = identity, sketch(array)
        return self._latest[1]

    def finish(self) -> None:
        if not self._waiting:
            return
        sketches = sketch_each(self._copies, [(start, stop) for _, _, start, stop in self._waiting])
        for (event, position, _, _), its_sketch in zip(self._waiting, sketches, strict=True):
            self._writer.keep(event, position, Form.SKETCH, its_sketch)
        self._waiting, self._used = [], 0

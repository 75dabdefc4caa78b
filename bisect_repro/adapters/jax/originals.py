"""Finds the result of which a new array is a copy. A move to another device, or out to NumPy and back, is no op."""

from typing import Any

import jax
import numpy as np

from bisect_repro.adapters.jax import device, private
from bisect_repro.adapters.jax.arrays import Seen, is_array, to_numpy
from bisect_repro.recording.compiled import xla_math
from bisect_repro.recording.compiled.xla_queue import XlaQueue

_MAX_REMEMBERED = 50_000
_FEW_VALUES = 2**14  # which NumPy digests in about the time of a launch

_Type = tuple[str, tuple[int, ...]]  # a dtype and a shape


class Originals:
    def __init__(self, queue: XlaQueue) -> None:
        self._queue = queue
        self.by_digest: dict[int, Seen] = {}
        self._unread: list[Seen] = []  # digested on a device
        self._types_on_device: set[_Type] = set()

    def make_room(self) -> None:
        if len(self.by_digest) + len(self._unread) > _MAX_REMEMBERED:
            self.by_digest, self._unread, self._types_on_device = {}, [], set()

    def add_unread(self, result: Seen) -> None:
        """Note a result whose digest is still on a device. Any other goes straight into `by_digest`."""
        self._unread.append(result)
        self._types_on_device.add(result.spec[:2])

    def of(self, value: Any, seen: Seen) -> Seen | None:
        """This waits for a device only if it has given a result of the same shape and type."""
        original = None if seen.spec.digest else self.by_digest.get(seen.digest)
        if original is None and seen.spec[:2] in self._types_on_device and not seen.spec.note:
            digest = seen.digest if seen.spec.digest else self._as_on_a_device(value)
            self.by_digest.update((int(result.digest), result) for result in self._unread)
            self._unread = []
            original = self.by_digest.get(int(digest))
        return original if original and original.spec[:2] == seen.spec[:2] else None

    def _as_on_a_device(self, value: Any) -> int:
        values = np.asarray(to_numpy(value))
        if values.size < _FEW_VALUES or is_array(value) or jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
            return xla_math.digest_of([xla_math.sums_on_host(values)])
        with private.apart_from_the_script():
            uploaded = jax.device_put(values)
        return self._queue.digest(device.parts_of(uploaded))

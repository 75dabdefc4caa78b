"""A few sums of a tensor that can be moved to any place in a larger one, so that its pieces' sums add up to its own.

Along each of two axes, a value goes into the bucket `index % PERIOD`, with a sign that flips at every period. Moving a
piece only turns its buckets round. So a rank need not know where its piece belongs when it records it.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from bisect_repro.trace.arrays import Array, as_real
from bisect_repro.trace.events import Slot

PERIOD = 7


def kept_axes(slot: Slot) -> int:
    """How many of a tensor's first axes stay whole. An activation keeps its rows and positions, and a weight none."""
    if slot.holds:
        return 0
    return 2 if len(slot.shape) == 3 else 1


def can_be_folded(slot: Slot) -> bool:
    return "float" in slot.dtype and len(slot.shape) > kept_axes(slot) and min(slot.shape) > 0


def folded_shape(shape: tuple[int, ...], kept: int) -> tuple[int, ...]:
    return *shape[:kept], PERIOD, PERIOD if len(shape) > kept + 1 else 1


def fold(values: Array, kept: int) -> Array:
    """The first axis after those that are kept is folded, and so are all further ones together."""
    shape = values.shape
    rows, columns = shape[kept], math.prod(shape[kept + 1 :])
    with np.errstate(all="ignore"):
        if len(shape) == kept + 1:
            sums = as_real(values).reshape(-1, rows) @ _buckets(0, rows)
        else:
            across = as_real(values).reshape(-1, columns) @ _buckets(0, columns)
            sums = _buckets(0, rows).T @ across.reshape(-1, rows, PERIOD)
    folded: Array = sums.reshape(folded_shape(shape, kept))
    return folded


def stored_fold(values: Array, slot: Slot) -> Array:
    return fold(values, kept_axes(slot)).astype(stored_as(slot))


def stored_as(slot: Slot) -> np.dtype[Any]:
    return np.dtype("<f8" if slot.dtype == "float64" else "<f4")


def moved(folded: Array, rows: int, columns: int) -> Array:
    """The fold of a piece that begins so far into the whole."""
    with np.errstate(all="ignore"):
        down: Array = _buckets(rows, PERIOD).T @ folded
        return down @ _buckets(columns, PERIOD) if columns else down


@lru_cache(maxsize=32)
def _buckets(start: int, length: int) -> Array:
    turns, buckets = np.divmod(np.arange(start, start + length), PERIOD)
    signs = np.zeros((length, PERIOD), np.float32)
    signs[np.arange(length), buckets] = 1 - 2 * (turns % 2)
    return signs

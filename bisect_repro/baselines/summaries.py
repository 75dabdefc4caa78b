"""A few numbers for each tensor: enough to estimate how far it has moved, and too few to give its values away.

A capture's sketch will not do. It is ten times the size, and the sketch of a small tensor is its values.
"""

import math
from functools import cache
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from bisect_repro.trace.events import Slot
from bisect_repro.trace.sketch import BUCKETS

_SUMS = 7
_FEWEST_SUMS = 3  # with fewer, a large error would too often cancel out
_SHARE_OF_THE_LENGTH = 0.3  # more would make every relative error look smaller than it is
_LENGTH, _NOT_FINITE = _SUMS, _SUMS + 1  # the places that follow the sums
WIDTH = _SUMS + 2

_DOUBLE_PRECISION = ("float64", "complex128")
_BITS_OF_A_FLOAT32 = np.uint64(2**64 - 2**29)


@cache
def _weights() -> NDArray[np.float64]:
    """Spread evenly around 0, with variance 1. A hash gives the same ones in every version of NumPy."""
    numbers = np.frombuffer(shake_128(b"baseline").digest(2 * _SUMS * BUCKETS), "<i2")
    return numbers.reshape(_SUMS, BUCKETS).astype(np.float64) * (math.sqrt(3) / 2**15)


def summarise(sketch: NDArray[np.float64], slot: Slot) -> NDArray[np.float64]:
    """Weighted sums of a tensor's sketch, a share of its length, and NaN if it is not all finite.

    The sums keep distances on average. The length keeps a summary from being near zero by chance, which would
    make a small error look large beside it.
    """
    is_finite = np.isfinite(sketch)
    finite = np.where(is_finite, sketch, 0.0)
    count = min(max(math.prod(slot.shape) // 2, _FEWEST_SUMS), _SUMS)
    summary = np.zeros(WIDTH)
    with np.errstate(over="ignore", invalid="ignore"):
        summary[:count] = (_weights()[:count] * finite).sum(axis=1) / math.sqrt(count)
    summary[_LENGTH] = _SHARE_OF_THE_LENGTH * math.hypot(*finite)
    summary[_NOT_FINITE] = 0.0 if is_finite.all() else math.nan
    if slot.dtype in _DOUBLE_PRECISION:
        return summary
    # Further digits are noise, and would double the room that a summary takes.
    return (summary.view(np.uint64) & _BITS_OF_A_FLOAT32).view(np.float64)


def as_sketch(summary: NDArray[np.float64]) -> NDArray[np.float64]:
    """A sketch that is as far from another made by this function as their summaries are."""
    sketch = np.zeros(BUCKETS, "<f8")
    sketch[:WIDTH] = summary
    return sketch

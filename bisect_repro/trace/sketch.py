"""A few numbers from which the distance between two tensors can be estimated.

Each value is multiplied by a fixed random sign and added to the bucket `index % BUCKETS`. The map is linear and keeps
lengths on average, so the distance between two sketches estimates the distance between the tensors. Neighbours go to
different buckets and their number is prime, so an error held by one row or one column still spreads over all of them.
"""

from functools import cache
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from bisect_repro.trace.arrays import Array, as_real

BUCKETS = 31
_WIDTH = BUCKETS * 16  # wide rows let NumPy vectorise the sum
_ROWS = 64
_BLOCK = _WIDTH * _ROWS
_BLOCK_SIGNS = 1024


@cache
def _signs(label: str, rows: int, columns: int) -> NDArray[np.float32]:
    # A hash, unlike a NumPy generator, gives the same signs in every version and language.
    bits = np.unpackbits(np.frombuffer(shake_128(label.encode()).digest(rows * columns // 8), np.uint8))
    return (1 - 2 * bits.astype(np.float32)).reshape(rows, columns)


def sketch(array: Array) -> NDArray[np.float64]:
    values = as_real(array)
    with np.errstate(all="ignore"):
        buckets = _buckets(values)
        if values.dtype == np.float32 and not np.isfinite(buckets).all():
            return _buckets(values.astype(np.float64))  # the sum may have overflowed though every value is finite
    return buckets


def _buckets(values: Array) -> NDArray[np.float64]:
    signs = _signs("values", _ROWS, _WIDTH)
    blocks, rest = divmod(len(values), _BLOCK)
    rows, tail = divmod(rest, _WIDTH)
    sums = np.zeros((blocks + 1, _WIDTH))
    start = blocks * _BLOCK
    if blocks:
        sums[:blocks] = np.einsum("brw,rw->bw", values[:start].reshape(blocks, _ROWS, _WIDTH), signs)
    if rows:
        sums[blocks] = np.einsum("rw,rw->w", values[start : len(values) - tail].reshape(rows, _WIDTH), signs[:rows])
    if tail:
        sums[blocks, :tail] += values[-tail:] * signs[rows, :tail]
    if blocks:
        sums[1:] *= _signs("blocks", _BLOCK_SIGNS, _WIDTH)[np.arange(blocks) % _BLOCK_SIGNS]
    buckets: NDArray[np.float64] = sums.reshape(-1, BUCKETS).sum(axis=0)
    return buckets

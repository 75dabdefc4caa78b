"""A few numbers from which the distance between two tensors can be estimated.

Each value is multiplied by a fixed random sign and added to the bucket `index % BUCKETS`. The map is linear and keeps
lengths on average, so the distance between two sketches estimates the distance between the tensors. Neighbours go to
different buckets and their number is prime, so an error held by one row or one column still spreads over all of them.
"""

import math
from functools import cache
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from bisect_repro.trace.arrays import Array, as_real

BUCKETS = 31
WIDTH = BUCKETS * 16  # wide rows let NumPy vectorise the sum
_ROWS = 160
BLOCK = WIDTH * _ROWS
MEASURED_EVERY = 10  # steps, for the tensors inside a model, once a run is long


def _signs(label: str, rows: int) -> NDArray[np.float32]:
    # A hash, unlike a NumPy generator, gives the same signs in every version and language.
    bits = np.unpackbits(np.frombuffer(shake_128(label.encode()).digest(rows * WIDTH // 8), np.uint8))
    return (1 - 2 * bits.astype(np.float32)).reshape(rows, WIDTH)


@cache
def value_signs() -> NDArray[np.float32]:
    return _signs("values", _ROWS)


@cache
def block_signs() -> NDArray[np.float32]:
    """Every block uses the same signs, so its sums get a second set. The first block's are all positive."""
    signs = _signs("blocks", 256)
    signs[0] = 1
    return signs


def sketch(array: Array) -> NDArray[np.float64]:
    values = as_real(array)
    with np.errstate(all="ignore"):
        buckets = _buckets(values)
        if not math.isfinite(sum(buckets.tolist())) and values.dtype == np.float32:
            return _buckets(values.astype(np.float64))  # the sum may have overflowed though every value is finite
    return buckets


def sum_columns(values: NDArray[np.float32], sums: NDArray[np.float32]) -> None:
    """Begin the sketch of no more than a block of values, in two rows of zeros. `finish_sketches` ends many at once."""
    signs = value_signs()
    rows, tail = divmod(len(values), WIDTH)
    if rows:
        np.einsum("rw,rw->w", values[: rows * WIDTH].reshape(rows, WIDTH), signs[:rows], out=sums[0])
    if tail:
        np.einsum("w,w->w", values[-tail:], signs[rows, :tail], out=sums[1, :tail])


def finish_sketches(sums: NDArray[np.float32]) -> NDArray[np.float64]:
    columns = sums[:, 0] + sums[:, 1]
    sketches: NDArray[np.float64] = np.add.reduce(columns.reshape(len(sums), -1, BUCKETS), 1, np.float64)
    return sketches


def _buckets(values: Array) -> NDArray[np.float64]:
    signs = value_signs()
    blocks, rest = divmod(len(values), BLOCK)
    rows, tail = divmod(rest, WIDTH)
    start = blocks * BLOCK
    sums = np.einsum("rw,rw->w", values[start : len(values) - tail].reshape(rows, WIDTH), signs[:rows])
    if tail:
        sums[:tail] += values[-tail:] * signs[rows, :tail]
    if blocks:
        whole = np.einsum("brw,rw->bw", values[:start].reshape(blocks, _ROWS, WIDTH), signs)
        second = block_signs().take(range(blocks + 1), 0, mode="wrap")
        sums = np.add.reduce(whole * second[:-1], 0, np.float64) + sums * second[-1]
    buckets: NDArray[np.float64] = np.add.reduce(sums.reshape(-1, BUCKETS), 0, np.float64)
    return buckets

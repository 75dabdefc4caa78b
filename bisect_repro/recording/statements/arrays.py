"""Measures an array of numbers. It is imported only once the script has one, since it loads NumPy."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bisect_repro.trace.arrays import Array, digest_array

_ODD = np.uint64(0x9E3779B97F4A7C15)


class Measured(NamedTuple):
    digest: int
    unordered: int
    sketch: float = 0.0
    squares: float = 0.0


def measure(values: Array, *, in_detail: bool) -> Measured:
    digest = digest_array(values)
    if not in_detail or values.itemsize not in (1, 2, 4, 8):
        return Measured(digest, digest)
    flat = np.ascontiguousarray(values).reshape(-1)
    with np.errstate(all="ignore"):
        mixed = flat.view(f"u{flat.itemsize}").astype(np.uint64) * _ODD
        unordered = int(((mixed ^ (mixed >> np.uint64(32))) * _ODD).sum())
        if flat.dtype.kind != "f":
            return Measured(digest, unordered)
        # With no product of matrices, which would wake the threads of BLAS.
        finite = np.where(np.isfinite(flat), flat, 0).astype(np.float64)
        weights = _weights(1 << flat.size.bit_length())[: flat.size]
        return Measured(digest, unordered, float((finite * weights).sum()), float((finite * finite).sum()))


@lru_cache
def _weights(size: int) -> Array:
    return np.cos(np.arange(size, dtype=np.float64))

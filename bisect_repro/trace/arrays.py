"""Digests of NumPy arrays, and the dtypes that slots name."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Array = NDArray[Any]

MAX_ROWS = 4096
FLOAT32 = np.dtype(np.float32)


@cache
def numpy_dtype(name: str) -> np.dtype[Any] | None:
    """The dtype that a slot names, or None for one that NumPy cannot hold."""
    scalar = np.bool_ if name == "bool" else vars(np).get(name)
    if scalar is None:
        import ml_dtypes  # takes up to a second, which every process would pay

        scalar = vars(ml_dtypes).get(name)
    if name.isidentifier() and isinstance(scalar, type) and issubclass(scalar, np.generic):
        try:
            dtype = np.dtype(scalar)
        except TypeError:
            return None
        return dtype if dtype.name == name and not dtype.hasobject and dtype.itemsize else None
    return None


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def all_finite(array: Array) -> bool:
    """Whether an array has no NaN and no infinity."""
    # A sum of squares is several times quicker. It can overflow though, and for float64 BLAS would start threads.
    if array.dtype is FLOAT32 and math.isfinite(np.vdot(array, array)):
        return True
    return bool(np.isfinite(array).all())


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """The array's bytes in row-major order, copied only if it is not stored so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_array(array: Array) -> int:
    return xxh3_64_intdigest(as_bytes(array).data)


def row_digests(array: Array) -> NDArray[np.uint32] | None:
    """One digest for each row: enough to tell reordered data from changed data without keeping the data."""
    if array.ndim == 0 or array.size == 0 or len(array) > MAX_ROWS:
        return None
    data, size = as_bytes(array).data, array.nbytes // len(array)
    digests = [xxh3_64_intdigest(data[start : start + size]) for start in range(0, len(data), size)]
    return np.array(digests, np.uint64).astype("<u4")


def as_real(array: Array) -> Array:
    """The values as flat float32 or float64, whichever holds them. A complex number becomes two."""
    flat = array.ravel()
    if flat.dtype.char in "fd":
        return flat
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    return flat.astype(np.float32 if flat.dtype.itemsize <= 2 else np.float64)

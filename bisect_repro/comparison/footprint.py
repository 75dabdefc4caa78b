"""Where inside one tensor the values differ."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.arrays import Array, as_bytes, as_real
from bisect_repro.trace.events import Role

_MAX_SIZE = 2**24
_GRID = 48, 96
_SAMPLES = 8


class Sample(NamedTuple):
    place: tuple[int, ...]
    a: str
    b: str


class Footprint(NamedTuple):
    """The tensor as a matrix, its first axis against all the others, cut into blocks."""

    pair: Pair
    operands: Operands
    matrix: tuple[int, int]
    shares: Array  # of each block's values that differ
    differing: int
    samples: list[Sample]  # the largest differences


def first_footprint(runs: Runs, pairs: Iterable[Pair]) -> Footprint | None:
    """Where the values differ in the first differing tensor that has several and was kept whole by both runs."""
    for pair in pairs:
        for operands in pair.differing(Role.OUTPUT):
            shape = operands.a.slot.shape
            if shape != operands.b.slot.shape or not 1 < math.prod(shape) <= _MAX_SIZE:
                continue
            a, b = runs.a.value(operands.a), runs.b.value(operands.b)
            if a is not None and b is not None and (unequal := _unequal(a, b)).any():
                matrix = _as_matrix(unequal.reshape(shape))
                size = matrix.shape[0], matrix.shape[1]
                return Footprint(pair, operands, size, _shares(matrix), int(unequal.sum()), _largest(a, b, unequal))
    return None


def _unequal(a: Array, b: Array) -> Array:
    if a.dtype == b.dtype:
        unequal: Array = (as_bytes(a) != as_bytes(b)).reshape(a.size, -1).any(axis=1)
    else:
        unequal = _widened(a) != _widened(b)
    return unequal


def _widened(values: Array) -> Array:
    return values.reshape(-1) if values.dtype.kind == "c" else as_real(values)


def _as_matrix(unequal: Array) -> Array:
    unequal = unequal.squeeze()
    return unequal.reshape(len(unequal) if unequal.ndim > 1 else 1, -1)


def _shares(matrix: Array) -> Array:
    edges = [
        np.linspace(0, size, min(size, most) + 1).astype(np.intp)
        for size, most in zip(matrix.shape, _GRID, strict=True)
    ]
    counts = np.add.reduceat(np.add.reduceat(matrix, edges[0][:-1], 0, np.int32), edges[1][:-1], 1)
    shares: Array = counts / np.outer(np.diff(edges[0]), np.diff(edges[1]))
    return shares


def _largest(a: Array, b: Array, unequal: Array) -> list[Sample]:
    places = np.flatnonzero(unequal)
    x, y = a.reshape(-1)[places], b.reshape(-1)[places]
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(_widened(x) - _widened(y)), nan=np.inf)
    top = np.argpartition(-sizes, min(_SAMPLES, len(sizes)) - 1)[:_SAMPLES]
    return [
        Sample(tuple(map(int, np.unravel_index(places[each], a.shape))), str(x[each]), str(y[each]))
        for each in sorted(top.tolist(), key=lambda each: (-sizes[each], each))
    ]

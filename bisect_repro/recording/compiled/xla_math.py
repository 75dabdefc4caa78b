"""Digests and sketches as formulas that XLA can fuse, written once for JAX, TensorFlow and NumPy.

A digest is four sums modulo 2**32. Each adds up the 16-bit pieces of an array, each times a key of its own. Where two
arrays differ, a piece differs by less than 2**16, and that times a random key is uniform over at least 2**17 values. So
two arrays of one shape and type, however they differ, agree in one sum with a chance of at most 2**-17, and in all four
with one of 2**-68. Hashing the sums to 64 bits makes that less than 2**-63. Whole 32-bit words would not do: two sign
flips would cancel in half of all cases.

The bound is for random keys. Ours are a fixed hash of the piece's place in the whole array, so they take no memory, and
the sums of an array's shards add up to its own however it is split.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from bisect_repro.trace import sketch as host
from bisect_repro.trace.arrays import Array

DIGEST_NAME = "keyed-sums-64"

# The first hexadecimal digits of pi. Each sum has one for the low pieces and one for the high.
_SALTS = ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0), (0x082EFA98, 0xEC4E6C89))
_MAX_WORDS = 2**31  # so that each has a place of its own in 32 bits
_WORDS_AT_ONCE = 2**16  # on the host
_BLOCKS_TOGETHER = 32  # more would round too much in float32
_HUGE = 2.0**100
_SHRINK = 2.0**-32


class Arithmetic(Protocol):
    """The ops that the formulas need. Where one takes two arrays, the second may be a plain number."""

    def add(self, x: Any, y: Any) -> Any: ...

    def multiply(self, x: Any, y: Any) -> Any: ...

    def xor(self, x: Any, y: Any) -> Any: ...

    def shift_right(self, x: Any, bits: int) -> Any: ...

    def sums(self, arrays: Sequence[Any]) -> Any:
        """A vector with the sum of each array."""


class SketchArithmetic(Arithmetic, Protocol):
    def in_blocks(self, flat: Any, shape: tuple[int, ...]) -> Any:
        """A vector, filled up with zeros to this shape."""

    def spread(self, table: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
        """The corner of a table that fits these axes of the shape, repeated along the others."""

    def split_at(self, x: Any, limit: float) -> tuple[Any, Any]:
        """Two arrays that add up to this one: its values up to this magnitude, and the others."""

    def sum_over(self, x: Any, axis: int) -> Any: ...


def fits(shape: Sequence[int], itemsize: int) -> bool:
    """Whether an array of this size can be digested so."""
    return 0 < math.prod(shape) * max(itemsize // 4, 1) <= _MAX_WORDS


def keyed_sums(ops: Arithmetic, words: Any, places: Any, is_wide: bool) -> Any:
    """The four sums. Both arrays are uint32, and `is_wide` says whether a word can have more than 16 bits."""
    seeds = _scramble(ops, places)
    terms = []
    for low_salt, high_salt in _SALTS:
        # The high piece is in this product too, which only adds to its key below.
        term = ops.multiply(words, _scramble(ops, ops.xor(seeds, low_salt)))
        if is_wide:
            high_keys = _scramble(ops, ops.xor(seeds, high_salt))
            term = ops.add(term, ops.multiply(ops.shift_right(words, 16), high_keys))
        terms.append(term)
    return ops.sums(terms)


def _scramble(ops: Arithmetic, x: Any) -> Any:
    """The last step of MurmurHash3, after which each bit depends on all the others."""
    x = ops.multiply(ops.xor(x, ops.shift_right(x, 16)), 0x85EBCA6B)
    x = ops.multiply(ops.xor(x, ops.shift_right(x, 13)), 0xC2B2AE35)
    return ops.xor(x, ops.shift_right(x, 16))


def digest_of(sums: Sequence[Array]) -> int:
    """The digest of an array, from the sums of each of its parts."""
    return xxh3_64_intdigest(np.add.reduce(sums, 0, np.uint32).astype("<u4").tobytes())


class _InNumPy:
    add = staticmethod(np.add)
    multiply = staticmethod(np.multiply)
    xor = staticmethod(np.bitwise_xor)
    shift_right = staticmethod(np.right_shift)

    def sums(self, arrays: Sequence[Array]) -> Array:
        return np.array([array.sum(dtype=np.uint32) for array in arrays])


def sums_on_host(array: Array) -> Array:
    """The same sums as a device gives, for when it cannot. This is slow."""
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 4)}")
    ops: Any = _InNumPy()
    total = np.zeros(len(_SALTS), np.uint32)
    for start in range(0, len(words), _WORDS_AT_ONCE):
        part = words[start : start + _WORDS_AT_ONCE].astype(np.uint32)
        places = np.arange(start, start + len(part), dtype=np.uint32)
        total += keyed_sums(ops, part, places, array.itemsize > 2)
    return total


@cache
def sketch_signs() -> tuple[Array, Array]:
    """The signs of the values in a block, and those of the blocks by group."""
    of_blocks = host.block_signs().reshape(-1, _BLOCKS_TOGETHER, host.WIDTH)
    return host.value_signs().astype(np.int8), of_blocks.astype(np.int8)


def sketch_sums(ops: SketchArithmetic, flat: Any, count: int, signs: Sequence[Any]) -> tuple[Any, Any]:
    """Partial sums of `trace.sketch.sketch`, for `count` real values. Huge ones are summed apart, and scaled down."""
    rows = math.ceil(count / host.WIDTH)
    blocks = math.ceil(count / host.BLOCK)
    groups = math.ceil(blocks / _BLOCKS_TOGETHER)
    of_values, of_blocks = sketch_signs()
    rounds = math.ceil(groups / len(of_blocks))  # the signs of the blocks repeat once they run out
    outer = rounds, min(groups, len(of_blocks)), min(blocks, _BLOCKS_TOGETHER)
    shape = *outer, min(rows, len(of_values)), host.WIDTH
    signed = ops.multiply(ops.in_blocks(flat, shape), ops.spread(signs[0], shape, (3, 4)))
    block_signs = ops.spread(signs[1], (*outer, host.WIDTH), (1, 2, 3))
    usual, huge = ops.split_at(signed, _HUGE)

    def summed(values: Any) -> Any:
        return ops.sum_over(ops.multiply(ops.sum_over(values, 3), block_signs), 2)

    return summed(usual), summed(ops.multiply(huge, _SHRINK))


def sketch_of(usual: Array, huge: Array) -> Array:
    """Finish a sketch in float64, which a device may lack."""
    with np.errstate(all="ignore"):
        sums = usual.astype(np.float64) + huge.astype(np.float64) / _SHRINK
        buckets: Array = sums.reshape(-1, host.BUCKETS).sum(0)
    return buckets

"""Runs the digests and sketches of JAX's arrays on their own devices, as programs of their own."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from bisect_repro.adapters.jax import private
from bisect_repro.recording.compiled import xla_math
from bisect_repro.recording.compiled.xla_queue import Job, Part
from bisect_repro.trace.arrays import Array

_MAX_PROGRAMS = 2048
_WHOLE_BYTES = ("bool", "bfloat16", "float8_e4m3fn", "float8_e5m2")  # and NumPy's own types


class _Input(NamedTuple):
    """What a program must know of one part."""

    dtype: Any
    shape: tuple[int, ...]
    start: tuple[int, ...]
    whole: tuple[int, ...]


def can_digest(aval: Any, sharding: Any) -> bool:
    """The host gets packed types, arrays that are split among processes, and those offloaded to its memory."""
    if aval.dtype.name not in _WHOLE_BYTES and not (aval.dtype.isbuiltin == 1 and aval.dtype.kind in "iufc"):
        return False
    if not (sharding.is_fully_addressable or sharding.is_fully_replicated):
        return False
    first = next(iter(sharding.addressable_devices), None)
    if first is None or sharding.memory_kind not in (None, first.default_memory().kind):
        return False
    return xla_math.fits(aval.shape, aval.dtype.itemsize)


def parts_of(array: Any) -> list[Part]:
    """One copy of each shard."""
    shape, sharding = array.shape, array.sharding
    if isinstance(sharding, jax.sharding.SingleDeviceSharding):
        (device,) = sharding.device_set
        return [Part(array, device, (0,) * len(shape), shape)]
    parts: dict[tuple[int, ...], Part] = {}
    for shard in array.addressable_shards:
        start = tuple(axis.start or 0 for axis in shard.index)
        parts.setdefault(start, Part(shard.data, shard.device, start, shape))
    return list(parts.values())


class JaxDevice:
    def __init__(self, unheard: Callable[..., Any]) -> None:
        self._unheard = unheard

    def launch(self, job: Job, parts: Sequence[Part]) -> list[Any]:
        with private.apart_from_the_script():
            results: list[Any] = self._unheard(_run, job, parts)
        return results

    def to_host(self, arrays: Sequence[Any]) -> list[Array]:
        with jax.transfer_guard("allow"):
            fetched: list[Array] = jax.device_get(list(arrays))
        return fetched


def _run(job: Job, parts: Sequence[Part]) -> list[Any]:
    device = parts[0].device
    inputs = tuple(_Input(part.array.dtype, part.array.shape, part.start, part.whole) for part in parts)
    signs = _signs_on(device) if job is Job.SKETCH else ()
    arrays = [part.array for part in parts]
    program = _program(job, device, inputs, tuple(array.format.layout for array in arrays))
    if not program:
        program.append(_compile(job, inputs, arrays, signs))
    results: list[Any] = program[0](arrays, signs)
    return results


@lru_cache(maxsize=_MAX_PROGRAMS)
def _program(job: Job, device: Any, inputs: tuple[_Input, ...], layouts: tuple[Any, ...]) -> list[Any]:
    """The place for one executable. In JAX's own caches ours could push out the script's, which would trace again."""
    return []


def _compile(job: Job, inputs: Sequence[_Input], arrays: list[Any], signs: Sequence[Any]) -> Any:
    def bisect_repro(arrays: list[Any], signs: Sequence[Any]) -> list[Any]:
        if job is Job.DIGEST:
            rows = [_digest_sums(array, given) for array, given in zip(arrays, inputs, strict=True)]
            return [lax.reshape(lax.concatenate(rows, 0), (len(rows), len(rows[0])))]
        if job is Job.SKETCH:
            return [sums for array in arrays for sums in _sketch_sums(array, signs)]
        return [lax.optimization_barrier(array) for array in arrays]  # a plain result would be the same buffer

    # Without the second, a program whose arrays are not committed to their device would go to the default one.
    with private.compiling_quietly(), jax.default_device(next(iter(arrays[0].devices()))):
        return jax.jit(bisect_repro).lower(arrays, signs).compile()


@cache
def _signs_on(device: Any) -> tuple[Any, ...]:
    return tuple(jax.device_put(table, device) for table in xla_math.sketch_signs())


def _real(array: Any) -> Any:
    """A complex number becomes two, along a new last axis."""
    if array.dtype.kind != "c":
        return array
    halves = [lax.expand_dims(half, [array.ndim]) for half in (lax.real(array), lax.imag(array))]
    return lax.concatenate(halves, array.ndim)


def _digest_sums(array: Any, given: _Input) -> Any:
    values = _real(array)
    if values.dtype != np.bool_:  # eight bytes become two words, along a new last axis
        values = lax.bitcast_convert_type(values, np.dtype(f"u{min(values.dtype.itemsize, 4)}"))
    words = lax.convert_element_type(values, np.uint32)
    whole = (*given.whole, *words.shape[len(given.whole) :])
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    first = sum(start * stride for start, stride in zip(given.start, strides, strict=False))
    places = lax.full(words.shape, first, np.uint32)
    for axis, stride in enumerate(strides):
        places = _OPS.add(places, _OPS.multiply(lax.broadcasted_iota(np.uint32, words.shape, axis), stride))
    return xla_math.keyed_sums(_OPS, words, places, given.dtype.itemsize > 2)


def _sketch_sums(array: Any, signs: Sequence[Any]) -> tuple[Any, Any]:
    values = _real(array)
    dtype = np.float64 if values.dtype.itemsize == 8 else np.float32
    flat = lax.reshape(lax.convert_element_type(values, dtype), (values.size,))
    tables = [lax.convert_element_type(table, dtype) for table in signs]
    return xla_math.sketch_sums(_OPS, flat, values.size, tables)


def _like(x: Any, y: Any) -> Any:
    return x.dtype.type(y) if isinstance(y, int | float) else y


class _InLax:
    """Primitives only. Most of `jax.numpy` is jitted, and would fill the caches that the script uses."""

    def add(self, x: Any, y: Any) -> Any:
        return lax.add(x, _like(x, y))

    def multiply(self, x: Any, y: Any) -> Any:
        return lax.mul(x, _like(x, y))

    def xor(self, x: Any, y: Any) -> Any:
        return lax.bitwise_xor(x, _like(x, y))

    def shift_right(self, x: Any, bits: int) -> Any:
        return lax.shift_right_logical(x, _like(x, bits))

    def sums(self, arrays: Sequence[Any]) -> Any:
        """One reduction with several results, so that the array is read once."""
        zeros = (np.uint32(0),) * len(arrays)
        totals = lax.reduce(tuple(arrays), zeros, _add_each, tuple(range(arrays[0].ndim)))
        return lax.concatenate([lax.reshape(total, (1,)) for total in totals], 0)

    def in_blocks(self, flat: Any, shape: tuple[int, ...]) -> Any:
        return lax.reshape(lax.pad(flat, _like(flat, 0), [(0, math.prod(shape) - flat.size, 0)]), shape)

    def spread(self, table: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
        corner = lax.slice(table, (0,) * len(axes), [shape[axis] for axis in axes])
        return lax.broadcast_in_dim(corner, shape, axes)

    def split_at(self, x: Any, limit: float) -> tuple[Any, Any]:
        is_over, zeros = lax.gt(lax.abs(x), _like(x, limit)), lax.full(x.shape, 0, x.dtype)
        return lax.select(is_over, zeros, x), lax.select(is_over, x, zeros)

    def sum_over(self, x: Any, axis: int) -> Any:
        return lax.reduce_sum(x, (axis,))


def _add_each(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(lax.add, first, second))


_OPS = _InLax()

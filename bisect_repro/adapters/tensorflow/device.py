"""Runs the digests and sketches of TensorFlow's tensors on their own devices, as XLA functions of their own."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from bisect_repro.adapters.tensorflow import private
from bisect_repro.recording.compiled import xla_math
from bisect_repro.recording.compiled.xla_queue import Job, Part, is_needed_at_once
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.sketch import sketch

_MAX_FUNCTIONS = 2048
# TensorFlow keeps most int32 tensors in the host's memory, even those that it places on a GPU.
_TYPES = {"bool", "uint8", "int8", "int16", "int64", "float16", "bfloat16", "float32", "float64", "complex64"}
_UNSIGNED = {1: tf.uint8, 2: tf.uint16}

_Input = tuple[int, tuple[int, ...]]  # the number of a type, and a shape


def can_digest(dtype: str, shape: tuple[int, ...]) -> bool:
    if dtype not in _TYPES or is_needed_at_once(dtype, shape):
        return False
    return xla_math.fits(shape, tf.as_dtype(dtype).size)


def whole(tensor: Any) -> Part:
    return Part(tensor, tensor.device, (), ())


class TensorFlowDevice:
    def __init__(self, unheard: Callable[..., Any]) -> None:
        self._unheard = unheard
        self._failed: set[tuple[Job, object, tuple[_Input, ...]]] = set()

    def launch(self, job: Job, parts: Sequence[Part]) -> list[Any]:
        tensors, device = [part.array for part in parts], str(parts[0].device)
        if job is Job.COPY:  # a tensor never changes, and a variable gets new memory while its value is held
            return tensors
        inputs = tuple((private.type_number(tensor), private.shape_of(tensor)) for tensor in tensors)
        if (job, device, inputs) not in self._failed:
            try:
                return private.run_function(self._unheard(_function, job, inputs), tensors, device)
            except (tf.errors.OpError, private.KernelError):  # XLA needs parts of CUDA that other kernels do not
                self._failed.add((job, device, inputs))
        return _on_host(job, self.to_host(tensors))

    def to_host(self, arrays: Sequence[Any]) -> list[Array]:
        return [array if isinstance(array, np.ndarray) else private.values_of(array) for array in arrays]


def _on_host(job: Job, arrays: Sequence[Array]) -> list[Array]:
    """The same digests, so that a run in which XLA failed still compares with one in which it did not."""
    if job is Job.DIGEST:
        return [np.stack([xla_math.sums_on_host(array) for array in arrays])]
    return [sums for array in arrays for sums in (sketch(array), np.zeros(1))]


@lru_cache(maxsize=_MAX_FUNCTIONS)
def _function(job: Job, inputs: tuple[_Input, ...]) -> Any:
    def bisect_repro(*tensors: Any) -> list[Any]:
        if job is Job.DIGEST:
            return [tf.stack([_digest_sums(tensor) for tensor in tensors])]
        signs = [tf.constant(table) for table in xla_math.sketch_signs()]
        return [sums for tensor in tensors for sums in _sketch_sums(tensor, signs)]

    specs = [tf.TensorSpec(shape, tf.as_dtype(number)) for number, shape in inputs]
    with private.apart_from_the_script(), tf.device(None):
        return tf.function(bisect_repro, autograph=False, jit_compile=True).get_concrete_function(*specs)


def _real(tensor: Any) -> Any:
    """The values in one row. A complex number becomes two."""
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1)
    return tf.reshape(tensor, [-1])


def _digest_sums(tensor: Any) -> Any:
    values = _real(tensor)
    if values.dtype != tf.bool:
        values = tf.reshape(tf.bitcast(values, _UNSIGNED.get(values.dtype.size, tf.uint32)), [-1])
    places = tf.cast(tf.range(values.shape[0], dtype=tf.int64), tf.uint32)
    return xla_math.keyed_sums(_OPS, tf.cast(values, tf.uint32), places, tensor.dtype.size > 2)


def _sketch_sums(tensor: Any, signs: Sequence[Any]) -> tuple[Any, Any]:
    values = _real(tensor)
    cast = partial(tf.cast, dtype=tf.float64 if values.dtype.size == 8 else tf.float32)
    return xla_math.sketch_sums(_OPS, cast(values), values.shape[0], [cast(table) for table in signs])


def _like(x: Any, y: Any) -> Any:
    return tf.constant(y, x.dtype) if isinstance(y, int | float) else y


class _InTensorFlow:
    """No operators, since a script can change how they promote types."""

    def add(self, x: Any, y: Any) -> Any:
        return tf.raw_ops.AddV2(x=x, y=_like(x, y))

    def multiply(self, x: Any, y: Any) -> Any:
        return tf.raw_ops.Mul(x=x, y=_like(x, y))

    def xor(self, x: Any, y: Any) -> Any:
        return tf.raw_ops.BitwiseXor(x=x, y=_like(x, y))

    def shift_right(self, x: Any, bits: int) -> Any:
        return tf.raw_ops.RightShift(x=x, y=_like(x, bits))

    def sums(self, arrays: Sequence[Any]) -> Any:
        return tf.stack([tf.reduce_sum(array) for array in arrays])

    def in_blocks(self, flat: Any, shape: tuple[int, ...]) -> Any:
        return tf.reshape(tf.pad(flat, [(0, math.prod(shape) - flat.shape[0])]), shape)

    def spread(self, table: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
        """The axes are the last ones, so broadcasting repeats the corner."""
        return tf.slice(table, [0] * len(axes), [shape[axis] for axis in axes])

    def split_at(self, x: Any, limit: float) -> tuple[Any, Any]:
        is_over, zero = tf.greater(tf.abs(x), _like(x, limit)), _like(x, 0)
        return tf.where(is_over, zero, x), tf.where(is_over, x, zero)

    def sum_over(self, x: Any, axis: int) -> Any:
        return tf.reduce_sum(x, axis)


_OPS = _InTensorFlow()

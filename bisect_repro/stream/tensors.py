"""A tensor as a line describes it: with its values in the line, or at an offset in the file of raw bytes."""

import math
from typing import Annotated, Any, Literal, NamedTuple, get_args

import numpy as np
from msgspec import Struct

from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.named import array_reading
from bisect_repro.stream.fields import Count, LineError, list_of, read, show
from bisect_repro.stream.files import MAX_LINE, RawBytes
from bisect_repro.trace.arrays import Array, is_inexact, numpy_dtype

MAX_DIMENSIONS = 32
MAX_TENSOR_BYTES = 2**32
_Signed = Literal["int8", "int16", "int32", "int64"]
_Unsigned = Literal["uint8", "uint16", "uint32", "uint64"]
_Inexact = Literal["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
_Dtype = Literal["bool", _Signed, _Unsigned, _Inexact]
DTYPES = get_args(_Dtype)
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class _TensorFields(Struct):
    dtype: _Dtype
    shape: Annotated[list[Count], list_of(MAX_DIMENSIONS)]
    order: Literal["C", "F"] = "C"
    offset: Count | None = None
    data: Annotated[list[Any], list_of(MAX_LINE)] | None = None


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Any
    place: int | Array  # an offset, or the values

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, raw: RawBytes) -> Reading:
        flat = raw.read(self.place, self.size).view(self.dtype) if isinstance(self.place, int) else self.place
        if self.dtype == np.bool_:
            flat = flat.view(np.uint8) != 0
        # One copy into row-major order serves the digest, the rows and the sketch.
        return array_reading(self.name, np.asarray(flat.reshape(self.shape, order=self.order), order="C"))


def describe(name: str, value: Any) -> Tensor:
    try:
        if type(value) in (int, float, bool):
            value = {"dtype": "bool" if type(value) is bool else "float64", "shape": [], "data": [_exact(value)]}
        return _describe(name, read(_TensorFields, value, "it"))
    except LineError as error:
        raise LineError(f"in the tensor {show(name)}, {error}") from None


def _exact(number: float) -> float:
    if type(number) is int and abs(number) > 2**53:
        raise LineError("a bare number is a float64, which cannot hold this one. Give it a dtype")
    return number


def _describe(name: str, fields: _TensorFields) -> Tensor:
    dtype = numpy_dtype(fields.dtype)
    assert dtype is not None
    shape = tuple(map(int, fields.shape))
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise LineError(f"the shape {show(list(shape))} takes more than {MAX_TENSOR_BYTES // 2**30} GiB")
    if fields.offset is None and fields.data is not None:
        return Tensor(name, dtype, shape, fields.order, _inline(fields.data, dtype, math.prod(shape)))
    if fields.offset is None or fields.data is not None:
        raise LineError("there must be either an offset or data")
    return Tensor(name, dtype, shape, fields.order, int(fields.offset) if math.prod(shape) else np.empty(0, dtype))


def _inline(data: list[Any], dtype: np.dtype[Any], count: int) -> Array:
    parts = np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype
    wanted = count * dtype.itemsize // parts.itemsize
    if len(data) != wanted:
        raise LineError(f"data must be a flat list of {wanted:,} values to fill the shape, and has {len(data):,}")
    inexact = is_inexact(dtype.name)
    numbers = [_number(item, dtype, inexact) for item in data]
    try:
        with np.errstate(over="raise"):
            return np.array(numbers, np.float64 if inexact else parts).astype(parts).view(dtype)
    except (OverflowError, FloatingPointError):
        raise LineError(f"data holds a number too large for {dtype.name}") from None


def _number(item: Any, dtype: np.dtype[Any], inexact: bool) -> float:
    if inexact:
        if type(item) in (int, float) or item in _NOT_FINITE:
            return float(item) if isinstance(item, str) else item
    elif dtype == np.bool_:
        if item in (0, 1):
            return bool(item)
    elif type(item) is int or (type(item) is float and item.is_integer() and abs(item) <= 2**53):
        limits = np.iinfo(dtype)
        if limits.min <= item <= limits.max:
            return int(item)
    raise LineError(f"data holds {show(item)}, which is no {dtype.name}")

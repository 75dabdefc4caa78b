"""Reads pickles, those of joblib and PyTorch among them, with a plain record in place of each object.

Only NumPy's arrays are really built. Nothing is imported, and no class of the user's runs.
"""

import codecs
import datetime
import io
import pickle
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bisect_repro.trace.arrays import Array, numpy_dtype

_BUILD_ARRAYS: dict[str, Any] = {
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "_reconstruct": lambda _, shape, kind: np.ndarray(shape, kind),  # a subclass becomes a plain array
    "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(shape, order=order),
    "scalar": lambda dtype, data: data if dtype.hasobject else np.frombuffer(data, dtype)[0],
}
_BUILT_IN: dict[str, Any] = {"set": set, "frozenset": frozenset, "bytearray": bytearray, "encode": codecs.encode}
_STORAGE_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_STORAGE_TYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_STORAGE_TYPES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
# A generator's state that matters shows in what is drawn from it.
_GENERATORS = ("numpy.random.", "random.", "_random.")


class Record:
    """Stands for an object. Each class that a pickle names gets a subclass."""

    name: ClassVar[str]
    module: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.state, record.items, record.entries = arguments, None, [], keywords
        return record

    def __call__(self, *arguments: Any) -> "Record":
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append


class Storage:
    """The memory of PyTorch's tensors. In the older format its bytes come after the pickle."""

    def __init__(self, kind: type[Record], data: Any = b"") -> None:
        self.dtype = _STORAGE_TYPES.get(kind.name.removesuffix("Storage"), "uint8")
        self.data = data


class Unpickler(pickle._Unpickler):  # the one written in Python, since joblib puts raw bytes between the opcodes
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

    def __init__(self, file: BinaryIO, storage_bytes: Callable[[str], Any] = lambda _: b"") -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Storage] = {}
        self._file = file
        self._storage_bytes = storage_bytes

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _BUILD_ARRAYS:
            return _BUILD_ARRAYS[name]
        if module in ("builtins", "__builtin__", "_codecs") and name in _BUILT_IN:
            return _BUILT_IN[name]
        if (module, name) == ("numpy", "record"):
            return np.void
        if module == "ml_dtypes" and (dtype := numpy_dtype(name)):
            return dtype.type
        return type("Record", (Record,), {"name": name, "module": module})

    def persistent_load(self, key: Any) -> Any:
        if key[0] != "storage":  # the older format names the classes of layers in this way
            return key[1]
        _, kind, name, *_ = key
        return self.storages.setdefault(name, Storage(kind, self._storage_bytes(name)))

    def load_build(self) -> None:
        pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]
        stack: list[Any] = self.stack  # type: ignore[attr-defined]
        if isinstance(stack[-1], Record) and stack[-1].name == "NumpyArrayWrapper":
            stack[-1] = self._joblibs_array(**stack[-1].state)

    dispatch[pickle.BUILD[0]] = load_build  # type: ignore[assignment]

    def _joblibs_array(self, shape: tuple[int, ...], order: Any, dtype: Any, **others: Any) -> Any:
        if dtype.hasobject:
            return Unpickler(self._file).load()
        if others.get("numpy_array_alignment_bytes"):
            self._file.read(self._file.read(1)[0])
        data = self._file.read(dtype.itemsize * int(np.prod(shape)))
        return np.frombuffer(data, dtype).reshape(shape, order=order)


def load_all(file: BinaryIO, size: int) -> Any:
    """The plain form of a file's one pickle, or a list of those of all its pickles."""
    values = [Unpickler(file).load()]
    if isinstance(values[0], int) and values[0] == _TORCH_MAGIC:
        return _older_torch_format(file)
    while file.tell() < size:
        values.append(Unpickler(file).load())
    return plain(values if len(values) > 1 else values[0])


def _older_torch_format(file: BinaryIO) -> Any:
    Unpickler(file).load()  # the version
    Unpickler(file).load()  # the sizes of C's types
    unpickler = Unpickler(file)
    value = unpickler.load()
    for name in Unpickler(file).load():
        storage = unpickler.storages[name]
        (count,) = struct.unpack("<q", file.read(8))
        storage.data = file.read(count * _dtype(storage.dtype).itemsize)
    return plain(value)


def plain(value: Any) -> Any:
    """What was unpickled, as dicts, lists, arrays and text."""
    return _Plain().of(value)


class _Plain:
    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._held: list[Any] = []  # so that no id is used again

    def of(self, value: Any) -> Any:
        if isinstance(value, int | float | str | bytes):
            return value
        if id(value) not in self._made:
            self._held.append(value)
            self._made[id(value)] = "itself"  # for a value that contains itself
            self._made[id(value)] = self._convert(value)
        return self._made[id(value)]

    def _convert(self, value: Any) -> Any:
        match value:
            case Record():
                return self._of_record(value)
            case Storage():
                return np.frombuffer(value.data, _dtype(value.dtype))
            case dict():
                return self._of_entries(value)
            case list() | tuple():
                return tuple(map(self.of, value))
            case set() | frozenset():
                return sorted(map(self.of, value), key=repr)
            case np.ndarray() if value.dtype.kind == "O":
                return tuple(map(self.of, value.ravel().tolist()))
            case type():
                return getattr(value, "name", value.__name__)
        return "a function" if callable(value) else value

    def _of_entries(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        named: dict[Any, Any] = {}
        for key, value in entries.items():
            name = str(self.of(key))
            named[name if name not in named else f"{name} #{len(named)}"] = self.of(value)
        return named

    def _of_record(self, record: Record) -> Any:
        if f"{record.module}.".startswith(_GENERATORS):
            return "a random generator"
        if build := _TORCH_FUNCTIONS.get(record.name):
            return build(self, *record.arguments)
        if record.module == "datetime" and record.arguments and isinstance(record.arguments[0], bytes):
            return _date(record)
        fields = self._of_entries(record.entries)
        # An object with slots has a pair of dicts for its state.
        is_pair = isinstance(record.state, tuple) and all(isinstance(each, dict | None) for each in record.state)
        for state in record.state if is_pair else [record.state]:
            if isinstance(state, dict):
                fields |= self._of_entries(state)
            elif state is not None:
                fields["state"] = self.of(state)
        if record.items:
            fields["items"] = self.of(record.items)
        if record.arguments:
            fields[record.name] = self.of(record.arguments)
        return fields or record.name


def _date(record: Record) -> str:
    return str(getattr(datetime, record.name)(record.arguments[0]))


def _dtype(name: str) -> np.dtype[Any]:
    dtype = numpy_dtype(name)
    if dtype is None:
        raise ValueError(f"NumPy has no {name}")
    return dtype


def _tensor(plainer: _Plain, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any, typed: bool) -> Array:
    values = plainer.of(storage)
    if typed:
        values = values.view(_dtype(rest[2].name))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and (last >= len(values) or min(offset, *strides, 0) < 0):
        raise ValueError("a tensor does not fit its storage")
    return as_strided(values[offset:], shape, [stride * values.itemsize for stride in strides], writeable=False)


def _storage_from_bytes(_: _Plain, data: bytes) -> Any:
    return load_all(io.BytesIO(data), len(data))


_TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor_v2": partial(_tensor, typed=False),
    "_rebuild_tensor_v3": partial(_tensor, typed=True),
    "_rebuild_parameter": lambda plainer, tensor, *_: plainer.of(tensor),
    "_load_from_bytes": _storage_from_bytes,
}

"""Reading the values that a user records by name, and nested containers of them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bisect_repro.errors import UsageError
from bisect_repro.recording.recorder import Reading
from bisect_repro.trace.arrays import digest_array, numpy_dtype
from bisect_repro.trace.events import Role, Slot

_MAX_DEPTH = 6
_MAX_ITEMS = 4096


def leaves(value: Any, name: str, is_leaf: Callable[[Any], bool], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Walk lists, tuples, mappings and dataclasses, and give each leaf with its dotted path."""
    if is_leaf(value):
        yield name, value
    elif depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key), is_leaf, depth + 1)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _MAX_ITEMS else []
    stored = getattr(value, "__dict__", {}).get("data") if isinstance(value, Mapping) else None
    if isinstance(value, dict) or isinstance(stored, dict):  # other mappings may do work when they are read
        items = dict.items(value if isinstance(value, dict) else stored)  # type: ignore[arg-type]
        if len(items) > _MAX_ITEMS:
            return []
        # Sorted, because the order of keys may follow the hash seed and means nothing.
        named = [(key, item) for key, item in items if isinstance(key, str | int)]
        return sorted(named, key=lambda pair: str(pair[0]))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def array_reading(name: str, value: Any, role: Role = Role.OUTPUT) -> Reading:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot record {name!r}: it is not an array of numbers ({error}).") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if numpy_dtype(array.dtype.name) is None or array.dtype.kind in "OSU":
        raise UsageError(f"Cannot record {name!r}: it holds {type(value).__name__} values, not numbers.")
    if array.dtype.char in "gG":  # long doubles have padding bytes of no fixed value
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Reading(
        Slot(role, name, array.dtype.name, array.shape, strides, "cpu"), digest_array(array), array=lambda: array
    )

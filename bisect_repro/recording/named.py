"""Reading the values that a user records by name, and nested containers of them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from bisect_repro.errors import UsageError
from bisect_repro.recording import inert
from bisect_repro.recording.recorder import Reading
from bisect_repro.trace.arrays import digest_array, numpy_dtype
from bisect_repro.trace.events import Role, Slot

_MAX_DEPTH = 6
_MAX_ITEMS = 4096
_MAX_DEPTH_BY_HAND = 32
_NUMBERS = (int, float, complex, np.number, np.bool_)


def leaves(value: Any, name: str, is_leaf: Callable[[Any], bool], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Walk lists, tuples, mappings and dataclasses, and give each leaf with its dotted path."""
    if is_leaf(value):
        yield name, value
    elif depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key), is_leaf, depth + 1)


def _items(value: Any) -> list[tuple[Any, Any]]:
    """A container's keys and items, read without running any code of its class."""
    value = inert.untracked(value)
    kind = type(value)
    if issubclass(kind, (list, tuple)):
        return list(enumerate(inert.elements(value))) if inert.length(value) <= _MAX_ITEMS else []
    if issubclass(kind, dict):
        return _named_items(value)
    if any(base is Mapping for base in kind.__mro__):
        # A `UserDict` keeps its items there. Other mappings may do work when they are read.
        stored = inert.stored_attribute(value, "data")
        if inert.is_a(stored, dict):
            return _named_items(stored)
    if dataclasses.is_dataclass(kind):
        return [(field.name, inert.stored_attribute(value, field.name)) for field in dataclasses.fields(kind)]
    return []


def _named_items(mapping: dict[Any, Any]) -> list[tuple[str, Any]]:
    if dict.__len__(mapping) > _MAX_ITEMS:
        return []
    named = [(inert.plain_text(key), item) for key, item in dict.items(mapping) if inert.is_a(key, (str, int))]
    # Sorted, because the order of keys may follow the hash seed and means nothing.
    return sorted(named, key=itemgetter(0))


def all_leaves(value: Any, name: str, is_tensor: Callable[[Any], bool], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """As `leaves`, for what a user hands over: leaving any of it out would hide a difference."""
    if depth > _MAX_DEPTH_BY_HAND:
        raise UsageError(f"Cannot record {name[:60]!r}: it is nested too deeply, or contains itself.")
    items = None if is_tensor(value) else _all_items(value)
    if items is None:
        yield name, value
    for key, item in items or ():
        yield from all_leaves(item, f"{name}.{key}" if name else str(key), is_tensor, depth + 1)


def _all_items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda pair: str(pair[0]))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return None if all(isinstance(item, _NUMBERS) for item in value) else list(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return _all_items(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def array_reading(name: str, value: Any, role: Role = Role.OUTPUT) -> Reading:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot record {name!r}: it is not an array of numbers ({error}).") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "OSU" or numpy_dtype(array.dtype.name) is None:
        raise UsageError(f"Cannot record {name!r}: it holds {type(value).__name__} values, not numbers.")
    if array.dtype.char in "gG":  # long doubles have padding bytes of no fixed value
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Reading(
        Slot(role, name, array.dtype.name, array.shape, strides, "cpu"), digest_array(array), array=lambda: array
    )

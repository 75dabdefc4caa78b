"""Reading the values that a user records by name, and nested containers of them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from bisect_repro.errors import UsageError
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects import inert
from bisect_repro.recording.objects.walking import Parts, Walker, stored_items
from bisect_repro.trace.arrays import digest_array, numpy_dtype
from bisect_repro.trace.events import Role, Slot

Leaf = tuple[str, Any]  # with its dotted path

_MAX_ITEMS = 4096
_NUMBERS = (int, float, complex, np.number, np.bool_)


class _Leaves(Walker[Leaf]):
    """Opens lists, tuples, mappings and dataclasses of a moderate size, and runs no code of their classes."""

    max_depth = 6

    def __init__(self, is_leaf: Callable[[Any], bool]) -> None:
        self._is_leaf = is_leaf

    def found_in(self, path: str, value: Any) -> list[Leaf] | None:
        return [(path, value)] if self._is_leaf(value) else None

    def parts_of(self, value: Any) -> Parts | None:
        container = _container_behind(value)
        if inert.is_a(container, (list, tuple, dict)):
            return stored_items(container) if inert.length(container) <= _MAX_ITEMS else None
        if dataclasses.is_dataclass(type(value)):
            fields = dataclasses.fields(type(value))
            return [(field.name, inert.stored_attribute(value, field.name)) for field in fields]
        return None


def _container_behind(value: Any) -> Any:
    """The plain list or dict in which a wrapper keeps its items. Any other value is returned as it is."""
    value = inert.untracked(value)
    if inert.is_a(value, (list, tuple, dict)) or not any(base is Mapping for base in type(value).__mro__):
        return value
    # A `UserDict` keeps its items there. Other mappings may do work when they are read.
    stored = inert.stored_attribute(value, "data")
    return stored if inert.is_a(stored, dict) else value


def leaves(value: Any, name: str, is_leaf: Callable[[Any], bool]) -> Iterator[Leaf]:
    """The leaves of a value that a framework passes around, such as the output of a layer."""
    return _Leaves(is_leaf).walk(value, name)


class _AllLeaves(_Leaves):
    """Leaves nothing out. It reads containers through their own methods, as the user who hands them over expects."""

    max_depth = 33

    def found_in(self, path: str, value: Any) -> list[Leaf] | None:
        is_array = isinstance(value, list | tuple) and not _is_named_tuple(value) and _are_numbers(value)
        return [(path, value)] if is_array or self._is_leaf(value) else None

    def parts_of(self, value: Any) -> Parts | None:
        if isinstance(value, SimpleNamespace):
            value = vars(value)
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda pair: str(pair[0]))
        if _is_named_tuple(value):
            return list(zip(value._fields, value, strict=True))
        if isinstance(value, list | tuple):
            return list(enumerate(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        return None

    def unopened(self, path: str, value: Any) -> list[Leaf]:
        if self.parts_of(value) is not None:
            raise UsageError(f"Cannot record {path[:60]!r}: it is nested too deeply, or contains itself.")
        return [(path, value)]


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _are_numbers(items: Iterable[object]) -> bool:
    return all(isinstance(item, _NUMBERS) for item in items)


def all_leaves(value: Any, name: str, is_tensor: Callable[[Any], bool]) -> Iterator[Leaf]:
    """The leaves of a value that a user hands over. Leaving any of it out would hide a difference."""
    return _AllLeaves(is_tensor).walk(value, name)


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

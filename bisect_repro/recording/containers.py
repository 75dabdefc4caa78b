"""Finds the tensors in whatever a script saves or keeps: containers, models, and objects of any class."""

from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bisect_repro.recording.named import array_reading
from bisect_repro.recording.recorder import Reading
from bisect_repro.recording.weight_shapes import Shape
from bisect_repro.trace.arrays import numpy_dtype

Parts = Iterable[tuple[Any, Any]]  # each with its key

_MAX_DEPTH = 16
_MAX_VISITS = 200_000
_WITHOUT_TENSORS = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, MethodType)


@runtime_checkable
class ShowsResults(Protocol):
    """An adapter whose tensors can be read as results."""

    def owns(self, value: Any) -> bool: ...

    def result_reading(self, name: str, tensor: Any) -> Reading | None:
        """Read a tensor in any thread, and record no event. None if it has no values."""

    def parts_of(self, value: Any) -> Parts | None:
        """What one of the framework's models or optimizers holds. None for anything else."""

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        """The shape of a tensor that could be made from weights, and at which no other look is taken."""


class TensorFinder:
    """Walks one value. It reads what objects store and calls none of their methods, which could do work."""

    def __init__(self, adapters: Sequence[object], *, enter_models: bool = True) -> None:
        self._enter_models = enter_models
        self._adapters = [adapter for adapter in adapters if isinstance(adapter, ShowsResults)]
        self._entered: dict[int, object] = {}  # the objects are held so that none of their ids is used again
        self._visits = 0

    def tensors_in(self, value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
        """Each tensor, with its dotted path."""
        self._visits += 1
        if self._visits > _MAX_VISITS or issubclass(type(value), _WITHOUT_TENSORS):
            return
        if _is_array(value) or self._adapter_of(value):
            yield path, value
            return
        if depth >= _MAX_DEPTH or id(value) in self._entered:
            return
        self._entered[id(value)] = value
        for key, part in self._parts_of(value):
            yield from self.tensors_in(part, f"{path}.{key}" if path else str(key), depth + 1)

    def reading(self, name: str, tensor: Any) -> Reading | None:
        adapter = self._adapter_of(tensor)
        return adapter.result_reading(name, tensor) if adapter else array_reading(name, tensor)

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        adapter = self._adapter_of(tensor)
        return adapter.shape_if_copy(tensor) if adapter else tuple(tensor.shape)

    def _adapter_of(self, value: Any) -> ShowsResults | None:
        if _is_proxy(value):
            return None
        return next((adapter for adapter in reversed(self._adapters) if adapter.owns(value)), None)

    def _parts_of(self, value: Any) -> Parts:
        if _is_proxy(value):
            return []
        # A library of layers is attached after the framework beneath it, and knows its models better.
        for adapter in reversed(self._adapters):
            parts = adapter.parts_of(value)
            if parts is not None:
                return parts if self._enter_models else []
        return _stored_in(value)


def _is_proxy(value: Any) -> bool:
    """`isinstance` asks such an object for its class, which can make a lazy one load what it stands for."""
    return any("__class__" in vars(kind) for kind in type(value).__mro__[:-1])


def _is_array(value: Any) -> bool:
    if not issubclass(type(value), np.ndarray):
        return False
    return value.dtype.kind not in "OSUMm" and numpy_dtype(value.dtype.name) is not None


def _stored_in(value: Any) -> Parts:
    if isinstance(value, dict):
        return _by_key(value)
    if isinstance(value, list):
        return list(enumerate(list.__iter__(value)))
    if isinstance(value, tuple):
        return list(enumerate(tuple.__iter__(value)))
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return []
    return _by_key(attributes) if isinstance(attributes, dict) else []


def _by_key(mapping: dict[Any, Any]) -> Parts:
    """Sorted, because the order of keys may follow the hash seed and means nothing."""
    named = [(key, item) for key, item in list(dict.items(mapping)) if type(key) in (str, int)]
    return sorted(named, key=lambda pair: str(pair[0]))

"""Finds the tensors in whatever a script saves or keeps: containers, models, and objects of any class."""

from collections.abc import Sequence
from itertools import takewhile
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol, runtime_checkable
from weakref import ProxyTypes

import numpy as np

from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.inert import Classes, is_a
from bisect_repro.recording.objects.named import Leaf, array_reading
from bisect_repro.recording.objects.walking import Parts, Walker, stored_items
from bisect_repro.recording.results.weight_shapes import Shape
from bisect_repro.trace.arrays import numpy_dtype
from bisect_repro.trace.events import Holds

_PLAIN = Classes(int, float, str)
_MAX_VISITS = 200_000
_MAX_VISITS_IN_A_VARIABLE = 20_000  # most large global variables are data sets
_COMPILED_HOLDERS = ("pandas", "sklearn")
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


def read_as_result(adapter: ShowsResults, name: str, tensor: Any) -> Reading | None:
    """None for a random key too, since one that matters shows in what is drawn from it."""
    reading = adapter.result_reading(name, tensor)
    return None if reading and reading.slot.holds is Holds.KEY else reading


class TensorFinder(Walker[Leaf]):
    """Walks one value. It reads what objects store and calls no Python method of theirs, which could do work."""

    max_depth = 16

    def __init__(self, adapters: Sequence[object], *, is_variable: bool = False) -> None:
        """In a variable, as opposed to a saved value, models are passed over: they have a last look of their own."""
        self._enter_models = not is_variable
        self._adapters = [adapter for adapter in adapters if isinstance(adapter, ShowsResults)]
        self._entered: dict[int, object] = {}  # the objects are held so that none of their ids is used again
        self._visits_left = _MAX_VISITS_IN_A_VARIABLE if is_variable else _MAX_VISITS

    def found_in(self, path: str, value: Any) -> list[Leaf] | None:
        if issubclass(type(value), _WITHOUT_TENSORS) or _is_proxy(value):
            return []
        if _is_array(value) or self._adapter_of(value):
            return [(path, value)]
        return None

    def parts_of(self, value: Any) -> Parts | None:
        if id(value) in self._entered:
            return None
        self._entered[id(value)] = value
        return takewhile(self._may_visit, self._all_parts_of(value))

    def _may_visit(self, _: object) -> bool:
        self._visits_left -= 1
        return self._visits_left >= 0

    def reading(self, name: str, tensor: Any) -> Reading | None:
        adapter = self._adapter_of(tensor)
        return read_as_result(adapter, name, tensor) if adapter else array_reading(name, tensor)

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        adapter = self._adapter_of(tensor)
        return adapter.shape_if_copy(tensor) if adapter else tuple(tensor.shape)

    def _adapter_of(self, value: Any) -> ShowsResults | None:
        return next((adapter for adapter in reversed(self._adapters) if adapter.owns(value)), None)

    def _all_parts_of(self, value: Any) -> Parts:
        # A library of layers is attached after the framework beneath it, and knows its models better.
        for adapter in reversed(self._adapters):
            parts = adapter.parts_of(value)
            if parts is not None:
                return parts if self._enter_models else []
        if self._enter_models and _pickles_itself_in_compiled_code(value):
            try:
                return enumerate(value.__reduce__()[1:3])
            except TypeError:  # it cannot be pickled, so the saver has left it out
                return []
        return _stored_in(value)


def _is_proxy(value: Any) -> bool:
    """Whether an object passes itself off as one of another class.

    `isinstance` asks such an object for its class, which can make a lazy one load what it stands for.
    """
    return type(value) in ProxyTypes or any("__class__" in vars(kind) for kind in type(value).__mro__[:-1])


def _pickles_itself_in_compiled_code(value: Any) -> bool:
    """A data frame's columns and a decision tree's nodes lie in no `__dict__`. Asking for them runs no Python."""
    owner = next(kind for kind in type(value).__mro__ if "__reduce__" in vars(kind))
    is_compiled = type(vars(owner)["__reduce__"]) is not FunctionType
    return is_compiled and str(owner.__module__).partition(".")[0] in _COMPILED_HOLDERS


def _is_array(value: Any) -> bool:
    if not issubclass(type(value), np.ndarray):
        return False
    has_numbers = value.dtype.kind not in "OSUMm" and value.dtype.names is None
    return has_numbers and numpy_dtype(value.dtype.name) is not None


def _stored_in(value: Any) -> Parts:
    """A container's items or an object's attributes.

    Plain numbers and text are left out, so that a long list of losses does not use up the visits before the weights.
    """
    if type(value) in (list, tuple) and _PLAIN.hold_all(value):
        return []
    items = stored_items(value)
    if items is None:
        items = stored_items(_attributes_of(value)) or []
    return [(key, item) for key, item in items if not is_a(item, (int, float, str))]


def _attributes_of(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None

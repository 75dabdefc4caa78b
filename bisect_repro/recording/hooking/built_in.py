"""A wrapper around a method written in C must be copied and pickled as that method is.

`copy.deepcopy` shares a built-in method, but clones the generator behind a Python one, which changes later draws.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodDescriptorType, MethodType
from typing import Any, Self


class _Bound(partial[Any]):
    # A call through `partial` adds no frame between the wrapper and its caller.
    __slots__ = ()
    __doc__ = property(lambda self: self.func.__doc__)  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bound) and self.func is other.func and self.args[0] is other.args[0]

    def __hash__(self) -> int:
        return hash((self.func, id(self.args[0])))

    def __getattr__(self, name: str) -> Any:
        if name == "__func__":  # by which torch.compile tells that a generator's methods are those of its class
            return self.func
        if name not in ("__self__", "__name__", "__qualname__"):
            raise AttributeError(name)
        return self.args[0] if name == "__self__" else getattr(self.func, name)

    def __get__(self, *_: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.args[0], self.func.__name__)


class _Descriptor:
    def __init__(self, wrapper: Callable[..., Any]) -> None:
        self._wrapper = wrapper

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self._wrapper if instance is None else _Bound(self._wrapper, instance)


def _is_built_in(wrapper: Callable[..., Any]) -> bool:
    """Another capture's wrappers may lie between."""
    return isinstance(inspect.unwrap(wrapper), MethodDescriptorType)


def as_method(wrapper: Callable[..., Any], kind: type) -> object:
    if not _is_built_in(wrapper):
        return wrapper
    wrapper.__module__ = kind.__module__  # where pickle looks for it
    return _Descriptor(wrapper)


def as_bound(wrapper: Callable[..., Any], instance: object) -> object:
    return _Bound(wrapper, instance) if _is_built_in(wrapper) else MethodType(wrapper, instance)

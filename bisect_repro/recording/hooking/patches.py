"""Replacing attributes in a way that can be listed and undone."""

import gc
import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from bisect_repro.recording.objects.inert import ByIdentity

_ABSENT = object()
_IMMUTABLE_TYPE = 1 << 8


@dataclass(eq=False)
class _Patch:
    owner: Any
    name: str
    original: Any
    replacement: Any


_buried: list[_Patch] = []


_every_group: "WeakSet[Patches]" = WeakSet()
# A name that the script has imported keeps a replacement even after its patch is gone.
_originals: ByIdentity[Any] = ByIdentity()


def original_of(value: Any) -> Any:
    """What a value stands in for, if it is the replacement of a patch. Otherwise the value itself."""
    original = _originals.get(value)
    return value if original is None else original


def patched_attributes() -> list[tuple[Any, str]]:
    """The owner and name of each attribute that is replaced at this moment. Every patch goes through this file."""
    patches = [*_buried, *(patch for group in list(_every_group) for patch in group.applied)]
    return [(patch.owner, patch.name) for patch in patches]


def patched_names() -> list[str]:
    """The full name of each of those attributes."""
    return sorted({f"{full_name(owner)}.{name}" for owner, name in patched_attributes()})


def full_name(owner: Any) -> str:
    """The name of a module or a class, or of any other object's class."""
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


class Patches:
    def __init__(self) -> None:
        self.applied: list[_Patch] = []
        _every_group.add(self)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        self.applied.append(_Patch(owner, name, vars(owner).get(name, _ABSENT), replacement))
        with suppress(TypeError):  # some descriptors take no weak reference, but no lookup gives those out
            _originals.set(replacement, original_of(inspect.getattr_static(owner, name, None)))
        _assign(owner, name, replacement)
        if isinstance(owner, ModuleType) and isinstance(replacement, FunctionType):
            _name_for_pickle(replacement, owner, name)

    def lift(self) -> None:
        """Put the originals back. What someone else has since patched over ours is left alone."""
        for patch in reversed(self.applied):
            if vars(patch.owner).get(patch.name, _ABSENT) is patch.replacement:
                _assign(patch.owner, patch.name, patch.original)

    def reapply(self) -> None:
        for patch in self.applied:
            if vars(patch.owner).get(patch.name, _ABSENT) is patch.original:
                _assign(patch.owner, patch.name, patch.replacement)

    def remove(self) -> None:
        """Captures in several threads end in any order. A patch beneath another's goes once that one has."""
        _buried.extend(self.applied)
        self.applied.clear()
        while on_top := [patch for patch in _buried if vars(patch.owner).get(patch.name) is patch.replacement]:
            for patch in on_top:
                _assign(patch.owner, patch.name, patch.original)
                _buried.remove(patch)


def _name_for_pickle(function: FunctionType, module: ModuleType, name: str) -> None:
    """Pickle looks a function up by its names. A wrapper has the original's, which may lead to the original."""
    if getattr(sys.modules.get(function.__module__), function.__qualname__, None) is not function:
        function.__module__, function.__qualname__ = module.__name__, name


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        _assign_in_extension_type(owner, name, value)
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _assign_in_extension_type(owner: type, name: str, value: Any) -> None:
    """Generators are extension types. A subclass would change `type(x)` and pickles, and miss existing objects."""
    import ctypes

    (attributes,) = gc.get_referents(vars(owner))
    if value is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))

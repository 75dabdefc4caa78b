"""Looking at the user's objects without running their code.

Any special method may raise, be slow or change something: a compiled model's `__len__` raises, and a lazy proxy loads
its target when `isinstance` asks for its `__class__`. So never test such an object for truth, compare it, hash it or
print it. Use `is`, `id` and these functions.
"""

import enum
import weakref
from collections.abc import Callable, Iterable
from functools import partial, wraps
from itertools import repeat
from operator import is_
from types import MemberDescriptorType
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """As `isinstance`, by the object's real class."""
    try:
        return issubclass(type(value), kinds)
    except TypeError:  # an abstract class hashes the class that it is asked about
        bases = Classes(*type(value).__mro__)
        return any(kind in bases for kind in (kinds if isinstance(kinds, tuple) else (kinds,)))


def all_of_type(values: Iterable[object], kind: type) -> bool:
    """Whether each value is of exactly this class."""
    return all(map(is_, map(type, values), repeat(kind)))


def classes_of(values: Iterable[object]) -> list[type]:
    """Each value's class, once, without hashing any."""
    kinds = list(map(type, values))
    return list(dict(zip(map(id, kinds), kinds, strict=True)).values())


class Classes:
    """A set of classes that goes by identity. A class cannot be hashed if its metaclass defines equality."""

    def __init__(self, *kinds: type) -> None:
        self._ids = frozenset(map(id, kinds))

    def __contains__(self, kind: type) -> bool:
        return id(kind) in self._ids

    def hold_all(self, values: Iterable[object]) -> bool:
        """Whether each value is of exactly one of the classes."""
        return self._ids.issuperset(map(id, map(type, values)))


def stored_attribute(value: object, name: str) -> Any:
    """An attribute as it lies in the object's `__dict__` or slots, or None. No property or `__getattr__` runs."""
    for kind in type(value).__mro__:
        slot = vars(kind).get(name)
        if type(slot) is MemberDescriptorType:
            try:
                return slot.__get__(value)
            except AttributeError:  # the slot is empty
                return None
    try:
        return object.__getattribute__(value, "__dict__").get(name)
    except AttributeError:
        return None


def built_in(value: Any) -> Any:
    """A string or a number of the user's own class as Python's own. Anything else is returned as it is."""
    kind = type(value)
    if kind is str or kind is float or kind is int or kind is bool:
        return value
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, int):
        return int.__int__(value)
    return value


def plain_text(value: Any) -> str:
    """The text of a string, a number or a member of an enum, which goes by its name."""
    return str(value if is_a(value, enum.Enum) else built_in(value))


def untracked(value: Any) -> Any:
    """A plain list or dict for the wrapper in which TensorFlow keeps one that is a model's attribute.

    Only their own methods reach the items. Anything else is returned as it is.
    """
    name = type(value).__name__
    if name == "ListWrapper" and is_a(value, list):
        return list(value)
    if name == "_DictWrapper":
        return dict(value.items())
    return value


def elements(sequence: Any) -> list[Any]:
    """What a list or a tuple holds, whatever its class says."""
    return list.copy(sequence) if is_a(sequence, list) else list(tuple.__iter__(sequence))


def length(container: Any) -> int:
    """Of a list, a tuple or a dict, whatever its class says."""
    kind: Any = list if is_a(container, list) else tuple if is_a(container, tuple) else dict
    return int(kind.__len__(container))


class ByIdentity(Generic[T]):
    """A value for each object, kept while the object lives. A `WeakKeyDictionary` would hash and compare them."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, thing: Any) -> T | None:
        entry = self._entries.get(id(thing))
        return entry[1] if entry else None

    def set(self, thing: Any, value: T) -> T:
        # No Python code may run as the object is freed: a Ctrl-C that struck there would be swallowed.
        forget = partial(self._entries.pop, id(thing))
        self._entries[id(thing)] = weakref.ref(thing, forget), value
        return value

    def items(self) -> list[tuple[Any, T]]:
        return [(thing, value) for ref, value in list(self._entries.values()) if (thing := ref()) is not None]


def kept_for_each_class(work_out: Callable[[type], T]) -> Callable[[type], T]:
    """As `functools.cache`, which would hash the class and keep it alive."""
    known: ByIdentity[tuple[T]] = ByIdentity()

    @wraps(work_out)
    def answer(kind: type) -> T:
        return (known.get(kind) or known.set(kind, (work_out(kind),)))[0]

    return answer

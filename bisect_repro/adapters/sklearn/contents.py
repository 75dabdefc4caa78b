"""Turns any value into operands, or into one digest. It reads what objects store, and runs none of the user's code."""

import enum
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from xxhash import xxh3_64

from bisect_repro.adapters.sklearn import catalog, data, private
from bisect_repro.adapters.sklearn.kinds import Kinds, attributes_of, is_estimator
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.containers import ShowsResults, read_as_result
from bisect_repro.recording.objects.inert import built_in, elements, is_a, length
from bisect_repro.recording.objects.named import array_reading
from bisect_repro.recording.objects.walking import Walker

OBJECT = "object"  # the dtype of an operand that stands for a whole structure
_MAX_NAMED_ITEMS = 16
_MAX_DEPTH = 24
_COST_OF_A_VISIT = 500  # in bytes that could be digested in the same time
_PLAIN = (bool, int, float, str, bytes, type(None))


def function_name(value: Any) -> str | None:
    """What the user calls a function or a class. None for any other value."""
    if type(value) is MethodType:
        return function_name(value.__func__)
    if type(value) in (FunctionType, BuiltinFunctionType, np.ufunc) or is_a(value, type):
        return str(value.__name__)
    return None


class Contents(Walker[Reading]):
    max_depth = 6

    def __init__(self, context: Context, kinds: Kinds) -> None:
        self.cost = 0  # of all that was read so far, in bytes
        self._adapters = context.adapters
        self._kinds = kinds

    def readings(self, name: str, value: Any) -> list[Reading]:
        """One operand for each array or number, by its dotted path. What has too many parts to name is one operand."""
        return list(self.walk(value, name))

    def found_in(self, path: str, value: Any) -> list[Reading] | None:
        if value is None or is_a(value, (np.random.RandomState, np.random.Generator)):
            return []
        if type(value) in (bool, float) or is_a(value, (np.number, np.bool_)) or _is_small_int(value):
            return [array_reading(path, value)]
        return self._read_data(path, value)

    def unopened(self, path: str, value: Any) -> list[Reading]:
        return [data.digest_only(path, OBJECT, (), self.digest(value))]

    def is_unreadable(self, value: object) -> bool:
        """Whether it is data that cannot be read without using it up, or that lies in another library's memory."""
        is_iterator = any("__next__" in vars(kind) for kind in type(value).__mro__)
        return is_iterator or private.is_boosters_data(value)

    def is_tensor(self, value: object) -> bool:
        """Whether another framework's adapter owns the value."""
        return self._owner_of(value) is not None

    def _owner_of(self, value: object) -> Any:
        owner = next((adapter for adapter in self._adapters if adapter.owns(value)), None)
        return owner if owner is not None and isinstance(owner, ShowsResults) else None

    def _read_data(self, name: str, value: Any) -> list[Reading] | None:
        if is_a(value, (list, tuple)) or data.is_data(value):
            found = data.read(name, value)
        elif owner := self._owner_of(value):
            found = list(filter(None, [read_as_result(owner, name, value)]))
        else:
            return None
        self.cost += sum(8 * _size(each.slot.shape) + _COST_OF_A_VISIT for each in found or ())
        return found

    def parts_of(self, value: Any) -> list[tuple[str, Any]] | None:
        if is_estimator(value):
            return self.fitted_attributes(value)
        if is_a(value, (list, tuple)) and length(value) <= _MAX_NAMED_ITEMS:
            return _by_name_or_position(elements(value))
        if is_a(value, dict) and length(value) <= 4 * _MAX_NAMED_ITEMS:
            items = _without_timings(value)
            # A small vocabulary is still one thing, whose keys are data.
            is_record = all(type(key) is str and type(item) is not int for key, item in items)
            return sorted(items, key=lambda item: item[0]) if is_record else None
        return None

    def fitted_attributes(self, estimator: object) -> list[tuple[str, Any]]:
        """What an estimator has learned, public attributes first. Estimators among its parameters learn in place."""
        parameters = self._kinds.parameters_of(estimator)
        found = []
        for name, value in attributes_of(estimator).items():
            is_learned = _holds_an_estimator(value) if name in parameters else _can_be_learned(name, value)
            if is_learned:
                found.append((name, value))
        return sorted(found, key=lambda item: (item[0].startswith("_"), not _holds_floats(item[1]), item[0]))

    def digest(self, value: Any) -> int:
        hasher = xxh3_64()
        for piece in self._pieces(value, set()):
            hasher.update(piece)
        return hasher.intdigest()

    def _pieces(self, value: Any, above: set[int]) -> Iterator[bytes]:
        self.cost += _COST_OF_A_VISIT
        value = built_in(value)
        if type(value) is bytes or type(value) is str:
            self.cost += 20 * len(value)  # a booster's text is slow to make
            yield value.encode(errors="surrogatepass") if isinstance(value, str) else value
            yield b"\0"
        elif type(value) in _PLAIN or is_a(value, np.generic):
            yield f"{value!r},".encode()
        elif (found := self._read_data("", value)) is not None:
            yield repr([(each.slot.shape, each.digest) for each in found]).encode()
        elif id(value) not in above and len(above) < _MAX_DEPTH:
            yield f"{function_name(value) or type(value).__name__}(".encode()
            above.add(id(value))
            for part in self._parts(value):
                yield from self._pieces(part, above)
            above.discard(id(value))
            yield b")"

    def _parts(self, value: Any) -> list[Any]:
        """What goes into a digest, in an order that owes nothing to the hash seed."""
        if is_a(value, (list, tuple)):
            return elements(value)
        if is_a(value, np.ndarray):
            return list(np.ndarray.view(value, np.ndarray).ravel())
        if is_a(value, dict):
            return self._parts_of_dict(value)
        if type(value) in (set, frozenset):
            return [sorted(map(self.digest, value))]
        if is_estimator(value):
            return [part for item in self.fitted_attributes(value) for part in item]
        if type(value) is partial:
            return [value.func, value.args, value.keywords]
        if type(value) in (range, slice):
            return [value.start, value.stop, value.step]
        if is_a(value, enum.Enum):
            return [value._name_]
        if compiled := list(private.compiled_contents(value)):
            return compiled
        return self._parts_of_object(value)

    def _parts_of_dict(self, value: Any) -> list[Any]:
        keys = list(dict.keys(value))
        if len(keys) > 4 * _MAX_NAMED_ITEMS and all(type(key) is str for key in keys):  # a vocabulary
            keys.sort()
            return [keys, [dict.__getitem__(value, key) for key in keys]]
        items = [(self.digest(key), item) for key, item in _without_timings(value)]
        return [part for item in sorted(items, key=lambda item: item[0]) for part in item]

    def _parts_of_object(self, value: Any) -> list[Any]:
        """Another library's object may hold handles, ids and caches, so only its class counts."""
        kind = self._kinds.of(value)
        if function_name(value) or not (kind.is_users or kind.package == "sklearn"):
            return []
        if any(adapter.parts_of(value) is not None for adapter in self._adapters if isinstance(adapter, ShowsResults)):
            return []  # another framework's model, which its own adapter looks at
        attributes = sorted(attributes_of(value).items(), key=lambda item: item[0])
        return [part for item in attributes if _can_be_learned(*item) for part in item]


def _is_small_int(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _size(shape: tuple[int, ...]) -> int:
    size = 1
    for extent in shape:
        size *= extent
    return size


def _holds_floats(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "f"


def _without_timings(mapping: Any) -> list[tuple[Any, Any]]:
    return [(key, item) for key, item in dict.items(mapping) if not (type(key) is str and _is_timing(key, item))]


def _is_timing(name: str, value: object) -> bool:
    """Whether an attribute's name says that it holds a time.

    An integer under such a name is more often a count, or a word's place in a vocabulary.
    """
    return not is_a(value, (int, np.integer)) and catalog.TIMING.search(name) is not None


def _can_be_learned(name: str, value: object) -> bool:
    """A plain value that is not named as a fitted attribute may be an id, a label or a timer."""
    if name in private.MORE_PARAMETERS or name in private.BOOKKEEPING or _is_timing(name, value):
        return False
    if is_a(value, PurePath):
        return False
    if type(value) not in _PLAIN:
        return True
    return name.endswith("_") and not name.startswith("_") and type(value) is not str


def _holds_an_estimator(value: object) -> bool:
    """Whether a value is an estimator or a list with one in it, as a pipeline's `steps` are."""
    if is_a(value, (list, tuple)):
        return any(is_estimator(item) or _is_named_step(item) for item in elements(value)[:_MAX_NAMED_ITEMS])
    return is_estimator(value)


def _is_named_step(item: Any) -> bool:
    return type(item) in (tuple, list) and len(item) >= 2 and type(item[0]) is str and is_estimator(item[1])


def _by_name_or_position(items: list[Any]) -> list[tuple[str, Any]]:
    return [(item[0], item[1]) if _is_named_step(item) else (str(place), item) for place, item in enumerate(items)]

"""Digests any value, within a bounded cost. It runs no method of the user's own classes."""

import argparse
import array
import contextlib
import datetime
import decimal
import enum
import fractions
import io
import math
import os
import pathlib
import re
import stat
import sys
import time
import types
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

from xxhash import xxh3_64_intdigest

from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.objects.inert import (
    Classes,
    all_of_type,
    built_in,
    elements,
    is_a,
    kept_for_each_class,
    stored_attribute,
)
from bisect_repro.recording.statements.tables import package_of, reader_of
from bisect_repro.trace.statements import A_FILE, Value
from bisect_repro.trace.times import Period, Quantity, is_an_address, quantity_of

PLAIN = Classes(type(None), bool, int, float, complex, str, bytes)
CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)

_PARTS = 20_000  # of one value, at the coarsest grain. Each takes about two microseconds
_PLAIN_ITEMS_IN_A_PART = 8
_BYTES_IN_A_PART = 2**10
_MOST_MEASURED = 2**18  # elements of an array, for the order of its rows and the size of its error
_MOST_DESCRIPTORS = 1024
_DEEPEST = 16
_DEEPEST_NUMBERS = 2
_POINTER = 8
_BITS = 2**64
_SHOWN_WHOLE = (
    *(range, slice, bytearray, array.array, pathlib.PurePath, enum.Enum, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction, datetime.date, datetime.time, datetime.timedelta),
)
_RECORDS = (argparse.Namespace, types.SimpleNamespace)
# What a generator gives shows in the statement that draws. Its state would only make an unused one look like a fault.
_GENERATORS = frozenset({"Random", "RandomState", "Generator", "BitGenerator", "SeedSequence"})
_MADE_UP = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b0x[0-9a-f]{8,}|\btmp[a-z0-9_]{8}\b")


class Digest(NamedTuple):
    exact: int
    unordered: int


def _of_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def _joined(kind: str, parts: Sequence[Digest], *, has_order: bool = True) -> Digest:
    exact = [part.exact for part in parts]
    unordered = sum(part.unordered for part in parts)
    return Digest(_of_text(f"{kind}{exact if has_order else sorted(exact)}"), _of_text(f"{kind}{unordered}"))


_NOTHING = Digest(0, 0)


class Digester:
    """Digests one value."""

    def __init__(self, adapters: Sequence[Any], is_users: Callable[[type], bool], scale: int, started: float) -> None:
        """`scale` multiplies what may be spent. `started` is the time at which the run began."""
        self._adapters = adapters
        self._is_users = is_users
        self._most = self._left = _PARTS * scale
        self._period = Period(started, time.time())
        self._entered: dict[int, tuple[Digest, object]] = {}  # each is held, so that no other gets its id
        self._without_floats = 0
        self._floats = 0
        self._sketch = self._squares = 0.0
        self._is_cut = False
        self._opaque_parts = 0
        self._shape = ""

    @property
    def work(self) -> int:
        return self._most - self._left

    def value(self, value: Any, holder: Any) -> Value:
        digest = self.of_new_file(value) or self._of(value, 0, in_library=False)
        is_plain = type(value) in PLAIN
        return Value(
            digest.exact,
            type(value).__name__ + self._shape,
            digest.unordered,
            self._without_floats % _BITS,
            self._sketch,
            math.sqrt(self._squares),
            0 if is_plain else id(value),
            0 if holder is value else id(holder),
            self._is_cut,
            self._opaque_parts > 0,
        )

    def of_new_file(self, path: object) -> Digest | None:
        """The name of a file that this run has written stands for what the file holds. None for any other value."""
        if not (type(path) is str or (is_a(path, pathlib.Path) and not self._is_users(type(path)))):
            return None
        try:
            status = os.stat(cast(str, path))
            if not stat.S_ISREG(status.st_mode) or status.st_mtime < self._period.started or _is_in_use(status):
                return None
            with io.FileIO(cast(str, path)) as file:
                contents = file.read(self._left * _BYTES_IN_A_PART)
        except (OSError, ValueError):
            return None
        self._shape = A_FILE
        self._is_cut = len(contents) < status.st_size
        return self._of_leaf(contents)

    def _of(self, value: Any, depth: int, *, in_library: bool) -> Digest:
        self._left -= 1
        if self._left < 0 or depth > _DEEPEST:
            self._is_cut |= self._left < 0
            return _NOTHING if self._left < 0 else self._opaque()
        if id(value) in self._entered:
            return self._entered[id(value)][0]
        try:
            if type(plain := built_in(value)) in PLAIN or is_a(value, _SHOWN_WHOLE):
                return _NOTHING if in_library and self._is_of_the_surroundings(plain) else self._of_leaf(plain)
            self._entered[id(value)] = _NOTHING, value
            digest = self._of_composite(value, depth, in_library=in_library)
        except Exception as error:  # a library's method may raise anything, and another thread may change a container
            pass_on_if_theirs(error)
            return self._opaque()
        self._entered[id(value)] = digest, value
        return digest

    def _of_composite(self, value: Any, depth: int, *, in_library: bool) -> Digest:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is types.MethodType:
            return self._of(value.__self__, depth, in_library=in_library)
        if issubclass(kind, CODE):
            return _NOTHING if in_library or is_code(value) else self._opaque()
        if issubclass(kind, list | tuple | deque):
            items = list(deque.__iter__(value)) if issubclass(kind, deque) else elements(value)
            return self._of_items(items, depth, in_library=in_library)
        if issubclass(kind, set | frozenset):
            items = list((set if issubclass(kind, set) else frozenset).__iter__(value))
            return self._of_items(items, depth, in_library=in_library, has_order=False)
        if issubclass(kind, dict):
            return self._of_entries(list(dict.items(value)), depth, in_library=in_library)
        if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
            return self._of_array(numpy.asarray(value), depth)
        if read_table := reader_of(kind):
            return self._of_table(value, read_table, depth)
        return self._of_frameworks_own(value, depth) or self._of_object(value, depth, in_library=in_library)

    def _opaque(self) -> Digest:
        self._opaque_parts += 1
        return _NOTHING

    def _leaf(self, digest: int, unordered: int | None = None) -> Digest:
        """Of something that holds no floating-point number."""
        self._without_floats += digest
        return Digest(digest, digest if unordered is None else unordered)

    def _of_leaf(self, value: Any) -> Digest:
        if type(value) is float:
            self._add_floats([value])
            return Digest(*[_of_text(repr(value))] * 2)
        if is_a(value, (bytes, bytearray, array.array)):
            self._left -= len(value) // _BYTES_IN_A_PART
            return self._leaf(xxh3_64_intdigest(value))
        if is_a(value, enum.Enum):
            return self._leaf(_of_text(stored_attribute(value, "_name_") or ""))
        if self._is_users(type(value)):
            return self._opaque()
        text = value if type(value) is str else hex(value) if type(value) is int else repr(value)
        self._left -= len(text) // _BYTES_IN_A_PART
        return self._leaf(_of_text(text))

    def _add_floats(self, numbers: Iterable[float]) -> None:
        for number in filter(math.isfinite, numbers):
            self._floats += 1
            self._sketch += number * math.cos(self._floats)
            self._squares += number * number

    def _is_of_the_surroundings(self, value: Any) -> bool:
        """Libraries' objects keep the times and the ids of a run beside its results."""
        if type(value) in (int, float):
            return abs(value) < _BITS and (self._period.holds(value) or is_an_address(value) or value == os.getpid())
        if type(value) is str:
            return len(value) < _BYTES_IN_A_PART and (
                time.strftime("%Y-%m-%d") in value or bool(_MADE_UP.search(value))
            )
        return is_a(value, (datetime.datetime, datetime.timedelta, uuid.UUID))

    def _note_shape(self, depth: int, *sizes: int) -> None:
        if not depth and sizes:
            self._shape = f"[{', '.join(map(str, sizes))}]"

    def _stride(self, parts: int) -> int:
        """Every how manyth item is read, of a value that would cost this much."""
        stride = parts // max(self._left, 1) + 1
        self._is_cut |= stride > 1
        return stride

    def _of_items(self, items: list[Any], depth: int, *, in_library: bool, has_order: bool = True) -> Digest:
        self._note_shape(depth, len(items))
        are_plain = PLAIN.hold_all(islice(items, self._most * _PLAIN_ITEMS_IN_A_PART))
        are_plain &= not (in_library and len(items) < _PLAIN_ITEMS_IN_A_PART)
        stride = self._stride(len(items) // _PLAIN_ITEMS_IN_A_PART if are_plain else len(items))
        if stride > 1 and not has_order:  # a sample of a set would follow the hash seed
            return self._leaf(len(items))
        sample = items[::stride]
        if not (are_plain and PLAIN.hold_all(sample)):
            parts = [self._of(item, depth + 1, in_library=in_library) for item in sample]
            return _joined(f"items {len(items)}", parts, has_order=has_order)
        self._left -= len(sample) // _PLAIN_ITEMS_IN_A_PART
        texts = list(map(repr, sample))
        unordered = _of_text("\0".join(sorted(texts)))
        exact = _of_text("\0".join(texts)) if has_order else unordered
        if not (sample and all_of_type(sample, float) and has_order):
            return self._leaf(exact, unordered)
        self._add_floats(sample)
        return Digest(exact, unordered)

    def _of_entries(self, entries: list[tuple[Any, Any]], depth: int, *, in_library: bool) -> Digest:
        """The order of a dict counts, since whatever goes through it follows that order."""
        self._note_shape(depth, len(entries))
        parts = []
        for key, item in entries[:: self._stride(2 * len(entries))]:
            if in_library and _is_a_measurement(key, item):
                continue
            of_key, of_item = (self._of(part, depth + 1, in_library=in_library) for part in (key, item))
            parts.append(_joined(str(of_key.exact), [of_item]))
        return _joined("entries", parts)

    def _of_array(self, values: Any, depth: int) -> Digest:
        from bisect_repro.recording.statements.arrays import measure

        self._note_shape(depth, *values.shape)
        if values.dtype.names:  # the padding between its fields has no fixed value
            return _joined("fields", [self._of_array(values[name], depth + 1) for name in values.dtype.names])
        if values.dtype.kind in "OUST":
            sample = values.flat[:: self._stride(values.size // _PLAIN_ITEMS_IN_A_PART)]
            return self._of_items(sample.tolist(), depth + 1, in_library=False)
        stride = self._stride(values.nbytes // _BYTES_IN_A_PART)
        sample = values if stride == 1 else values.flat[::stride]
        self._left -= sample.nbytes // _BYTES_IN_A_PART + _POINTER
        measured = measure(sample, in_detail=sample.size <= _MOST_MEASURED)
        exact = _of_text(f"{values.dtype} {values.shape} {measured.digest}")
        if values.dtype.kind != "f":
            return self._leaf(exact, measured.unordered)
        self._sketch += measured.sketch
        self._squares += measured.squares
        return Digest(exact, measured.unordered)

    def _of_table(self, table: Any, read: Callable[[Any, int], list[tuple[str, Any]]], depth: int) -> Digest:
        shape = getattr(table, "shape", None) or (len(table),)
        self._note_shape(depth, *shape)
        columns = read(table, self._stride(2 * math.prod(shape) // _PLAIN_ITEMS_IN_A_PART))
        return _joined("table", [_joined(name, [self._of_array(column, depth + 1)]) for name, column in columns])

    def _of_frameworks_own(self, value: Any, depth: int) -> Digest | None:
        """Of a tensor or a model. None for anything else."""
        for adapter in reversed(self._adapters):
            if adapter.owns(value):
                reading = adapter.result_reading("", value)
                if reading is None or reading.slot.note:
                    return self._opaque()
                self._note_shape(depth, *reading.slot.shape)
                self._left -= math.prod(reading.slot.shape) * 4 // _BYTES_IN_A_PART + _POINTER
                return self._leaf(reading.digest)
            if (parts := adapter.parts_of(value)) is not None:
                return _joined("model", [self._of(part, depth + 1, in_library=True) for _, part in parts])
        return None

    def _of_object(self, value: Any, depth: int, *, in_library: bool) -> Digest:
        kind: Any = type(value)
        is_standard = package_of(kind) in sys.stdlib_module_names and not self._is_users(kind)
        if is_a_generator(kind):
            return _NOTHING
        if package_of(kind) == "bisect_repro":  # what a capture block gives holds the recording itself
            return _NOTHING
        if is_standard and kind not in _RECORDS:
            return self._opaque()
        in_library = not (is_standard or self._is_users(kind))
        opaque_before, shape = self._opaque_parts, self._shape
        digest = self._of_entries(attributes_of(value), depth + 1, in_library=in_library)
        has_hidden_state = _has_native_state(kind) or self._opaque_parts > opaque_before
        if has_hidden_state and in_library and _pickles_itself(kind):
            state = self._of(list(value.__reduce_ex__(2)[1:3]), depth + 1, in_library=True)
            digest = _joined("state", [digest, state])
        elif _has_native_state(kind):
            digest = _joined("buffer", [digest, self._of_buffer(value)])
        self._shape = shape
        return digest

    def _of_buffer(self, value: Any) -> Digest:
        try:
            with memoryview(value) as view:
                return self._of_leaf(view.tobytes()) if view.nbytes < self._left * _BYTES_IN_A_PART else self._opaque()
        except TypeError:
            return self._opaque()


def _is_a_measurement(name: object, value: Any) -> bool:
    """Whether a value is a time or an amount of memory. A name alone does not tell: a store can be called `memory`."""
    return type(name) is str and quantity_of(name) in (Quantity.DURATION, Quantity.RESOURCE) and _is_numbers(value)


def _is_numbers(value: Any, depth: int = 0) -> bool:
    if is_a(value, (list, tuple, dict)) and depth < _DEEPEST_NUMBERS:
        items = dict.values(value) if is_a(value, dict) else elements(value)
        return all(_is_numbers(item, depth + 1) for item in islice(items, _PLAIN_ITEMS_IN_A_PART))
    return value is None or is_a(value, (int, float)) or package_of(type(value)) == "numpy"


def is_code(value: Any) -> bool:
    """Whether a value is a module, a class or a function that is the same in every run."""
    if type(value) is not types.FunctionType:
        return is_a(value, CODE)
    home = sys.modules.get(value.__module__)
    return "<" not in value.__qualname__ and home is not None and value.__qualname__.partition(".")[0] in vars(home)


def _is_in_use(status: os.stat_result) -> bool:
    """Whether this process has a file open. Closing another descriptor would drop its locks, as SQLite's are."""
    for descriptor in range(_MOST_DESCRIPTORS):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


def is_a_generator(kind: type) -> bool:
    return any(base.__name__ in _GENERATORS for base in kind.__mro__)


def attributes_of(value: Any) -> list[tuple[str, Any]]:
    """Sorted, since the order in which they were set means nothing."""
    try:
        stored = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        stored = {}
    kind: Any = type(value)
    stored |= {name: stored_attribute(value, name) for name in _slots_of(kind)}
    return [(name, stored[name]) for name in sorted(name for name in stored if type(name) is str)]


@kept_for_each_class
def _slots_of(kind: type) -> list[str]:
    members = ((name, member) for base in kind.__mro__ for name, member in vars(base).items())
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


@kept_for_each_class
def _has_native_state(kind: type) -> bool:
    """Whether an instance takes more memory than its slots, its dict and its weak references do."""
    pointers = len(_slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers


@kept_for_each_class
def _pickles_itself(kind: type) -> bool:
    """Whether a class says what its state is. Asking an iterator could use it up."""
    defined = {name for base in kind.__mro__[:-1] for name in vars(base)}
    return "__next__" not in defined and not defined.isdisjoint({"__getstate__", "__reduce__", "__reduce_ex__"})

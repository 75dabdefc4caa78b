"""Turns the contents of one file into a flat list of arrays, numbers and texts, each with its path."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from bisect_repro.collecting.hiding import Hider
from bisect_repro.trace.arrays import Array, as_real, digest_array
from bisect_repro.trace.generator_names import GENERATOR_STATES
from bisect_repro.trace.output import Member
from bisect_repro.trace.sketch import sketch

Bytes = bytes | bytearray | memoryview

_MOST_MEMBERS = 20_000
_MOST_VALUES = 256
_MOST_TEXT = 2**16
_NUMBERS = frozenset({int, float, bool})
_LARGEST_EXACT = 2**53
_PYTHONS_STATE = "int64", (625,)
_NAMES_A_GENERATOR = re.compile(r"rng|random|cuda|generator", re.IGNORECASE)


@dataclass
class Room:
    """What is left to spend on all the files of one run."""

    text: int = 2**24  # bytes that are kept
    measured: int = 2**26  # bytes of arrays whose bounds and sketches are worked out
    members: int = 200_000


class Members:
    def __init__(self, hider: Hider, room: Room) -> None:
        self.kept: list[Member] = []
        self._hider = hider
        self._room = room
        self._rest: xxh3_64 | None = None
        self._paths: dict[int, tuple[str, object]] = {}  # of the containers that were entered, which are held

    @property
    def rest(self) -> int | None:
        return self._rest.intdigest() if self._rest else None

    def _has_room(self, path: str, digest: int) -> bool:
        if len(self.kept) < _MOST_MEMBERS and self._room.members > 0:
            self._room.members -= 1
            return True
        self._rest = self._rest or xxh3_64()
        self._rest.update(f"{path} {digest}".encode(errors="replace"))
        return False

    def add(self, path: str, value: Any) -> None:
        """Add any value that a reader has made. A mapping's order means nothing."""
        if isinstance(value, np.ndarray | np.generic):
            self.add_array(path, np.asarray(value))
        elif isinstance(value, Bytes):
            self.add_bytes(path, value)
        elif _is_number(value):
            self.add_array(path, np.array(value))
        elif isinstance(value, Mapping | list | tuple):
            self._add_container(path, value)
        else:
            self.add_text(path, str(value))

    def _add_container(self, path: str, container: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> None:
        if not container:
            self.add_text(path, "empty")
        elif not isinstance(container, Mapping) and all(map(_is_number, container)):
            self.add_array(path, np.array(container))
        elif id(container) in self._paths and not isinstance(container, tuple):
            self.add_text(path, f"the same as {self._paths[id(container)][0]}")
        else:
            self._paths[id(container)] = path, container
            items = sorted(container.items(), key=_name_of) if isinstance(container, Mapping) else enumerate(container)
            for key, item in items:
                self.add(joined(path, key), item)

    def add_array(self, path: str, array: Array) -> None:
        if array.dtype.names:  # field by field, since the padding between them has no fixed value
            for name in array.dtype.names:
                self.add_array(joined(path, name), array[name])
        elif array.dtype.kind == "O":
            self.add(path, array.tolist())
        elif array.dtype.kind in "SUTMm":
            self.add_text(path, "\n".join(map(str, array.ravel().tolist())))
        elif _is_generator_state(path, array):
            self.add_text(path, "a random generator")
        else:
            self._add_numbers(path, _without_padding(array))

    def _add_numbers(self, path: str, array: Array) -> None:
        digest = digest_array(array)
        if not self._has_room(path, digest):
            return
        first = as_real(array.flat[:_MOST_VALUES]).astype("<f8")
        bounds, sketched = None, b""
        if 0 < array.nbytes <= self._room.measured:
            self._room.measured -= array.nbytes
            values = as_real(array) if array.size > _MOST_VALUES else first
            bounds = float(values.min()), float(values.max())
            sketched = sketch(values).astype("<f8").tobytes() if array.size > _MOST_VALUES else b""
        kind = f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"
        self.kept.append(Member(self._hider.text(path), digest, kind, array.size, first.tobytes(), bounds, sketched))

    def add_text(self, path: str, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        digest = xxh3_64_intdigest(data)
        if not self._has_room(path, digest):
            return
        if len(data) > min(_MOST_TEXT, self._room.text):
            self.kept.append(Member(self._hider.text(path), digest, f"text of {math.ceil(len(data) / 1e3):,} kB"))
            return
        self._room.text -= len(data)
        hidden = self._hider.value(path, data.decode())
        self.kept.append(Member(self._hider.text(path), xxh3_64_intdigest(hidden.encode()), text=hidden))

    def add_bytes(self, path: str, data: Bytes) -> None:
        """Add bytes of no known format."""
        digest = xxh3_64_intdigest(data)
        if self._has_room(path, digest):
            self.kept.append(Member(self._hider.text(path), digest))


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_generator_state(path: str, array: Array) -> bool:
    if array.size > _MOST_VALUES:
        return (array.dtype.name, array.shape) in GENERATOR_STATES or (array.dtype.name, array.shape) == _PYTHONS_STATE
    return (array.dtype.name, array.shape) in GENERATOR_STATES and bool(_NAMES_A_GENERATOR.search(path))


def _name_of(item: tuple[object, object]) -> str:
    return str(item[0])


def _is_number(value: Any) -> bool:
    return type(value) in _NUMBERS and (type(value) is not int or abs(value) < _LARGEST_EXACT)


def _without_padding(array: Array) -> Array:
    if array.dtype.char in "gG":  # long doubles have bytes of no fixed value
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

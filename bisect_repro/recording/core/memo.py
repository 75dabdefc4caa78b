"""A cache for the hot path. A hit is a plain lookup in a dict, which is quicker than a call of a cached function."""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """Makes the value of a missing key. When it is full, it forgets everything."""

    def __init__(self, make: Callable[[K], V], room: int) -> None:
        self._make = make
        self._room = room

    def __missing__(self, key: K) -> V:
        if len(self) >= self._room:
            self.clear()
        value = self[key] = self._make(key)
        return value

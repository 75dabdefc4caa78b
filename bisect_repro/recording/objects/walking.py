"""The one walk through nested values, and the one reading of what lists, tuples and dicts hold."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any, Generic, TypeVar

from bisect_repro.recording.objects import inert

T = TypeVar("T")
Parts = Iterable[tuple[Any, Any]]  # each with its key


class Walker(ABC, Generic[T]):
    """Goes through a value depth first, and names each part by its dotted path.

    A subclass says what it looks for, and which values it opens. The paths are stored in captures, so a change to them
    makes new runs unlike old ones.
    """

    max_depth: int

    @abstractmethod
    def found_in(self, path: str, value: Any) -> Iterable[T] | None:
        """What a value gives by itself. None if it is to be opened."""

    @abstractmethod
    def parts_of(self, value: Any) -> Parts | None:
        """What a value holds. None if it cannot be opened."""

    def unopened(self, path: str, value: Any) -> Iterable[T]:
        """What to give for a value that cannot be opened, or that lies too deep."""
        return ()

    def walk(self, value: Any, path: str = "", depth: int = 0) -> Iterator[T]:
        found = self.found_in(path, value)
        if found is not None:
            yield from found
            return
        parts = self.parts_of(value) if depth < self.max_depth else None
        if parts is None:
            yield from self.unopened(path, value)
            return
        for key, part in parts:
            yield from self.walk(part, f"{path}.{key}" if path else str(key), depth + 1)


def stored_items(container: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a list, a tuple or a dict, read without running any code of its class.

    Returns None for any other value. Of a dict, only the items whose keys are text or whole numbers have a name.
    """
    if inert.is_a(container, (list, tuple)):
        return list(enumerate(inert.elements(container)))
    if not inert.is_a(container, dict):
        return None
    items = list(dict.items(container))  # in one step, since another thread may change it
    named = [(inert.plain_text(key), item) for key, item in items if inert.is_a(key, (str, int))]
    # Sorted, because the order of keys may follow the hash seed and means nothing.
    return sorted(named, key=itemgetter(0))

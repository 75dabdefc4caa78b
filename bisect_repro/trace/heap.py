"""Finds the bytes that a capture keeps of its tensors: values, sketches, folds and digests of rows."""

from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from bisect_repro.trace.arrays import Array
from bisect_repro.trace.layout import Form
from bisect_repro.trace.tables import Tables

_PAGE = 2**16  # bytes


class Heap:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._size = tables.lengths["heap"]
        self._places = lru_cache(maxsize=16)(self._read_places)
        self._page = lru_cache(maxsize=16)(self._read_page)

    def stored(self, event: int, position: int, form: Form) -> NDArray[np.uint8] | None:
        place = self._places(event).get((position, form))
        if place is None:
            return None
        offset, size = place
        page, start = divmod(offset, _PAGE)
        # One read takes as long as copying a page, and small values such as sketches lie together.
        if start + size <= _PAGE and offset + size <= self._size:
            return self._page(page)[start : start + size].copy()
        return self._tables.read("heap", offset, offset + size)

    @cached_property
    def _values(self) -> tuple[NDArray[np.uint64], Array]:
        """The rows of the table of values in the order of their events, after the column of those."""
        rows = self._tables.read("values")
        if rows["size"].sum(dtype=np.float64) > self._size:
            raise self._tables.damaged("its stored values overlap")
        events = np.ascontiguousarray(rows["event"])
        if (events[1:] >= events[:-1]).all():
            return events, rows
        order = np.argsort(events, kind="stable")
        return events[order], rows[order]

    def _read_places(self, event: int) -> dict[tuple[int, int], tuple[int, int]]:
        """The offset and size of what one event keeps, by slot and form."""
        events, rows = self._values
        start, stop = events.searchsorted(np.array([event, event + 1], np.uint64))
        return {(slot, form): (offset, size) for _, slot, form, offset, size in reversed(rows[start:stop].tolist())}

    def _read_page(self, page: int) -> Array:
        return self._tables.read("heap", page * _PAGE, min((page + 1) * _PAGE, self._size))

"""Sites that repeat an earlier one in other sizes, as each new length of a batch of text makes them.

Only the sizes are stored, and they are decoded only for the events that are looked at.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bisect_repro.trace.events import Holds, Kind, Setting, Site, Slot

MAX_DIMENSIONS = 64
FIRST_RESIZED = 2**31  # an event's site numbers a resized site from here on

_SIZES_AS_TEXT = re.compile(r"[\[(][-\d, ]*[\])]")
# The shapes of weights and of their like identify a model, so each has a site of its own.
_MAY_BE_RESIZED = (Holds.NOTHING, Holds.ATTRIBUTE, Holds.BUFFER)


def without_sizes(site: Site) -> tuple[object, ...]:
    """A key that is equal for a site and for all its resized forms."""
    slots = [(slot[:3], slot[5:]) if slot.holds in _MAY_BE_RESIZED else slot for slot in site.slots]
    arguments = [name if _gives_sizes(site, value) else (name, value) for name, value in site.arguments]
    return site._replace(slots=(), arguments=()), *slots, *arguments


def _gives_sizes(site: Site, argument: Setting) -> bool:
    return site.kind is Kind.OP and isinstance(argument, str) and _SIZES_AS_TEXT.fullmatch(argument) is not None


def _usual_strides(original: Slot, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Row-major strides, or none for a framework that gives none."""
    if not original.strides:
        return ()
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


class ResizedWriter:
    """Collects resized sites, for one line of metadata in each commit."""

    def __init__(self) -> None:
        self._first_waiting = FIRST_RESIZED
        self.waiting: list[tuple[int, int, str]] = []

    def add(self, site: Site, fingerprint: int, original: Site, original_number: int) -> int:
        """Return the number by which events refer to the site."""
        changes: list[tuple[object, ...]] = []
        for position, (slot, before) in enumerate(zip(site.slots, original.slots, strict=True)):
            if slot == before:
                continue
            if slot.strides == _usual_strides(before, slot.shape):
                changes.append((position, slot.shape))
            else:
                changes.append((position, slot.shape, slot.strides))
        changes += [argument for argument in site.arguments if argument not in original.arguments]
        self.waiting.append((original_number, fingerprint, _to_json(changes)))
        return self._first_waiting + len(self.waiting) - 1

    def committed(self) -> None:
        self._first_waiting, self.waiting = self._first_waiting + len(self.waiting), []

    def line(self) -> dict[str, object]:
        originals, fingerprints, changes = zip(*self.waiting, strict=True)
        return {
            "sites": originals,
            "fingerprints": np.array(fingerprints, "<u8").tobytes().hex(),
            "changes": "\n".join(changes),
        }


_to_json = json.JSONEncoder(separators=(",", ":")).encode


class ResizedSites:
    """The resized sites of a capture. What is malformed raises ValueError, TypeError or LookupError."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites
        self._originals: list[NDArray[np.uint32]] = []
        self._fingerprints: list[NDArray[np.uint64]] = []
        self._changes: list[str] = []
        self._starts = [0]
        self._split_changes = lru_cache(maxsize=8)(lambda line: self._changes[line].split("\n"))

    def add_line(self, fields: dict[str, Any]) -> None:
        originals = np.array(fields["sites"], np.uint32).reshape(-1)
        fingerprints = np.frombuffer(bytes.fromhex(fields["fingerprints"]), "<u8")
        changes = str(fields["changes"])
        if not len(originals) == len(fingerprints) == changes.count("\n") + 1 or originals.max() >= len(self._sites):
            raise ValueError("a line of 'resized' is malformed")
        self._originals.append(originals)
        self._fingerprints.append(fingerprints)
        self._changes.append(changes)
        self._starts.append(self._starts[-1] + len(originals))

    def originals(self) -> NDArray[np.uint32]:
        """The number of the site that each one repeats."""
        return np.concatenate([np.zeros(0, np.uint32), *self._originals])

    def fingerprints(self) -> NDArray[np.uint64]:
        return np.concatenate([np.zeros(0, np.uint64), *self._fingerprints])

    def decode(self, number: int) -> Site:
        line = bisect_right(self._starts, number) - 1
        offset = number - self._starts[line]
        original = self._sites[int(self._originals[line][offset])]
        slots, texts = list(original.slots), {}
        for place, sizes, *given_strides in json.loads(self._split_changes(line)[offset]):
            if isinstance(place, str):
                texts[place] = str(sizes)
                continue
            shape = checked_shape(sizes)
            strides = tuple(map(int, given_strides[0])) if given_strides else _usual_strides(slots[place], shape)
            slots[place] = slots[place]._replace(shape=shape, strides=strides)
        arguments = tuple((name, texts.get(name, value)) for name, value in original.arguments)
        return original._replace(slots=tuple(slots), arguments=arguments)


def checked_shape(sizes: Sequence[Any]) -> tuple[int, ...]:
    """A tensor's shape. Raises ValueError for one that no tensor has."""
    shape = tuple(map(int, sizes))
    if len(shape) > MAX_DIMENSIONS or not all(-1 <= size < 2**63 for size in shape):
        raise ValueError("a tensor has an impossible shape")
    return shape

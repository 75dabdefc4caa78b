"""Compares the members of two files: arrays and numbers by their values, and texts as lines."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bisect_repro.comparison.output.differences import Difference, Limit, Terms, Weight, weigh
from bisect_repro.comparison.output.lines import Key, Line, Side, Table, digest_of, shape_of_name
from bisect_repro.comparison.output.text import TextComparison
from bisect_repro.comparison.output.tokens import Looks
from bisect_repro.trace.output import Document, Maker, Member, Origin

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_SHOWN_OF_TEXT = 60


def label_of(member: Member, file: str) -> str:
    """The last names in a member's path. One that fills its file goes by the file's name."""
    names = [name for name in member.path.split(".") if name and not name.isdecimal()]
    return ".".join(names[-2:]) or file.rpartition("/")[2].partition(".")[0]


def spot_of(member: Member, document: Document) -> str:
    """Names a member in every run. The items of a list share one."""
    return digest_of([shape_of_name(document.name), _INDEX.sub("", member.path)])


def values_of(member: Member) -> NDArray[np.float64]:
    return np.frombuffer(member.values, "<f8")


def looks_of(member: Member, document: Document, side: Side) -> Looks:
    """What an array or a number seems to be."""
    origin = side.output.origins[document.origin]
    if member.bounds is None:
        return Looks.RESULT
    if member.size == 1 and f"{member.bounds[0]:.9g}" in side.lexer.processes:
        return Looks.SURROUNDINGS
    looks = side.lexer.looks_of(label_of(member, document.name), *member.bounds, origin)
    is_all_timed = len(document.members) == 1 and (True,) in origin.timed_places and "," not in member.type
    return Looks.TRACED_TIME if looks is Looks.UNKNOWN and is_all_timed else looks


def lines_of(member: Member, document: Document, side: Side) -> list[Line]:
    origin, label = side.output.origins[document.origin], label_of(member, document.name)
    # The statement's values are the file's members, and not the words in one of them.
    origin = Origin(
        origin.maker, origin.stack, origin.writers, origin.rank, False, origin.timing, has_ids=origin.has_ids
    )
    table = Table("")
    lines = (member.text or "").split("\n")
    return [Line(line, origin, document.step, 0, side.lexer, table, "", label) for line in lines]


class MemberComparison:
    def __init__(self, terms: Terms, sides: tuple[Side, Side], a: Document, b: Document) -> None:
        self._terms = terms
        self._sides = sides
        self._a, self._b = a, b
        self._origin = sides[0].output.origins[a.origin]

    def differences(self) -> Iterator[Difference]:
        of_a, of_b = _by_path(self._a), _by_path(self._b)
        for key in of_a | of_b:
            a, b = of_a.get(key), of_b.get(key)
            if a is None or b is None:
                yield self._difference(self._weight_of_other_shape(), a, b)
            elif a.text is not None and b.text is not None:
                yield from self._of_texts(a, b)
            elif (a.digest, a.type) != (b.digest, b.type):
                yield from self._of_values(a, b)

    def _weight_of_other_shape(self) -> Weight:
        """Of a member that only one run has, or that has another size there."""
        if self._terms.limit or self._terms.is_resumed or not self._terms.is_same_program:
            return Weight.EXTRA
        if self._a.name in self._terms.leftovers or self._origin.maker is not Maker.USER:
            return Weight.UNCLEAR
        return weigh(Looks.RESULT, self._origin)

    def _of_texts(self, a: Member, b: Member) -> Iterator[Difference]:
        if a.text == b.text:
            return
        key = Key("", None)
        lines_a, lines_b = lines_of(a, self._a, self._sides[0]), lines_of(b, self._b, self._sides[1])
        for found in TextComparison(self._terms, self._a.name).differences({key: lines_a}, {key: lines_b}):
            yield replace(found, part=a.path, spot=spot_of(a, self._a), saved_as=self._a.saved_as)

    def _of_values(self, a: Member, b: Member) -> Iterator[Difference]:
        limit = self._terms.limit
        if not (a.size and b.size):  # bytes, or a text that was too long to keep
            is_text = a.type.startswith("text")
            weight = weigh(Looks.UNKNOWN, self._origin) if is_text else Weight.UNREAD
            is_known = self._a.saved_as is not None and not is_text  # its tensors were compared as it was saved
            yield self._difference(Weight.LISTED if limit or is_known else weight, a, b)
            return
        looks = max(looks_of(a, self._a, self._sides[0]), looks_of(b, self._b, self._sides[1]))
        if looks <= Looks.TRACED_TIME:
            yield self._difference(weigh(looks, self._origin), a, b)
        elif _shape(a) != _shape(b) and (self._terms.is_resumed or self._a.name in self._terms.leftovers):
            yield self._difference(self._weight_of_other_shape(), a, b)
        elif _shape(a) != _shape(b):
            yield self._difference(weigh(Looks.RESULT, self._origin), a, b)
        elif of_numbers := self._weight_of_numbers(a, b, looks):
            yield self._difference(of_numbers, a, b)

    def _weight_of_numbers(self, a: Member, b: Member, looks: Looks) -> Weight | None:
        """None if they are within the limit."""
        values_a, values_b = values_of(a), values_of(b)
        is_whole = len(values_a) == len(values_b) >= a.size
        if is_whole and self._only_times_differ(values_a, values_b):
            return Weight.SURROUNDINGS
        if a.size == 1 and self._terms.is_a_setting(_spelled(a), _spelled(b), a.path):
            return Weight.SURROUNDINGS
        if self._terms.limit:
            if self._a.saved_as is not None and a.size > 1 and self._terms.saves_were_measured:
                return None
            measured = (values_a, values_b) if is_whole else (np.frombuffer(a.sketch), np.frombuffer(b.sketch))
            if not len(measured[0]) == len(measured[1]) > 0:
                return Weight.UNREAD
            if is_within(self._terms.limit, *measured, a.size):
                return None
        if self._terms.is_resumed and self._origin.maker is not Maker.USER:
            return Weight.EXTRA
        return weigh(looks, self._origin)

    def _only_times_differ(self, a: NDArray[np.float64], b: NDArray[np.float64]) -> bool:
        """As in a table with a column of the clock's readings."""
        differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
        periods = [side.lexer.period for side in self._sides]
        return bool(differ.any()) and all(map(periods[0].holds, a[differ])) and all(map(periods[1].holds, b[differ]))

    def _difference(self, weight: Weight, a: Member | None, b: Member | None) -> Difference:
        member = a or b
        assert member is not None
        part = member.path
        shown_a, shown_b = (_described(each) if each else None for each in (a, b))
        if a and b and a.size > 1 and a.type == b.type and (index := _first_differing(a, b)) is not None:
            part = f"{part}[{_position(a, index)}]"
            shown_a, shown_b = _spelled(a, index), _spelled(b, index)
        return Difference(
            weight=weight,
            origin=self._origin,
            step=self._a.step,
            file=self._a.name,
            part=part,
            a=shown_a,
            b=shown_b,
            spot=spot_of(member, self._a),
            saved_as=self._a.saved_as,
            could_be_a_time=all(each and each.bounds and each.bounds[0] >= 0 for each in (a, b)),
        )


def is_within(limit: Limit, a: NDArray[np.float64], b: NDArray[np.float64], size: int) -> bool:
    """Whether two arrays of this size are close, from their values or their sketches."""
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return False
    distance, norm = np.linalg.norm(a[finite] - b[finite]), np.linalg.norm(a[finite])
    return limit.allows(float(distance / np.sqrt(size)), float(norm / np.sqrt(size)))


def _by_path(document: Document) -> dict[tuple[str, int], Member]:
    """Two paths can be equal once a secret is taken out of them."""
    members: dict[tuple[str, int], Member] = {}
    counts: dict[str, int] = {}
    for member in document.members:
        counts[member.path] = counts.get(member.path, 0) + 1
        members[member.path, counts[member.path]] = member
    return members


def _shape(member: Member) -> str:
    return member.type.partition("[")[2]


def _first_differing(a: Member, b: Member) -> int | None:
    length = min(len(a.values), len(b.values), a.size * 8)
    differ = np.flatnonzero(np.frombuffer(a.values[:length], "<u8") != np.frombuffer(b.values[:length], "<u8"))
    return int(differ[0]) if len(differ) and "complex" not in a.type else None


def _position(member: Member, index: int) -> str:
    try:
        shape = [int(size) for size in _shape(member).rstrip("]").split(",")]
        return ", ".join(map(str, np.unravel_index(index, shape)))
    except ValueError:  # a damaged capture
        return str(index)


def _spelled(member: Member, index: int = 0) -> str:
    values = values_of(member)
    if index >= len(values):
        return member.type
    if member.type.startswith("bool"):
        return str(bool(values[index]))
    return repr(float(values[index])) if member.type.startswith("float64") else f"{values[index]:.9g}"


def _described(member: Member) -> str:
    if member.text is not None:
        return member.text[:_SHOWN_OF_TEXT]
    if member.size == 1:
        return _spelled(member)
    return f"{member.type or 'bytes'} with the digest {member.digest % 2**16:04x}"

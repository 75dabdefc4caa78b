"""Pairs the lines of two texts, and compares each pair by its words and numbers."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import zip_longest
from operator import attrgetter

from bisect_repro.comparison.output.differences import Difference, Terms, Weight, weigh
from bisect_repro.comparison.output.lines import Key, Line, place_of
from bisect_repro.comparison.output.tokens import Looks, Token
from bisect_repro.trace.output import Maker, Origin, Timing

Groups = dict[Key, list[Line]]
LinePair = tuple[Line | None, Line | None]

_UNMARKED = Key("", None)
_MOST_ALIGNED = 2_000  # lines; the time that it takes grows with their square


class TextComparison:
    def __init__(self, terms: Terms, file: str, *, may_lack_lines: bool = False) -> None:
        """`may_lack_lines` says that one text was cut, or goes on from an earlier one."""
        self._terms = terms
        self._file = file
        self._may_lack_lines = may_lack_lines
        self._origins: dict[tuple[str, ...], Origin] = {}  # by wording

    def differences(self, a: Groups, b: Groups) -> Iterator[Difference]:
        if _UNMARKED in a:
            firsts = {key.place: lines[0] for key, lines in a.items() if key.place}
            self._origins = {line.wording: line.origin for line in firsts.values()}
        unpaired_a: Groups = {key: lines for key, lines in a.items() if len(lines) != len(b.get(key, ()))}
        unpaired_b: Groups = {key: lines for key, lines in b.items() if len(lines) != len(a.get(key, ()))}
        for key in a.keys() - unpaired_a.keys():
            yield from self._of_group(a[key], b[key])
        # A line can have its mark in one run and none in the other, or be printed a step later.
        _cancel_equal(unpaired_a, unpaired_b)
        lone_a, lone_b = [], []
        for key in unpaired_a | unpaired_b:
            if key in a and key in b:
                yield from self._of_uneven_group(unpaired_a.get(key, []), unpaired_b.get(key, []))
            else:
                lone_a += unpaired_a.get(key, [])
                lone_b += unpaired_b.get(key, [])
        yield from self._of_lone_lines(lone_a, lone_b)

    def _of_group(self, a: list[Line], b: list[Line]) -> Iterator[Difference]:
        pairs = [(own, other) for own, other in zip(a, b, strict=True) if own.text != other.text]
        is_reordered = _are_reordered(pairs)
        if is_reordered and a[0].origin.is_concurrent:
            return
        if is_reordered and a[0].origin.maker is Maker.LIBRARY:
            # Its messages may follow a set of its own. What it writes to a file may be the script's data.
            weight = Weight.UNCLEAR if self._file and not self._terms.limit else Weight.EXTRA
            own, other = next((own, other) for own, other in pairs if own.essence != other.essence)
            yield replace(self._whole_lines(weight, own, other), is_reordered=True)
            return
        if a[0].origin.is_concurrent:
            in_order = attrgetter("essence")
            pairs = list(zip(sorted(a, key=in_order), sorted(b, key=in_order), strict=True))
        for own, other in pairs:
            for difference in self._of_pair(own, other):
                yield replace(difference, is_reordered=is_reordered)

    def _of_uneven_group(self, a: list[Line], b: list[Line]) -> Iterator[Difference]:
        """One place printed more lines in one run."""
        for own, other in _aligned(a, b):
            if own and other and own.origin.timing is not Timing.DECIDES:
                yield from self._of_pair(own, other)
                continue
            line = own or other
            assert line is not None
            if line.origin.timing is Timing.DECIDES:
                weight = Weight.SURROUNDINGS
            elif self._terms.is_same_program and not self._may_lack_lines:
                weight = self._weight_of_other_words(line)
            else:
                weight = Weight.EXTRA
            yield self._whole_lines(weight, own, other)

    def _of_lone_lines(self, a: list[Line], b: list[Line]) -> Iterator[Difference]:
        """Lines from places that print nothing in that step of the other run. An edited line is known by its words."""
        pairs = _paired_by(lambda line: (line.step, line.wording), a, b)
        is_users = [any(line and line.origin.maker is Maker.USER for line in side) for side in _lone(pairs)]
        took_other_branches = all(is_users) and self._terms.is_same_program and not self._terms.leftovers
        for own, other in pairs:
            line = own or other
            assert line is not None
            if line.origin.timing is Timing.DECIDES:
                yield self._whole_lines(Weight.SURROUNDINGS, own, other)
            elif own and other:
                yield from self._of_pair(own, other)
            elif took_other_branches and line.origin.maker is Maker.USER and not self._terms.is_resumed:
                yield self._whole_lines(Weight.UNCLEAR, own, other)
            else:
                yield self._whole_lines(Weight.EXTRA, own, other)

    def _of_pair(self, a: Line, b: Line) -> Iterator[Difference]:
        if a.text == b.text:
            return
        if a.origin.maker is Maker.UNKNOWN and (origin := self._origins.get(a.wording)):
            # A line that is printed very often is marked only at first.
            a, b = replace(a, origin=origin), replace(b, origin=origin)
        if a.table.delimiter:  # a run that appends to a table writes no names
            b.header = b.header or a.header
        if a.origin.maker is not Maker.USER and a.has_a_time and a.header and a.wording != b.wording:
            yield self._whole_lines(Weight.EXTRA, a, b)  # the rows of a profile, which are sorted by their times
            return
        tokens_a, tokens_b = list(enumerate(a.tokens)), list(enumerate(b.tokens))
        if a.tokens == b.tokens or (a.essence == b.essence and len(tokens_a) != len(tokens_b)):
            yield self._whole_lines(Weight.SURROUNDINGS, a, b)
            return
        if len(tokens_a) != len(tokens_b) or (a.wording == b.wording and _are_shifted(a.tokens, b.tokens)):
            tokens_a = [(place, token) for place, token in tokens_a if token.may_be_a_result]
            tokens_b = [(place, token) for place, token in tokens_b if token.may_be_a_result]
        if len(tokens_a) != len(tokens_b):
            yield self._whole_lines(self._weight_of_changed_words(a, b), a, b)
            return
        for (place, own), (_, other) in zip(tokens_a, tokens_b, strict=True):
            if own.text != other.text and (weight := self._weight_of_tokens(own, other, a)):
                difference = self._whole_lines(weight, a, b)
                spot = difference.spot if own.number is None else a.spot(place)
                could_be_a_time = all(token.number is not None and token.number >= 0 for token in (own, other))
                yield replace(
                    difference, a=own.text, b=other.text, part=own.label, spot=spot, could_be_a_time=could_be_a_time
                )

    def _weight_of_tokens(self, a: Token, b: Token, line: Line) -> Weight | None:
        """None if they are within the limit."""
        looks = max(a.looks, b.looks)
        if min(a.looks, b.looks) is Looks.SURROUNDINGS and None in (a.number, b.number):
            looks = Looks.SURROUNDINGS  # a made-up name that happens to read like a word in one run
        if looks <= Looks.TRACED_TIME:
            return weigh(looks, line.origin)
        if self._terms.is_a_setting(a.text, b.text, a.label):
            return Weight.SURROUNDINGS
        if a.number is None or b.number is None:
            return self._weight_of_other_words(line, is_paired=True)
        if self._terms.limit and self._terms.limit.allows_printed(a, b):
            return None
        if line.origin.maker is not Maker.USER and (self._terms.is_resumed or self._is_interleaved(line)):
            return Weight.EXTRA
        if line.is_under_a_heading_of_times and all(map(line.lexer.period.could_last, (a.number, b.number))):
            return Weight.UNCLEAR
        return weigh(looks, line.origin)

    def _weight_of_changed_words(self, a: Line, b: Line) -> Weight:
        changed = (Counter(a.essence) - Counter(b.essence)), (Counter(b.essence) - Counter(a.essence))
        if any(not words.keys().isdisjoint(only) for words, only in zip(changed, self._terms.settings, strict=True)):
            return Weight.SURROUNDINGS
        return self._weight_of_other_words(a, is_paired=True)

    def _weight_of_other_words(self, line: Line, *, is_paired: bool = False) -> Weight:
        """Libraries and native code log as they please: once for each cache that they fill, or by what was quicker."""
        if self._terms.limit:
            return Weight.LISTED
        if line.origin.maker is Maker.USER:
            return weigh(Looks.RESULT, line.origin)
        is_a_message = line.origin.maker is Maker.LIBRARY and not is_paired
        if is_a_message or line.has_a_time or line.is_a_bar or self._is_interleaved(line):
            return Weight.EXTRA
        return Weight.UNCLEAR if self._terms.is_same_program else Weight.EXTRA

    def _is_interleaved(self, line: Line) -> bool:
        return line.origin.maker is Maker.UNKNOWN and self._terms.has_ranks

    def _whole_lines(self, weight: Weight, a: Line | None, b: Line | None) -> Difference:
        line = a or b
        assert line is not None
        return Difference(
            weight=weight,
            origin=line.origin,
            step=line.step,
            file=self._file,
            a=a.text if a else None,
            b=b.text if b else None,
            line_a=a.text if a else "",
            line_b=b.text if b else "",
            spot=place_of(line.origin),
            order=line.order,
        )


def _are_reordered(pairs: list[tuple[Line, Line]]) -> bool:
    """Whether the lines that differ are the same lines in another order."""
    moved = [(a, b) for a, b in pairs if a.essence != b.essence]
    return bool(moved) and Counter(a.essence for a, _ in moved) == Counter(b.essence for _, b in moved)


def _are_shifted(a: list[Token], b: list[Token]) -> bool:
    return [token.may_be_a_result for token in a] != [token.may_be_a_result for token in b]


def _lone(pairs: list[LinePair]) -> tuple[list[Line | None], list[Line | None]]:
    return [a for a, b in pairs if b is None], [b for a, b in pairs if a is None]


def _cancel_equal(a: Groups, b: Groups) -> None:
    """Take out of both the lines that both have."""
    if not (a and b):
        return
    for key_of in (attrgetter("text"), attrgetter("essence")):
        counts = [Counter(key_of(line) for lines in groups.values() for line in lines) for groups in (a, b)]
        for groups in (a, b):
            shared = counts[0] & counts[1]
            for key, lines in groups.items():
                groups[key] = [line for line in lines if not _take(shared, key_of(line))]


def _take(counts: Counter[Hashable], key: Hashable) -> bool:
    if counts[key] <= 0:
        return False
    counts[key] -= 1
    return True


def _aligned(a: list[Line], b: list[Line]) -> list[LinePair]:
    if max(len(a), len(b)) > _MOST_ALIGNED:
        return _paired_by(attrgetter("wording"), a, b)
    matcher = SequenceMatcher(None, [line.wording for line in a], [line.wording for line in b], autojunk=False)
    pairs: list[LinePair] = []
    for _, start_a, stop_a, start_b, stop_b in matcher.get_opcodes():
        pairs += zip_longest(a[start_a:stop_a], b[start_b:stop_b])
    return pairs


def _paired_by(key_of: Callable[[Line], Hashable], a: list[Line], b: list[Line]) -> list[LinePair]:
    waiting: dict[Hashable, deque[Line]] = defaultdict(deque)
    for line in b:
        waiting[key_of(line)].append(line)
    pairs: list[LinePair] = [(line, waiting[key_of(line)].popleft() if waiting[key_of(line)] else None) for line in a]
    return pairs + [(None, line) for lines in waiting.values() for line in lines]

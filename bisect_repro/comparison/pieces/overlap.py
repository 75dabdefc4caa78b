"""Which rows and tokens two runs have in common, and where each run has them."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.calls import Call
from bisect_repro.comparison.pieces.sequences import Sequence, sequences_of
from bisect_repro.trace.arrays import Array

_MOST_SEARCHED = 4_096  # sequences that are tried as a padded form of one


class Match(NamedTuple):
    """A run of positions that a sequence of each run has."""

    a: Sequence
    b: Sequence
    start_a: int
    start_b: int
    length: int
    part_ways: bool = False  # both go on after it, with other tokens
    is_padded: bool = False  # the rest of the longer one is padding

    def swapped(self) -> "Match":
        return self._replace(a=self.b, b=self.a, start_a=self.start_b, start_b=self.start_a)

    def places(self, side: str) -> Array:
        sequence, start = (self.a, self.start_a) if side == "A" else (self.b, self.start_b)
        return sequence.places[start : start + self.length]


class InCall(NamedTuple):
    """The shared positions that lie in one call."""

    numbers: Array  # among all that are shared
    rows: Array
    columns: Array


@dataclass(frozen=True, eq=False)
class Overlap:
    calls: dict[str, list[Call]]  # by the run's letter
    matches: list[Match]
    left_over: dict[str, list[Sequence]]  # that the other run lacks

    @property
    def is_whole(self) -> bool:
        return not any(self.left_over.values()) and not any(match.part_ways for match in self.matches)

    @property
    def covers_one_run(self) -> bool:
        return bool(self.matches) and not all(self.left_over.values())

    @property
    def has_lone_predictions(self) -> bool:
        """Whether each run has rows of its own that no backward pass follows, so that no gradient vouches for them."""
        return all(
            any(not self.calls[side][call].is_learned_from for call in {each.first.call for each in sequences})
            for side, sequences in self.left_over.items()
        )

    @property
    def size(self) -> int:
        return sum(match.length for match in self.matches)

    @cached_property
    def places(self) -> dict[str, Array]:
        """For each run, the call, the row and the column of each shared position."""
        nothing = np.zeros((0, 3), np.intp)
        return {side: np.concatenate([nothing, *(match.places(side) for match in self.matches)]) for side in "AB"}

    @cached_property
    def match_numbers(self) -> Array:
        """For each shared position, the match that it is of."""
        return np.repeat(np.arange(len(self.matches)), [match.length for match in self.matches])

    @cached_property
    def by_call(self) -> dict[Call, InCall]:
        found = {}
        for side, places in self.places.items():
            order = np.argsort(places[:, 0], kind="stable")
            calls, starts = np.unique(places[order, 0], return_index=True)
            for call, numbers in zip(calls.tolist(), np.split(order, starts[1:]), strict=False):
                found[self.calls[side][call]] = InCall(numbers, places[numbers, 1], places[numbers, 2])
        return found

    def shared_calls(self, side: str) -> list[Call]:
        return [call for call in self.calls[side] if call in self.by_call]

    @property
    def is_cut_alike(self) -> bool:
        """Whether each shared position is at the same place, in a call of the same shapes on the same rank."""
        own, other = ([(call.rank, call.shapes) for call in self.shared_calls(side)] for side in "AB")
        return own == other and np.array_equal(self.places["A"][:, 1:], self.places["B"][:, 1:])


def overlap_of(calls_a: list[Call], calls_b: list[Call]) -> Overlap:
    free_a, free_b = dict.fromkeys(sequences_of(calls_a)), dict.fromkeys(sequences_of(calls_b))
    matches = list(_equal(free_a, free_b))
    for find in (_padded, _made_of_others, _with_the_same_beginning, _behind_padding):
        matches += find(free_a, free_b)
        matches += (match.swapped() for match in find(free_b, free_a))
    matches.sort(key=lambda match: match.places("A")[0].tolist())
    return Overlap({"A": calls_a, "B": calls_b}, matches, {"A": list(free_a), "B": list(free_b)})


Free = dict[Sequence, None]  # in order. Each of the functions below takes out those that it matches


def _equal(own: Free, others: Free) -> Iterator[Match]:
    by_values: dict[bytes, deque[Sequence]] = defaultdict(deque)
    for other in others:
        by_values[other.values.tobytes()].append(other)
    for sequence in list(own):
        if equal := by_values.get(sequence.values.tobytes()):
            other = equal.popleft()
            del own[sequence], others[other]
            yield Match(sequence, other, 0, 0, len(sequence.values))


def _padded(own: Free, others: Free) -> Iterator[Match]:
    """Sequences that equal another but for padding, which with no mask is a run of one value at an end."""
    shortest = min((len(other.values) for other in others), default=0)
    for sequence in [each for each in own if each.is_unmasked and len(each.values) > shortest]:
        for other in islice(others, _MOST_SEARCHED):
            start = _start_within_padding(sequence.values, other.values)
            if start or (start == 0 and not other.is_generated):  # what follows that is the last token it chose
                del own[sequence], others[other]
                yield Match(sequence, other, start, 0, len(other.values), is_padded=True)
                break


def _start_within_padding(longer: Array, shorter: Array) -> int | None:
    extra = len(longer) - len(shorter)
    if extra <= 0 or longer.shape[1:] != shorter.shape[1:]:
        return None
    for start, padding in ((0, longer[len(shorter) :]), (extra, longer[:extra])):
        if _is_padding(padding) and np.array_equal(longer[start : start + len(shorter)], shorter):
            return start
    return None


def _is_padding(values: Array) -> bool:
    return bool((values == values.flat[0]).all() if values.dtype.kind in "iu" else not values.any())


def _by_first_token(sequences: Free) -> dict[int, Free]:
    found: dict[int, Free] = defaultdict(dict)
    for sequence in (each for each in sequences if each.are_tokens):
        found[int(sequence.values[0])][sequence] = None
    return found


def _common_length(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def _closest(values: Array, candidates: Free) -> tuple[Sequence | None, int]:
    """The sequence that begins with most of these tokens, and how many that is."""
    lengths = ((other, _common_length(values, other.values)) for other in candidates)
    return max(lengths, key=lambda each: each[1], default=(None, 0))


def _made_of_others(own: Free, others: Free) -> Iterator[Match]:
    """Sequences that the other run has one piece after another: packed against apart, or whole against in chunks."""
    by_first = _by_first_token(others)
    for sequence in [each for each in own if each.are_tokens]:
        matches = _cover(sequence, by_first)
        rest = sequence.values[sum(match.length for match in matches) :]
        is_generated = any(match.b.is_generated for match in matches)
        if matches and (len(matches) > 1 or is_generated) and (is_generated or not len(rest) or _is_padding(rest)):
            del own[sequence]
            for match in matches:
                del others[match.b], by_first[int(match.b.values[0])][match.b]
            yield from _as_one_if_chunks(matches)


def _as_one_if_chunks(matches: list[Match]) -> list[Match]:
    """Pieces of one size in calls that follow each other are one sequence, which is fed in with a cache."""
    pieces = [match.b for match in matches]
    follow = all(later.first[:2] == (each.stretches[-1].call + 1, each.first.row) for each, later in pairwise(pieces))
    sizes = [len(piece.first.columns) for piece in pieces]
    if not (follow and (1 in sizes or set(sizes[:-1]) == {max(sizes)})):
        return matches
    whole = Sequence(pieces[0].calls, [stretch for piece in pieces for stretch in piece.stretches])
    return [Match(matches[0].a, whole, 0, 0, sum(match.length for match in matches))]


def _cover(sequence: Sequence, by_first: dict[int, Free]) -> list[Match]:
    """As many pieces as fit, from the start. After one that was generated, the rest is what it would have fed next."""
    matches: list[Match] = []
    start, taken = 0, set()
    while start < len(sequence.values) and not (matches and matches[-1].b.is_generated):
        rest = sequence.values[start:]
        fitting = [other for other in by_first.get(int(rest[0]), ()) if other not in taken and _fits(other, rest)]
        if not fitting:
            break
        follows = (matches[-1].b.first.call + 1, matches[-1].b.first.row) if matches else None
        other = max(fitting, key=lambda each: (each.first[:2] == follows, len(each.values)))
        matches.append(Match(sequence, other, start, 0, min(len(other.values), len(rest))))
        taken.add(other)
        start += len(other.values)
    return matches


def _fits(piece: Sequence, rest: Array) -> bool:
    """A row that has ended is fed on while others are generated, so that one may be longer."""
    common = _common_length(piece.values, rest)
    return common == len(piece.values) or (piece.is_generated and common == len(rest))


def _with_the_same_beginning(own: Free, others: Free) -> Iterator[Match]:
    """Generated sequences that share their prompt with another, and then take other tokens."""
    by_first = _by_first_token(others)
    for sequence in [each for each in own if each.is_generated]:
        candidates = by_first.get(int(sequence.values[0]), {})
        other, length = _closest(sequence.values, candidates)
        if other and length >= len(sequence.first.columns):
            del own[sequence], others[other], candidates[other]
            yield Match(sequence, other, 0, 0, length, part_ways=True)


def _behind_padding(own: Free, others: Free) -> Iterator[Match]:
    """Generated tokens, where only one run is known to mask the padding before the prompt."""
    by_first = _by_first_token(others)
    for sequence in [each for each in own if each.are_tokens]:
        start = int(np.argmax(sequence.values != sequence.values[0]))
        rest = sequence.values[start:]
        candidates = by_first.get(int(rest[0]), {})
        other, length = _closest(rest, candidates)
        if not (start and other and (sequence.is_generated or other.is_generated)):
            continue
        prompt = len(other.first.columns) if other.is_generated else len(sequence.first.columns) - start
        if length >= prompt:
            del own[sequence], others[other], candidates[other]
            part_ways = length < min(len(rest), len(other.values))
            yield Match(sequence, other, start, 0, length, part_ways, is_padded=True)

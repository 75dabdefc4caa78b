"""Pairs the items of two sequences in order, trusting the surest keys first."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import NamedTuple

Pairs = list[tuple[int, int]]

_MAX_DIFF_WORK = 4_000_000


class Trust(Enum):
    UNIQUE = auto()  # keys that occur once on each side
    BALANCED = auto()  # keys that occur equally often on each side
    ANY = auto()


class Tier(NamedTuple):
    a: Sequence[int]
    b: Sequence[int]
    trust: Trust
    allowed: Callable[[int, int], bool] | None = None


def align(tiers: Sequence[Tier]) -> Pairs:
    """Each tier pairs what it can in the gaps that the tiers before it left."""
    pairs: Pairs = []
    waiting = [(range(len(tiers[0].a)), range(len(tiers[0].b)), 0)]
    while waiting:
        gap_a, gap_b, level = waiting.pop()
        if not gap_a or not gap_b or level == len(tiers):
            continue
        found = _match(tiers[level], gap_a, gap_b)
        if not found:
            waiting.append((gap_a, gap_b, level + 1))
            continue
        pairs += found
        # A key that was ambiguous in the whole may be unique in a part, so the gaps start from the top again.
        start_a, start_b = gap_a.start, gap_b.start
        for stop_a, stop_b in [*found, (gap_a.stop, gap_b.stop)]:
            if stop_a > start_a and stop_b > start_b:
                waiting.append((range(start_a, stop_a), range(start_b, stop_b), 0))
            start_a, start_b = stop_a + 1, stop_b + 1
    return sorted(pairs)


def _match(tier: Tier, gap_a: range, gap_b: range) -> Pairs:
    places_a, places_b = _places(tier.a, gap_a), _places(tier.b, gap_b)
    shared = places_a.keys() & places_b.keys()
    if tier.trust is Trust.UNIQUE:
        shared = {key for key in shared if len(places_a[key]) == len(places_b[key]) == 1}
    elif tier.trust is Trust.BALANCED:
        shared = {key for key in shared if len(places_a[key]) == len(places_b[key])}
    if shared and tier.trust is Trust.ANY and len(gap_a) * len(gap_b) <= _MAX_DIFF_WORK:
        candidates = _longest_runs(tier, gap_a, gap_b)
    else:
        candidates = sorted(pair for key in shared for pair in zip(places_a[key], places_b[key], strict=False))
    if tier.allowed:
        candidates = [pair for pair in candidates if tier.allowed(*pair)]
    return _longest_increasing(candidates)


def _places(keys: Sequence[int], gap: range) -> dict[int, list[int]]:
    places = defaultdict(list)
    for position in gap:
        places[keys[position]].append(position)
    return places


def _longest_runs(tier: Tier, gap_a: range, gap_b: range) -> Pairs:
    a, b = tier.a[gap_a.start : gap_a.stop], tier.b[gap_b.start : gap_b.stop]
    blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    return [(gap_a.start + i + k, gap_b.start + j + k) for i, j, size in blocks for k in range(size)]


def _longest_increasing(pairs: Pairs) -> Pairs:
    """The most pairs that keep their order on both sides. They arrive sorted by their first item."""
    tails: list[int] = []
    ends: list[int] = []
    before = []
    for position, (_, second) in enumerate(pairs):
        length = bisect_left(tails, second)
        before.append(ends[length - 1] if length else -1)
        tails[length : length + 1] = [second]
        ends[length : length + 1] = [position]
    chain, position = [], ends[-1] if ends else -1
    while position >= 0:
        chain.append(pairs[position])
        position = before[position]
    return chain[::-1]

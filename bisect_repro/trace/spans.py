"""Works out which events belong to each step. A step may have been written in parts, and steps may be joined."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from bisect_repro.trace.layout import Clock
from bisect_repro.trace.tables import Tables


class Span(NamedTuple):
    """The events of one step."""

    start: int
    stop: int
    digest: int


def read_spans(tables: Tables, counts_updates: bool, joined: Sequence[int]) -> dict[int, Span]:
    """By the number of each step. The `joined` steps, which are in order, become a part of the next."""
    count = tables.lengths["events"]
    spans: dict[int, Span] = {}
    start, previous, finished_parts = 0, None, 0
    for step, clock, end, digest in tables.read("steps").tolist():
        # Model calls counted only until an optimizer appeared; they all belong to its step 0.
        number = 0 if counts_updates and clock == Clock.MODEL_CALLS else step - bisect_left(joined, step)
        if not start < end <= count or (spans and number < next(reversed(spans))):
            raise tables.damaged("its steps are out of order")
        earlier = spans.get(number)
        if earlier is None or (step, clock) != previous:
            finished_parts = earlier.digest if earlier else 0
        spans[number] = Span(earlier.start if earlier else start, end, (finished_parts * 31 + digest) % 2**64)
        start, previous = end, (step, clock)
    if start != count:
        raise tables.damaged("some of its events belong to no step")
    return spans

"""Steps that differ only as an earlier, harmless step did. They are cleared many at a time, without aligning each."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bisect_repro.comparison.runs import AlignedStep, Runs
from bisect_repro.trace.reader import Reader, Rows
from bisect_repro.trace.spans import Span

_MAX_EVENTS_AT_ONCE = 2**14


class Shape(NamedTuple):
    """One run's part in a step."""

    sites: NDArray[np.intp]
    width: int  # its number of operands
    paired: NDArray[np.intp]  # the places of those that have a partner
    equal: NDArray[np.intp]  # the places of the events that equal their partners, in whatever sizes
    differing: NDArray[np.intp]  # and of those that do not
    their_sizes: NDArray[np.intp]  # whether a difference is harmless can depend on them


class StepPattern:
    def __init__(self, runs: Runs, step: int, aligned: AlignedStep) -> None:
        self._runs = runs
        span_a, span_b = runs.spans(step)
        a, b = runs.a.rows(*span_a[:2]), runs.b.rows(*span_b[:2])
        in_a, in_b = _paired_operands(runs, aligned, (a, span_a), (b, span_b))
        self._shapes = (
            _shape_of(a, in_a, aligned.a - span_a.start, aligned.differing),
            _shape_of(b, in_b, aligned.b - span_b.start, aligned.differing),
        )
        in_shape = np.zeros(len(self._shapes[0].equal), np.bool_)
        self._differing = np.concatenate([a.digests[in_a] != b.digests[in_b], in_shape])

    def repeats(self, position: int) -> int:
        """How many steps in a row, from this position in `runs.steps`, have the same events and differences."""
        most = max(_MAX_EVENTS_AT_ONCE // max(len(shape.sites) for shape in self._shapes), 1)
        found, tried = 0, 1
        while True:
            matching = self._matching(self._runs.steps[position + found : position + found + tried])
            found += matching
            if matching < tried:
                return found
            tried = min(tried * 4, most)

    def _matching(self, steps: list[int]) -> int:
        runs = self._runs
        a = _digests(runs.a, steps, self._shapes[0])
        b = _digests(runs.b, [step - runs.offset for step in steps[: len(a)]], self._shapes[1])
        return _leading(((a[: len(b)] != b) == self._differing).all(axis=1))


def _shape_of(rows: Rows, operands: NDArray[np.intp], events: NDArray[np.int64], differ: NDArray[np.bool_]) -> Shape:
    return Shape(rows.sites, len(rows.digests), operands, events[~differ], events[differ], rows.sized[events[differ]])


def _digests(run: Reader, steps: list[int], shape: Shape) -> NDArray[np.uint64]:
    """For each of the leading steps that have this shape: its paired digests, then its equal events' fingerprints."""
    length, count = len(shape.sites), 0
    start = run.steps[steps[0]].start if steps else 0
    for step in steps:
        if run.steps[step][:2] != (start + count * length, start + (count + 1) * length):
            break
        count += 1
    rows = run.rows(start, start + count * length)
    sized = rows.sized.reshape(count, length)
    same_work = (rows.sites.reshape(count, length) == shape.sites).all(axis=1)
    same_sizes = (sized[:, shape.differing] == shape.their_sizes).all(axis=1)
    count = _leading(same_work & same_sizes)
    digests = rows.digests[: count * shape.width].reshape(count, shape.width)
    return np.hstack([digests[:, shape.paired], run.fingerprints[sized[:count, shape.equal]]])


def _leading(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def _paired_operands(
    runs: Runs, aligned: AlignedStep, a: tuple[Rows, Span], b: tuple[Rows, Span]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    starts_a, starts_b = a[0].offsets[aligned.a - a[1].start], b[0].offsets[aligned.b - b[1].start]
    counts = np.where(aligned.differing, 0, np.diff(a[0].offsets)[aligned.a - a[1].start])
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    in_a, in_b = [np.repeat(starts_a, counts) + within], [np.repeat(starts_b, counts) + within]
    for place in np.flatnonzero(aligned.differing).tolist():  # these may not have the same slots
        operands = runs.pair(int(aligned.a[place]), int(aligned.b[place])).operands
        in_a.append(starts_a[place] + np.array([both.a.position for both in operands], np.intp))
        in_b.append(starts_b[place] + np.array([both.b.position for both in operands], np.intp))
    return np.concatenate(in_a), np.concatenate(in_b)

"""Finds ops that seem to differ only because a loop takes the same work in another order, as one over a set does."""

from collections import Counter
from functools import lru_cache

from bisect_repro.comparison.keys import line_key
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Event, Kind
from bisect_repro.trace.reader import Reader


class Reorderings:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._work_in = lru_cache(maxsize=2)(_work_in)

    def holds(self, pair: Pair) -> bool:
        """Whether each run does the other's op too, as often, at the same line and step and on the same values."""
        if pair.kind is not Kind.OP or pair.a.site.writes_in_place():  # which tensor is written would matter
            return False
        in_a, in_b = self._work_in(self._runs.a, pair.a.step), self._work_in(self._runs.b, pair.b.step)
        return all(in_a[work] == in_b[work] for work in (_work_of(pair.a), _work_of(pair.b)))


def _work_in(run: Reader, step: int) -> Counter[object]:
    return Counter(map(_work_of, run.events(step, Kind.OP)))


def _work_of(op: Event) -> object:
    return op.site.op, line_key(op.site), op.site.arguments, tuple(operand.digest for operand in op.operands)

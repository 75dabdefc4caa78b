"""How large a difference is, and whether rounding could have made it.

Ops keep only digests, so the size is taken at the nearest tensor downstream that has values or a sketch.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from bisect_repro.comparison.limits import LIMITS, limit_of
from bisect_repro.comparison.measure import Gap, measure
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis.evidence.work import has_same_inputs
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Holds, Kind, Role

# The relative error of one rounding, by the limit that the tolerant comparison has for that type.
_ONE_ROUNDING = {
    LIMITS["float64"]: 2.0**-53,
    LIMITS["float32"]: 2.0**-24,
    LIMITS["float16"]: 2.0**-11,
    LIMITS["bfloat16"]: 2.0**-8,
}
_ONE_ROUNDING_IN_8_BITS = 2.0**-4
# An adaptive optimizer scales a gradient that is pure rounding noise up to a whole step.
_AMPLIFIED_BY_AN_UPDATE = 30
_NOISE = 0.01  # values that are all rounding noise differ by at least this much
_MAX_TENSORS = 64
_MAX_LATER_PAIRS = 32


class Measurement(NamedTuple):
    pair: Pair
    operands: Operands
    gap: Gap


class Size(NamedTuple):
    relative: float  # the error over the size of the values
    limit: float  # the relative error that rounding can reach in the coarsest type on the way
    after_update: bool

    @property
    def units(self) -> float:
        """The error in roundings of that type."""
        return self.relative / _ONE_ROUNDING.get(self.limit, _ONE_ROUNDING_IN_8_BITS)

    def is_rounding(self, like: str = "") -> bool:
        """Whether rounding can explain this error. `like` names a coarser type that the work may have used."""
        limit = max(self.limit, LIMITS.get(like, 0.0))
        return self.relative <= limit * (_AMPLIFIED_BY_AN_UPDATE if self.after_update else 1)


def nearest_measurement(runs: Runs, scan: Scan, root: Root) -> Measurement | None:
    """The first tensor at or after the root that differs and can be measured."""
    for pair in _downstream(runs, scan, root):
        for operands in pair.differing(Role.OUTPUT):
            if gap := measure(runs, operands):
                return Measurement(pair, operands, gap)
    return None


def _downstream(runs: Runs, scan: Scan, root: Root) -> Iterator[Pair]:
    yield root.pair
    yield from root.leads_to
    yield from _later_looks(runs, scan, root.pair)
    if scan.noticed:
        yield scan.noticed


def _later_looks(runs: Runs, scan: Scan, after: Pair) -> Iterator[Pair]:
    for pair in runs.pairs(scan.step or after.a.step, differing=True):
        if pair.a.index > after.a.index and pair.kind is not Kind.OP:
            yield pair


def size_of(runs: Runs, scan: Scan, root: Root) -> Size | None:
    """The size of the error that a root makes. None where the measured error may not be this root's own."""
    measured = nearest_measurement(runs, scan, root)
    if measured is None:
        return None
    way = [root.pair, *(pair for pair in root.leads_to if pair.a.index < measured.pair.a.index), measured.pair]
    limit = max(limit_of(event.site) for pair in way for event in (pair.a, pair.b))
    size = _size_in(runs, measured.pair, limit)
    if size is None or size.is_rounding():
        return size
    if any(map(_makes_a_choice, way)) or _has_another_source(scan, root, measured.pair):
        return None
    return _size_without_cancellation(runs, scan, measured.pair, size)


def _size_in(runs: Runs, pair: Pair, limit: float) -> Size | None:
    """The error over all the tensors of a look together, since one gradient alone may be pure rounding noise."""
    inexact = [out for out in pair.differing(Role.OUTPUT) if is_inexact(out.a.slot.dtype)]
    gaps = [gap for out in inexact[:_MAX_TENSORS] if (gap := measure(runs, out))]
    if not gaps:
        return None
    after_update = any(out.a.slot.holds in (Holds.PARAMETER, Holds.OPTIMIZER) for out in inexact)
    if any(gap.not_finite for gap in gaps):
        return Size(math.inf, limit, after_update)
    distance = math.hypot(*(gap.distance for gap in gaps))
    norm = math.hypot(*(gap.norm for gap in gaps))
    return Size(distance / norm if norm else 0.0, limit, after_update)


def _makes_a_choice(pair: Pair) -> bool:
    """Whether an op gives differing whole numbers, as an argmax does from the smallest difference."""
    return pair.kind is Kind.OP and any(not is_inexact(out.a.slot.dtype) for out in pair.differing(Role.OUTPUT))


def _has_another_source(scan: Scan, root: Root, measured: Pair) -> bool:
    """Whether another difference, which may be the large one, also begins before the measured tensor."""
    if measured is root.pair and not measured.differing(Role.INPUT):
        return False
    earlier = [other for other in scan.roots if other.pair.a.index <= measured.a.index]
    others = [other for other in earlier if other.pair.a.index != root.pair.a.index]
    return not all(has_same_inputs(other) and not other.pair.differing_arguments() for other in others)


def _size_without_cancellation(runs: Runs, scan: Scan, measured: Pair, size: Size) -> Size:
    """Replace a large error with that of the tensors after it, if those all differ only by rounding.

    A sum that cancels to nearly zero has a large relative error, which nothing computed from it shares.
    """
    later_pairs = islice(_later_looks(runs, scan, measured), _MAX_LATER_PAIRS)
    later = [found for pair in later_pairs if (found := _size_in(runs, pair, size.limit))]
    is_one_number = all(math.prod(out.a.slot.shape) == 1 for out in measured.differing(Role.OUTPUT))
    before_update = [each for each in later if not each.after_update]
    if (
        before_update
        and all(each.is_rounding() for each in before_update)
        and (is_one_number or size.relative > _NOISE)
    ):
        return max(before_update)
    return size

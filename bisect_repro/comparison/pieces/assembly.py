"""Puts the pieces that several ranks hold of one tensor together, in the way that best fits the other run's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import islice, permutations, product
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.parts import Part
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.fold import moved
from bisect_repro.trace.layout import Form

Dimensions = tuple[int, ...]

_MOST_TRIED = 200
_SURELY_RIGHT = 0.05  # the error of a wrong arrangement is about 1
_FUSED = (2, 3)  # as a gate and its projection are, and q, k and v


class Cut(NamedTuple):
    """An axis of the tensor, cut along one dimension of the ranks' mesh."""

    axis: int
    stride: int  # between ranks that hold neighbouring pieces
    number: int

    def place_of(self, rank: int) -> int:
        return rank // self.stride % self.number


class Joined(Enum):
    """What the pieces are to each other, where they cover the same part of the tensor."""

    COPIES = auto()
    SUM = auto()
    MEAN = auto()


class Layout(NamedTuple):
    cuts: tuple[Cut, ...] = ()  # the outer first
    joined: Joined = Joined.COPIES
    fused: int = 1  # each piece holds its share of this many tensors, one after another
    is_flat: bool = False  # the pieces are runs of the flattened tensor


class Whole(NamedTuple):
    data: Array
    ranks: list[int]  # by their place among the pieces


class Side(NamedTuple):
    parts: Sequence[Part]
    layout: Layout
    whole: Whole  # of its copies, the one that is furthest from the other run's


class Fit(NamedTuple):
    a: Side
    b: Side
    shape: Dimensions
    error: float

    @property
    def form(self) -> Form:
        return self.a.parts[0].form

    def side(self, name: str) -> Side:
        return self.a if name == "A" else self.b


def error_between(a: Array, b: Array) -> float:
    """Relative, over what is finite in both."""
    with np.errstate(all="ignore"):
        finite = np.isfinite(a) & np.isfinite(b)
        if not finite.all():
            a, b = a[finite], b[finite]
        distance = float(np.linalg.norm(np.subtract(a, b, dtype=np.result_type(a, b, np.float32))))
        error = distance and distance / max(float(np.linalg.norm(a)), float(np.linalg.norm(b)))
    return error if math.isfinite(error) else math.inf


def fit(a: Sequence[Part], b: Sequence[Part], ways: Sequence[Joined], *, tries_all: bool = False) -> Fit | None:
    """The best arrangement of both runs' parts, which are all in one form. None if their shapes allow none.

    `tries_all` is for values that may all be much alike, as a norm's weights are, so that any order nearly fits.
    """
    best = None
    for shape, layout_a, layout_b in islice(_candidates(a, b, ways), _MOST_TRIED):
        wholes_a, wholes_b = assembled(a, layout_a, shape), assembled(b, layout_b, shape)
        pairs = [(wholes_a[0], each) for each in wholes_b] + [(each, wholes_b[0]) for each in wholes_a[1:]]
        errors = [_error_or_nan(own.data, other.data) for own, other in pairs]
        worst_a, worst_b = pairs[int(np.argmax(errors))]
        found = Fit(Side(a, layout_a, worst_a), Side(b, layout_b, worst_b), shape, max(errors))
        if best is None or _is_better(found, best):
            best = found
        if found.error <= (0 if tries_all else _SURELY_RIGHT):
            break
    return best


def _error_or_nan(a: Array, b: Array) -> float:
    return error_between(a, b) if np.array_equal(np.isfinite(a), np.isfinite(b)) else math.inf


def _is_better(found: Fit, best: Fit) -> bool:
    """The plainest arrangement stands unless another is clearly better, since its error is the one that tells."""
    return found.error < best.error / 2


def _candidates(
    a: Sequence[Part], b: Sequence[Part], ways: Sequence[Joined]
) -> Iterator[tuple[Dimensions, Layout, Layout]]:
    form = a[0].form
    of_a, of_b = (_layouts(tuple(part.shape for part in parts), form) for parts in (a, b))
    for shape in (shape for shape in of_a if shape in of_b):
        variants_a, variants_b = (
            [variant for layout in layouts[shape] for variant in _variants(layout, parts, ways)]
            for layouts, parts in ((of_a, a), (of_b, b))
        )
        yield from ((shape, own, other) for own, other in product(variants_a, variants_b))
    for own, other in product(of_a, of_b) if form is Form.FULL else ():
        if own != other and 1 in (len(own), len(other)) and math.prod(own) == math.prod(other):
            flat_a, flat_b = (
                of_a[own][0]._replace(is_flat=len(own) == 1),
                of_b[other][0]._replace(is_flat=len(other) == 1),
            )
            if (flat_a.is_flat and len(a) > 1) or (flat_b.is_flat and len(b) > 1):
                yield max(own, other, key=len), flat_a, flat_b


def _variants(layout: Layout, parts: Sequence[Part], ways: Sequence[Joined]) -> Iterator[Layout]:
    has_copies = len(parts) > math.prod(cut.number for cut in layout.cuts)
    yield from (layout._replace(joined=way) for way in (ways if has_copies else ways[:1]))
    if len(layout.cuts) == 1 and parts[0].form is Form.FULL:
        sizes = [part.shape[layout.cuts[0].axis] for part in parts]
        yield from (layout._replace(fused=fused) for fused in _FUSED if all(size % fused == 0 for size in sizes))


@lru_cache(maxsize=1024)
def _layouts(shapes: tuple[Dimensions, ...], form: Form) -> dict[Dimensions, list[Layout]]:
    """Each tensor that pieces of these shapes can make, with the ways to make it. The plainest come first."""
    found: dict[Dimensions, list[Layout]] = defaultdict(list)
    if len(set(map(len, shapes))) > 1:
        return found
    axes = {Form.FULL: len(shapes[0]), Form.FOLD: min(len(shapes[0]), 2), Form.SKETCH: 0}[form]
    ranks = len(shapes)
    divisors = [number for number in range(ranks, 0, -1) if ranks % number == 0]
    cuts = [
        Cut(axis, stride, number)
        for number, stride, axis in product(divisors[:-1], divisors[::-1], range(axes))
        if ranks % (number * stride) == 0
    ]
    nested = (pair for pair in permutations(cuts, 2) if _are_apart(*pair))
    for chosen in ((), *((cut,) for cut in cuts), *nested):
        if (shape := _whole_shape(shapes, chosen)) is not None:
            found[shape].append(Layout(chosen))
    return found


def _are_apart(outer: Cut, inner: Cut) -> bool:
    """Whether two cuts are along different dimensions of the mesh, and do what no one cut does."""
    low, high = sorted((outer, inner), key=lambda cut: cut.stride)
    if high.stride % (low.stride * low.number):
        return False
    return outer.axis < inner.axis or (outer.axis == inner.axis and outer.stride != inner.stride * inner.number)


def _copies(ranks: int, cuts: tuple[Cut, ...]) -> list[list[int]]:
    """The ranks that make up each copy of the whole, in the order of their pieces."""
    copies = defaultdict(list)
    for rank in sorted(range(ranks), key=lambda rank: [cut.place_of(rank) for cut in cuts]):
        copies[rank - sum(cut.place_of(rank) * cut.stride for cut in cuts)].append(rank)
    return list(copies.values())


def _whole_shape(shapes: Sequence[Dimensions], cuts: tuple[Cut, ...]) -> Dimensions | None:
    wholes = {_joined_shape([shapes[rank] for rank in ranks], cuts) for ranks in _copies(len(shapes), cuts)}
    return wholes.pop() if len(wholes) == 1 else None


def _joined_shape(shapes: list[Dimensions], cuts: tuple[Cut, ...]) -> Dimensions | None:
    if not cuts:
        return shapes[0]
    axis, size = cuts[0].axis, len(shapes) // cuts[0].number
    blocks = [_joined_shape(shapes[start : start + size], cuts[1:]) for start in range(0, len(shapes), size)]
    others = {block and (block[:axis], block[axis + 1 :]) for block in blocks}
    ends = others.pop()
    if others or not ends:
        return None
    return *ends[0], sum(block[axis] for block in blocks if block), *ends[1]


def assembled(parts: Sequence[Part], layout: Layout, shape: Dimensions) -> list[Whole]:
    """Each copy of the whole tensor, or the one that they add up to."""
    wholes = []
    for ranks in _copies(len(parts), layout.cuts):
        data = _put_together([parts[rank] for rank in ranks], layout.cuts, layout.fused).data
        wholes.append(Whole(data.reshape(-1, *shape) if layout.is_flat else data, ranks))
    if layout.joined is Joined.COPIES:
        return wholes
    total = np.sum([whole.data for whole in wholes], 0)
    return [Whole(total / len(wholes) if layout.joined is Joined.MEAN else total, list(range(len(parts))))]


def _put_together(parts: Sequence[Part], cuts: tuple[Cut, ...], fused: int) -> Part:
    if not cuts:
        return parts[0]
    axis, size = cuts[0].axis, len(parts) // cuts[0].number
    blocks = [_put_together(parts[start : start + size], cuts[1:], fused) for start in range(0, len(parts), size)]
    first, starts = blocks[0], np.cumsum([0, *(block.shape[axis] for block in blocks)]).tolist()
    shape = *first.shape[:axis], starts[-1], *first.shape[axis + 1 :]
    if first.form is Form.FULL:
        shares = zip(*(np.split(block.data, fused, axis + 1) for block in blocks), strict=True)
        return Part(shape, np.concatenate([each for share in shares for each in share], axis + 1), Form.FULL)
    offsets = [(0, start * math.prod(shape[2:])) if axis else (start, 0) for start in starts]
    return Part(
        shape, np.sum([moved(block.data, *at) for block, at in zip(blocks, offsets, strict=False)], 0), Form.FOLD
    )

"""The simple arithmetic that turns one run's tensor into the other's, if any does."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pieces.assembly import Joined, assembled, error_between, fit
from bisect_repro.comparison.pieces.layers import output_gradient
from bisect_repro.comparison.pieces.parts import Part
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.diagnosis.evidence.pieces import Beyond
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Holds, Look, Role, bare_path
from bisect_repro.trace.reader import Reader

_SLACK = 3  # times the limit, since a fit leaves the rounding of both runs


class Weights(NamedTuple):
    """How much the rows of two calls count, against the same rows in the other run."""

    least: float
    most: float


def _reference(beyond: Beyond, tensor: Tensor) -> Array:
    return tensor.fit.side(OTHER[beyond.side]).whole.data.astype(np.float64).ravel()


def _multiples(columns: Sequence[Array], target: Array, limit: float) -> list[float] | None:
    """How many times too large each column is, if the target is a sum of their multiples."""
    matrix = np.stack([column.astype(np.float64).ravel() for column in columns], 1)
    if len(target) <= len(columns) or not (np.isfinite(matrix).all() and np.isfinite(target).all()):
        return None
    inverses = np.linalg.lstsq(matrix, target)[0]
    fits = inverses.all() and error_between(matrix @ inverses, target) <= _SLACK * limit
    return (1 / inverses).tolist() if fits else None


def factors_by_rank(beyond: Beyond, tensor: Tensor) -> list[float] | None:
    """How many times too large each piece of a tensor is. None if it is not just too large or too small."""
    side, target = tensor.fit.side(beyond.side), _reference(beyond, tensor)
    factors = [math.nan] * len(side.parts)
    for whole in assembled(side.parts, side.layout, tensor.fit.shape):
        alone = [_only(side.parts, rank) for rank in whole.ranks]
        columns = [sum(each.data for each in assembled(parts, side.layout, tensor.fit.shape)) for parts in alone]
        found = _multiples(list(map(np.asarray, columns)), target, beyond.limit)
        if found is None:
            return None
        for rank, factor in zip(whole.ranks, found, strict=True):
            factors[rank] = factor
    return factors


def _only(parts: Sequence[Part], rank: int) -> list[Part]:
    return [
        part if place == rank else Part(part.shape, np.zeros_like(part.data), part.form)
        for place, part in enumerate(parts)
    ]


def common_factor(beyond: Beyond, tensor: Tensor | None = None) -> float | None:
    tensor = tensor or beyond.tensor
    side = tensor.fit.side(beyond.side)
    wholes = assembled(side.parts, side.layout, tensor.fit.shape)
    found = [_multiples([whole.data], _reference(beyond, tensor), beyond.limit) for whole in wholes]
    factors = [each[0] for each in found if each]
    return factors[0] if len(factors) == len(found) and are_alike(factors, beyond.limit) else None


def are_alike(factors: Sequence[float], limit: float) -> bool:
    return math.isclose(min(factors), max(factors), rel_tol=_SLACK * limit)


def as_a_count(factor: float, most: int, limit: float) -> int | None:
    """The divisor of `most` by which something was multiplied or divided."""
    counts = (count for count in range(2, most + 1) if most % count == 0)
    return next((count for count in counts if are_alike([max(factor, 1 / factor), count], limit)), None)


def reduction_that_would_mend(beyond: Beyond) -> Joined | None:
    """How copies that differ from each other would have to be joined in order to give the other run's tensor."""
    found = beyond.tensor.fit
    side = found.side(beyond.side)
    for way in (Joined.SUM, Joined.MEAN):
        joined = fit(side.parts, found.side(OTHER[beyond.side]).parts, [way])
        if joined and joined.error <= _SLACK * beyond.limit:
            return way
    return None


def copies_differ(beyond: Beyond) -> bool:
    side = beyond.tensor.fit.side(beyond.side)
    first, *others = assembled(side.parts, side.layout._replace(joined=Joined.COPIES), beyond.tensor.fit.shape)
    return any(error_between(first.data, other.data) > beyond.limit for other in others)


def last_partial_sum(beyond: Beyond) -> Tensor | None:
    """The layer just before, if its ranks' outputs only add up to the other run's."""
    before = next(beyond.earlier_layers(), None)
    return before if before and before.fit.side(beyond.side).layout.joined is Joined.SUM else None


def weights_of_calls(beyond: Beyond) -> Weights | None:
    """None if all calls count alike, or if that cannot be seen. The gradient of the model's output shows it."""
    overlap = beyond.overlap
    gradient = output_gradient(overlap) if overlap else None
    if overlap is None or gradient is None or gradient.numbers is None:
        return None
    own, other = (gradient.fit.side(side).whole.data for side in (beyond.side, OTHER[beyond.side]))
    calls = overlap.places[beyond.side][gradient.numbers, 0]
    found = [_multiples([own[calls == call]], other[calls == call].ravel(), beyond.limit) for call in np.unique(calls)]
    factors = [each[0] for each in found if each]
    if len(factors) < 2 or are_alike(factors, beyond.limit):
        return None
    usual = float(np.mean(factors))
    return Weights(min(factors) / usual, max(factors) / usual)


def replicas_that_drifted(ranks: Sequence[Reader], step: int, replicated: set[str]) -> tuple[int, str, int] | None:
    """The first update after which a rank's copy of a weight is not the first rank's: the step, the name, the rank."""
    for earlier in range(step):
        first: dict[str, int] = {}
        for run in ranks:
            looks = run.looks(earlier, Look.UPDATE)
            for weight in (each for look in looks for each in look.of_role(Role.OUTPUT)):
                name = bare_path(weight.slot.name) or ""
                is_a_copy = weight.slot.holds is Holds.PARAMETER and name in replicated
                if is_a_copy and first.setdefault(name, weight.digest) != weight.digest:
                    return earlier, name, run.rank
    return None

"""The error that a grafted host makes between one edge of a layer and the next, beside what rounding makes there."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.grafts.points import Key, Roles
from bisect_repro.comparison.noise import MARGIN, Figures, has_few_values, name_in, noise_at
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.tolerance import DriftMeter, Measurement, Tolerance
from bisect_repro.plan import Point
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Look, Phase, Role
from bisect_repro.trace.precision import TRUSTED_BITS

_TYPICAL_ROUNDING = 0.25  # of one unit in the last place
# A bias's or a norm's gradient is a sum over the batch, which some kernels make in the narrow type itself.
_FOR_LONG_SUMS = 3
_FOR_OUTLIERS = 2
_NOTHING_ALIKE = 0.3
_FAR_MORE = 100
_IN_THE_PASSES = (Kind.LAYER, Kind.GRADIENT, Kind.LOSS, Kind.RECORD)
_LOOKS = (Look.MODEL, Look.GRADIENTS)


class Edge(NamedTuple):
    """A tensor that both plain runs have in the grafted step."""

    pair: Pair
    operands: Operands


def edges_of(plain: Roles, step: int) -> dict[Key, Edge]:
    """With the weights as the step finds them, and their gradients."""
    edges = {}
    for pair in filter(_is_of_the_passes, plain.runs.pairs(step, *_IN_THE_PASSES, Kind.STATE)):
        inputs = pair.of_role(Role.INPUT) if pair.kind is Kind.LAYER else []
        for operands in (*inputs, *pair.of_role(Role.OUTPUT)):
            edges[plain.key_of(operands)] = Edge(pair, operands)
    return edges


def errors_by_key(roles: Roles, step: int, tolerance: Tolerance) -> dict[Key, Measurement]:
    """Of the tensors that differ. Where several blocks of rows have one key, the worst counts."""
    found: dict[Key, Measurement] = {}
    for measurement in DriftMeter(roles.runs, tolerance).measurements(step, with_inputs=True):
        key = roles.key_of(measurement.operands)
        if _is_of_the_passes(measurement.pair) and (key not in found or measurement.error > found[key].error):
            found[key] = measurement
    return found


def _is_of_the_passes(pair: Pair) -> bool:
    return pair.kind in _IN_THE_PASSES or pair.a.site.op in _LOOKS


def mispaired(plain_errors: Mapping[Key, Measurement]) -> set[Point]:
    """The layers that we have paired ourselves, and that are nothing alike though the model's outputs are close.

    If one of them is at fault after all, its error shows at the next layer that is grafted.
    """
    outputs = [each.error for each in plain_errors.values() if each.pair.kind is Kind.LAYER and not each.is_on_the_way]
    least = max(_NOTHING_ALIKE, _FAR_MORE * max(outputs, default=0.0))
    return {key.point for key, each in plain_errors.items() if each.pair.only_locates and each.error > least}


class GraftedRun(NamedTuple):
    roles: Roles  # of the donor and the grafted host
    made: Collection[Point]
    noise: Figures
    most_bits: int  # that the donor's types leave to be trusted


def own_errors(
    plain: Roles, edges: dict[Key, Edge], grafted: GraftedRun, step: int, tolerance: Tolerance
) -> Iterator[tuple[Key, Measurement]]:
    """Each error that the grafted host has, as a measurement of the plain runs' tensor, with its own limit.

    A layer's tensor that was not replaced is left out. Its error shows at the next that was.
    """
    rescaled = {key for key, edge in edges.items() if _is_written_by_the_update(plain, edge)}
    for key, measured in errors_by_key(grafted.roles, step, tolerance).items():
        is_a_layers = grafted.roles.hosts_event(measured.pair).site.kind in (Kind.LAYER, Kind.GRADIENT)
        has_other_shapes = measured.operands.a.slot.shape != measured.operands.b.slot.shape
        has_other_shapes &= not measured.pair.only_locates
        if key in edges and (key.point in grafted.made or has_other_shapes or not is_a_layers):
            limit = _limit(measured, grafted, is_rescaled=key in rescaled) if tolerance.rtol is None else tolerance.rtol
            yield key, replace(measured, pair=edges[key].pair, operands=edges[key].operands, limit=limit)


def _is_written_by_the_update(plain: Roles, edge: Edge) -> bool:
    """A clipped gradient has the error of one factor, which comes from all the others."""
    writer = plain.hosts(edge.operands).source
    if edge.pair.a.site.op != Look.GRADIENTS or writer == NO_EVENT:
        return False
    return plain.hosts_run.event(writer).site.phase is not Phase.BACKWARD


def _limit(measured: Measurement, grafted: GraftedRun, *, is_rescaled: bool) -> float:
    if measured.is_a_tipped_choice:
        return math.inf
    roles = grafted.roles
    name = name_in(roles.hosts_run, roles.hosts(measured.operands))
    noise = noise_at(grafted.noise, name, roles.hosts_event(measured.pair).step) or 0.0
    limit = MARGIN * max(noise, _rounding_of_the_result(measured, grafted))
    if measured.gap and measured.gap.is_concentrated:  # rounding may have left just those values alone in one sample
        narrowest = min(TRUSTED_BITS[roles.coarsest_type], grafted.most_bits)
        limit = _FOR_OUTLIERS * max(limit, MARGIN * _TYPICAL_ROUNDING * 2.0**-narrowest)
    tensor = measured.operands.a.slot
    if tensor.holds is Holds.GRADIENT and len(tensor.shape) < 2:
        return _FOR_LONG_SUMS * max(limit, measured.limit)
    return max(limit, measured.limit) if is_rescaled or has_few_values(measured.operands.a) else limit


def _rounding_of_the_result(measured: Measurement, grafted: GraftedRun) -> float:
    """A tensor that is only handed on has no noise, and is still rounded to the type that holds it."""
    if measured.gap is None:
        return 0.0
    types = [operand.slot.dtype for operand in measured.operands]
    is_a_weight = measured.pair.a.site.op == Look.MODEL
    bits = min(TRUSTED_BITS.get(dtype, grafted.most_bits) for dtype in types)
    return _TYPICAL_ROUNDING * 2.0 ** -(bits if is_a_weight else min(bits, grafted.most_bits))

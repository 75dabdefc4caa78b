"""Compares layers by size of error, for runs whose bits cannot agree."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bisect_repro.comparison.limits import coarsest_type, limit_of, limit_of_settings
from bisect_repro.comparison.measure import Gap, is_drowned, loss_scale, measure
from bisect_repro.comparison.noise import Noise, has_few_values
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.regions import leads_to_any
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import LOOKS, holds_a_result
from bisect_repro.errors import UsageError
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Holds, Kind, Look, Role, bare_path

_JUMP_FACTOR = 30
_MAX_UNDONE = 8
_HAVE_A_FLOOR = (Holds.GRADIENT, Holds.SAVED, Holds.PARAMETER)
_MOST_GROWTH = 3  # from the largest error so far to the next, where rounding alone is at work
_LEAST_FLOAT16 = 2**-24
_FEW_PICKS = 4
_SHARE_OF_NEAR_TIES = 0.05
_SWAMPED = 0.25  # results that are so far apart do not agree, whatever has moved them
_NOISE_FLOOR = 0.05  # of the largest gradient in the step


@dataclass(frozen=True)
class Tolerance:
    """A tensor passes if the RMS of its error is at most `atol + rtol * RMS of its values`."""

    rtol: float | None = None
    atol: float | None = None
    names: Mapping[str, str] | None = None  # pairs run A's named tensors with run B's, as for a port
    only: tuple[str, ...] = ()  # the names of all that is to be compared
    is_of_one_run: bool = False  # what it generates is compared with its own forward passes
    noise: Noise | None = None  # sets each tensor's limit, where an experiment has measured it


def chosen_tolerance(
    tolerant: bool,
    rtol: float | None,
    atol: float | None,
    names: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
) -> Tolerance | None:
    """The tolerance that a user's options ask for, or None if the bits must be equal."""
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not 0 <= limit < math.inf:
            raise UsageError(f"{name} must be a number of zero or more, not {limit}.")
    if not (names is None or isinstance(names, Mapping)):
        raise UsageError("names must be a dict, as in names={'blocks.*.norm': 'Block_*.LayerNorm_0'}.")
    if only and names:
        raise UsageError("--only and --map do not go together. Give the tensor one name in both runs.")
    only = (only,) if isinstance(only, str) else tuple(only)
    return Tolerance(rtol, atol, names, only) if tolerant or only or (rtol, atol, names) != (None, None, None) else None


@dataclass(frozen=True)
class Measurement:
    pair: Pair
    operands: Operands
    gap: Gap | None  # None if the shapes differ or the values are whole numbers, for which no tolerance applies
    error: float  # the rtol at which it would pass
    limit: float
    is_a_tipped_choice: bool = False  # a layer picks by its scores, and a few picks differ, as near-ties make them

    @property
    def too_large(self) -> bool:
        return self.error > self.limit or bool(self.gap and self.gap.not_finite)

    @property
    def is_on_the_way(self) -> bool:
        """Whether it is an inner layer's output or a gradient, as opposed to what the model is given or gives."""
        site = self.pair.a.site
        is_inner_layer = site.kind is Kind.LAYER and bool(bare_path(site.module))
        return is_inner_layer or site.kind is Kind.GRADIENT or site.op == Look.GRADIENTS

    def is_inherited(self, before: float, tolerance: Tolerance) -> bool:
        """Whether an error on the way is no more than the largest `before` it can grow into, under a fixed limit."""
        if tolerance.rtol is not None or tolerance.noise or not self.is_on_the_way:
            return False
        if self.gap is None or self.gap.not_finite or self.error > _SWAMPED:
            return False
        return self.error <= _MOST_GROWTH * before or self.is_gated(before)

    def is_gated(self, before: float) -> bool:
        """Whether it is a gradient that differs only at as many gates, such as ReLUs, as that error can tip."""
        if self.gap is None or self.pair.kind is not Kind.GRADIENT or not before:
            return False
        return 0 < self.gap.gated <= max(1, _MOST_GROWTH * before * self.gap.size)


@dataclass
class Drift:
    first_difference: Measurement | None = None
    first_too_large: Measurement | None = None
    first_not_finite: Measurement | None = None
    worst: Measurement | None = None
    error_before: float = 0.0  # the largest error before the first that is too large
    amplifier: str = ""  # a known way in which a small difference makes that error at once
    undone: list[Pair] = field(default_factory=list)  # layers beyond the limit, from which agreeing ones are computed
    drowned: Pair | None = None  # a recorded or saved tensor whose error the sketches cannot show
    swamped: Measurement | None = None  # a result that is far off, and passes because rounding moves it as far
    tipped: Measurement | None = None  # the first choice that passes for a near-tie. All after it may follow from it
    first_layers: list[Measurement] = field(default_factory=list)  # of the first step in which any differs
    limit_of_results: float | None = None
    by_step: dict[int, float] = field(default_factory=dict)
    measured: int = 0
    estimated: int = 0
    unmeasured: int = 0
    paired: int = 0
    layers: int = 0

    @property
    def is_jump(self) -> bool:
        first = self.first_too_large
        if first is None or self.amplifier:
            return False
        return first.gap is None or bool(first.gap.not_finite) or first.error > _JUMP_FACTOR * self.error_before

    @property
    def growth_per_step(self) -> float | None:
        """The geometric mean over the steps before the error saturates."""
        growing = [(step, error) for step, error in self.by_step.items() if 0 < error < 0.5]
        if len(growing) < 2:
            return None
        (first_step, first), (last_step, last) = growing[0], growing[-1]
        return float((last / first) ** (1 / (last_step - first_step)))


class DriftMeter:
    def __init__(self, runs: Runs, tolerance: Tolerance) -> None:
        self._runs = runs
        self._tolerance = tolerance
        # A float32 tensor computed from bfloat16 ones has their error.
        self._coarsest = max(map(limit_of_settings, (runs.a, runs.b)))
        self._noisy_layers: set[str] = set()
        self._drift = Drift()
        self._really_too_large = self._skips_shadows = self._fails = False
        self._are_of_one_precision = coarsest_type(runs.a) == coarsest_type(runs.b)

    def run(self, advance: Callable[[int], object] | None = None) -> Drift:
        """Measure every step."""
        drift = self._measure(advance)
        # A shadow run can show where an error begins, but only if the real run is beyond the limit in that step.
        if drift.first_too_large and not (self._really_too_large or self._runs.shadows_count):
            self._drift, self._skips_shadows, self._fails = Drift(), True, False
            drift = self._measure(None)
        if not self._fails:
            return replace(drift, first_too_large=None, tipped=None)
        return replace(drift, first_too_large=None) if drift.tipped else drift

    def _measure(self, advance: Callable[[int], object] | None) -> Drift:
        for step in self._runs.steps:
            self._drift.by_step[step] = 0.0
            for measurement in self._not_undone(step, list(self.measurements(step))):
                self._note(step, measurement)
            if advance:
                advance(1)
        return self._drift

    def _not_undone(self, step: int, measurements: list[Measurement]) -> list[Measurement]:
        """Drop the first large errors if they only locate, and later work on those tensors agrees again."""
        if self._drift.first_too_large or self._runs.shadows_count:
            return measurements
        beyond = [measurement.pair for measurement in measurements if measurement.too_large]
        if not beyond or not beyond[0].only_locates:
            return measurements
        differing = {pair.a.index for pair in beyond}
        layers = self._runs.pairs(step, Kind.LAYER)
        agreeing = [pair for pair in layers if pair.operands and pair.a.index not in differing]
        undone = set()
        for pair in beyond[:_MAX_UNDONE]:
            if not leads_to_any(self._runs, pair, agreeing):
                break
            undone.add(pair.a.index)
        self._drift.undone += [pair for pair in beyond if pair.a.index in undone]
        return [measurement for measurement in measurements if measurement.pair.a.index not in undone]

    def measurements(self, step: int, *, with_inputs: bool = False) -> Iterator[Measurement]:
        """Measure every tensor that differs in one step and, if their values were kept, the inputs of its layers."""
        for pair in self._runs.pairs(step, *LOOKS, Kind.STATE):
            if self._skips_shadows and pair.only_locates:
                continue
            self._drift.paired += 1
            self._drift.layers += pair.kind in (Kind.LAYER, Kind.RECORD)
            self._coarsest = max(self._coarsest, limit_of(pair.a.site), limit_of(pair.b.site))
            if with_inputs and pair.kind is Kind.LAYER:
                yield from self._measure_pair(pair, pair.of_role(Role.INPUT))
            yield from self._measure_pair(pair, pair.of_role(Role.OUTPUT))

    def _measure_pair(self, pair: Pair, outputs: list[Operands]) -> Iterator[Measurement]:
        if pair.kind is Kind.STATE:
            outputs = [out for out in outputs if holds_a_result(pair, out)]
        if any(out.differ and out.a.slot.holds in _HAVE_A_FLOOR for out in outputs):
            # A gradient that is zero in exact arithmetic is pure rounding, and must not be judged by its own size.
            # Neither must a bias that an optimizer has moved from zero by it. So tensors that agree are measured too.
            gaps = [(out, measure(self._runs, out, in_brief=True)) for out in outputs if out.differ or out.comparable]
            floor = _noise_floor(gaps)
        else:
            gaps = [(out, measure(self._runs, out, in_brief=True)) for out in outputs if out.differ]
            floor = 0.0
        for operands, gap in gaps:
            if operands.differ and (measurement := self._judge(pair, operands, gap, floor)):
                yield measurement

    def _judge(self, pair: Pair, operands: Operands, gap: Gap | None, floor: float) -> Measurement | None:
        slot, other, rtol = operands.a.slot, operands.b.slot, self._tolerance.rtol
        if slot.shape != other.shape or (not is_inexact(slot.dtype) and slot.dtype == other.dtype):
            return self._judge_whole_numbers(pair, operands)
        if gap is None:
            self._drift.unmeasured += pair.kind is not Kind.STATE or slot.holds in (Holds.GRADIENT, Holds.SAVED)
            if (pair.kind is Kind.RECORD or slot.holds is Holds.SAVED) and is_drowned(self._runs, operands):
                self._drift.drowned = self._drift.drowned or pair
            return None
        scale = _rms(gap.norm, gap)
        if scale < floor and gap.relative > 0.1:
            self._noisy_layers.add(layer_of_weight(slot.name))
        excess = max(_rms(gap.distance, gap) - (self._tolerance.atol or 0.0) - self._underflow(pair, operands), 0.0)
        error = excess / max(scale, floor) if excess else 0.0
        return Measurement(pair, operands, gap, error, self._limit(pair, operands) if rtol is None else rtol)

    def _underflow(self, pair: Pair, operands: Operands) -> float:
        """Small gradients lie where float16 has only a few digits left."""
        sides = (self._runs.a, operands.a), (self._runs.b, operands.b)
        in_float16 = [(run, each) for run, each in sides if each.slot.dtype == "float16" and pair.kind is Kind.GRADIENT]
        return max((_LEAST_FLOAT16 / loss_scale(run, each) for run, each in in_float16), default=0.0)

    def _limit(self, pair: Pair, operands: Operands) -> float:
        noise = self._tolerance.noise
        measured = noise.limit(self._runs, pair, operands) if noise else None
        if noise is None or measured is None:
            return self._coarsest
        is_strict = self._are_of_one_precision and not has_few_values(operands.a)
        return max(measured, self._coarsest * (noise.least_share if is_strict else 1))

    def _judge_whole_numbers(self, pair: Pair, operands: Operands) -> Measurement:
        """They must be equal, and so must shapes. With measured limits, they pass where rounding can change them."""
        noise, is_tipped = self._tolerance.noise, _is_a_tipped_choice(self._runs, pair, operands)
        may_differ = noise is not None and (is_tipped or noise.limit(self._runs, pair, operands) == math.inf)
        limit = math.inf if may_differ else self._tolerance.rtol or 0.0
        return Measurement(pair, operands, None, math.inf, limit, is_tipped)

    def _note_result(self, measurement: Measurement) -> None:
        drift = self._drift
        if measurement.is_on_the_way or measurement.pair.kind is Kind.STATE or measurement.too_large:
            return
        if self._tolerance.noise and measurement.error > _SWAMPED:
            drift.swamped = drift.swamped or measurement
        elif measurement.gap:
            drift.limit_of_results = max(drift.limit_of_results or self._coarsest, measurement.limit)

    def _note(self, step: int, measurement: Measurement) -> None:
        drift = self._drift
        if measurement.too_large and measurement.gap and not self._fails:
            measurement = replace(measurement, gap=measure(self._runs, measurement.operands))
        gap = measurement.gap
        before = drift.worst.error if drift.worst else 0.0
        if measurement.is_a_tipped_choice and not measurement.too_large and not drift.first_too_large:
            drift.tipped = drift.tipped or measurement
        self._fails |= measurement.too_large and not measurement.is_inherited(before, self._tolerance)
        self._note_result(measurement)
        is_first_step = not drift.first_layers or drift.first_layers[0].pair.a.step == measurement.pair.a.step
        if measurement.pair.kind is Kind.LAYER and is_first_step and measurement.operands.a.part is None:
            drift.first_layers.append(measurement)
        if measurement.too_large and not measurement.pair.only_locates:
            first = drift.first_too_large or measurement
            self._really_too_large |= step == first.pair.a.step
        drift.measured += 1
        drift.estimated += bool(gap and gap.estimated)
        drift.by_step[step] = max(drift.by_step[step], measurement.error)
        drift.first_difference = drift.first_difference or measurement
        if gap and gap.not_finite and drift.first_not_finite is None:
            drift.first_not_finite = measurement
        if measurement.too_large and drift.first_too_large is None:
            drift.first_too_large = measurement
            drift.error_before = before
            drift.amplifier = self._amplifier(measurement) if drift.worst else ""
        if drift.worst is None or measurement.error > drift.worst.error:
            drift.worst = measurement

    def _amplifier(self, measurement: Measurement) -> str:
        """A known way in which a small difference makes this error at once, in words. Empty if there is none."""
        pair, gap, operands = measurement.pair, measurement.gap, measurement.operands
        if gap is None or gap.not_finite:
            return ""
        if measurement.is_gated(self._drift.error_before):
            return "a few values fell on different sides of a ReLU or a maximum"
        if pair.kind not in (Kind.LAYER, Kind.STATE) or operands.a.slot.holds is Holds.GRADIENT:
            return ""
        layer = bare_path(pair.a.site.module) if pair.kind is Kind.LAYER else layer_of_weight(operands.name)
        if layer in self._noisy_layers:
            return "one of this layer's gradients is pure rounding noise, which an adaptive optimizer scales up"
        return ""


def _is_a_tipped_choice(runs: Runs, pair: Pair, operands: Operands) -> bool:
    slots = runs.a.event(pair.a.index).site.slots
    has_scores = any(slot.role is Role.INPUT and is_inexact(slot.dtype) for slot in slots)
    if pair.kind is not Kind.LAYER or not (has_scores and bare_path(pair.a.site.module)):
        return False
    gap = measure(runs, operands) if operands.a.slot.role is Role.OUTPUT else None
    if gap is None or gap.differing is None:
        return False
    return gap.differing <= min(max(_FEW_PICKS, _SHARE_OF_NEAR_TIES * gap.size), gap.size / 4)


def _noise_floor(gaps: list[tuple[Operands, Gap | None]]) -> float:
    """The size below which a tensor is taken for rounding noise, given those that were recorded with it."""
    # A checkpoint's counters and other single numbers say nothing of the size of its weights.
    sizes = [
        _rms(gap.norm, gap)
        for operands, gap in gaps
        if gap and (operands.a.slot.holds is Holds.GRADIENT or len(operands.a.slot.shape) > 1)
    ]
    are_gradients = gaps[0][0].a.slot.holds is Holds.GRADIENT
    typical_weight = 0.0 if are_gradients or not sizes else statistics.median_low(sizes)
    return max(_NOISE_FLOOR * max(sizes, default=0), typical_weight)


def _rms(norm: float, gap: Gap) -> float:
    return norm / math.sqrt(gap.size or 1)


def layer_of_weight(parameter: str) -> str:
    return (bare_path(parameter) or "").rpartition(".")[0]

"""Reads a tolerant comparison: a small difference that grew slowly, or a jump at one layer."""

import math
from itertools import chain

from bisect_repro.analysis.fields import MeasuredError, ToleranceSummary
from bisect_repro.analysis.ranking import ranked_by_estimate
from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root, Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.comparison.tolerance import Drift, Measurement, Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, describe
from bisect_repro.diagnosis.excess_cases import case_for_growth, case_for_jump
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.observe import observe, observe_excess
from bisect_repro.trace.events import Kind, Look, Role

_MAX_ROOTS = 50


def finding_beyond_tolerance(
    runs: Runs, scan: Scan, inheritance: Inheritance | None, layers: Runs, drift: Drift, first_bit: Finding
) -> Finding:
    """Explain the first error that is beyond the limit, between two runs of one program.

    `layers` are the same runs paired at their layers alone, and `first_bit` is where their bits first differ.
    """
    excess, beyond = observe_excess(layers, drift), drift.first_too_large
    assert beyond is not None
    if not drift.is_jump:
        return describe(case_for_growth(excess, case_of(first_bit)))
    nearby = (observe(runs, scan, root, inheritance) for root in _roots_near(runs, beyond))
    at_layer = observe(layers, scan, Root(beyond.pair), inheritance)
    return describe(case_for_jump(excess, chain(nearby, [at_layer])))


def _roots_near(runs: Runs, beyond: Measurement) -> list[Root]:
    """Where bits begin to differ by more than rounding, shortly before a jump. The latest come first."""
    if not runs.traced:
        updates = [pair for pair in runs.pairs(beyond.pair.a.step - 1, Kind.STATE) if pair.a.site.op == Look.UPDATE]
        return [Root(pair) for pair in updates]
    roots = Tracer(runs, since=beyond.pair.a.step - 1).roots(beyond.pair, [beyond.operands])
    telling = [
        root
        for root in roots
        if root.fork or root.pair.kind is Kind.ENTRY or root.pair.differing(Role.GENERATOR) or _far_apart(root.pair)
    ]
    return sorted(telling, key=lambda root: root.order, reverse=True)[:_MAX_ROOTS]


def _far_apart(pair: Pair) -> bool:
    """Whether an argument differs by more than rounding, which reaches numbers such as a clipping factor too."""
    return any(
        not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-3))
        for _, a, b in pair.differing_arguments()
    )


def tolerance_to_json(
    tolerance: Tolerance, drift: Drift, first_bit: Finding | None, changed_value: Finding | None
) -> ToleranceSummary:
    """The figures of a tolerant comparison. With a changed value, no tolerance would pass."""
    most_telling = drift.first_too_large or drift.worst
    limit = most_telling.limit if most_telling else None
    if tolerance.noise and not drift.first_too_large:  # then each tensor has its own
        limit = drift.limit_of_results
    summary: ToleranceSummary = {
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        "names": None if tolerance.names is None else dict(tolerance.names),
        "limit": limit,
        "first_bit_difference": first_bit.to_dict() if first_bit else None,
        "first_too_large": _place(drift.first_too_large),
        "first_not_finite": _place(drift.first_not_finite),
        "largest": _place(drift.worst),
        "pattern": _pattern(drift),
        "growth_per_step": drift.growth_per_step,
        "smallest_passing_rtol": None if changed_value else _smallest_passing_rtol(drift),
        "error_by_step": [[step, _if_finite(error)] for step, error in drift.by_step.items()],
        "tensors_measured": drift.measured,
        "tensors_estimated": drift.estimated,
        "tensors_unmeasured": drift.unmeasured,
    }
    if tolerance.noise:
        summary["limits_are_measured"] = True
    return summary


def with_ranking(summary: ToleranceSummary, findings: list[Finding], drift: Drift) -> ToleranceSummary:
    """Where precision is at fault, every layer adds some error, and the user has to choose among them."""
    if not (findings and findings[0].cause is Cause.PRECISION):
        return summary
    return summary | {
        "layers": ranked_by_estimate(case_of(findings[0]).symptom.runs, drift.first_layers),
        "layers_are_estimates": True,
    }


def _pattern(drift: Drift) -> str | None:
    if drift.first_too_large is None:
        return None
    return "jump" if drift.is_jump else "amplified"


def _smallest_passing_rtol(drift: Drift) -> float | None:
    worst = drift.worst.error if drift.worst else 0.0
    if drift.first_not_finite or not math.isfinite(worst):
        return None
    return _round_up(worst)


def _if_finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _place(measurement: Measurement | None) -> MeasuredError | None:
    if measurement is None:
        return None
    pair, gap = measurement.pair, measurement.gap
    return {
        "step": pair.a.step,
        "module": pair.a.site.module,
        "tensor": wording.tensor(pair, measurement.operands),
        "error": _if_finite(measurement.error),
        "estimated": bool(gap and gap.estimated),
        "not_finite": gap.not_finite if gap and gap.not_finite else None,
    }


def _round_up(error: float) -> float:
    """Round an error up to two digits, so that the printed value really passes."""
    if not error:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(error)) - 1)
    return float(f"{(math.floor(error / unit) + 1) * unit:.1e}")

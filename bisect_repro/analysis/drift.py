"""Reads a tolerant comparison: rounding that grew slowly, or a jump at one layer."""

import math
from dataclasses import replace
from typing import Any

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root, Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Drift, Measurement, Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.describe import describe, gap_to_json
from bisect_repro.diagnosis.explain import explain
from bisect_repro.diagnosis.findings import Cause, Explanation, Finding
from bisect_repro.trace.events import Kind, Look, Role

ROUNDING = (
    Cause.PLATFORM,
    Cause.THREADS,
    Cause.KERNEL_CHOICE,
    Cause.PRECISION,
    Cause.ATOMIC_REDUCTION,
    Cause.CUDNN_ALGORITHM,
)


def finding_beyond_tolerance(exact: Case, layers: Runs, drift: Drift, first_bit: Finding) -> Finding:
    beyond = drift.first_too_large
    assert beyond is not None
    what = wording.tensor(beyond.pair, beyond.operands)
    size = wording.size(beyond.gap) if beyond.gap else "the shapes or whole numbers differ"
    measured = wording.sentence(f"in {what} at step {beyond.pair.a.step}, {size}")
    limit = f"The limit is {beyond.limit:.0e}, and the largest error before it was {drift.error_before:.1e}."
    difference = gap_to_json(what, beyond.gap) if beyond.gap else None
    if not drift.is_jump:
        growth = f"The error grows about {drift.growth_per_step:.2g} times per step." if drift.growth_per_step else ""
        reading = (
            f"It is still rounding, amplified: {drift.amplifier}."
            if drift.amplifier
            else "No single layer makes it jump: training slowly amplifies the first small difference."
        )
        evidence = [*first_bit.evidence, measured, limit, reading, *filter(None, [growth])]
        return replace(
            first_bit, evidence=evidence, summary=f"{first_bit.summary}, and training amplifies the difference"
        )
    case, explanation = _explain_jump(exact, layers, beyond)
    evidence = [measured, limit, "That is a jump at one place, too large for rounding.", *explanation.evidence]
    site = beyond.pair.a.site
    finding = replace(describe(case, explanation, None), evidence=evidence, difference=difference)
    if explanation.cause is Cause.UNEXPLAINED:
        return replace(
            finding,
            step=beyond.pair.a.step,
            op=str(site.op),
            module=site.module,
            stack=site.stack,
            phase=str(site.phase),
        )
    return finding


def _explain_jump(exact: Case, layers: Runs, beyond: Measurement) -> tuple[Case, Explanation]:
    """Bits differ everywhere, so look only for causes that are not rounding, the nearest first."""
    cases = [exact.about(root) for root in _roots_near(exact.runs, beyond)]
    coarse = replace(exact, runs=layers, root=Root(beyond.pair))
    for case in (*cases, coarse):
        explanation = explain(case, ROUNDING)
        if explanation.cause is not Cause.UNEXPLAINED and (
            explanation.cause is not Cause.CONTROL_FLOW or _same_layer(case, beyond)
        ):
            return case, explanation
    fix = [
        (
            f"Compare how each run computes {wording.tensor(beyond.pair, beyond.operands)}: "
            "its arguments, constants and weights."
        )
    ]
    return coarse, Explanation(Cause.UNEXPLAINED, "the error jumps here", [], fix)


def _same_layer(case: Case, beyond: Measurement) -> bool:
    return case.pair.a.step == beyond.pair.a.step and case.pair.a.site.module == beyond.pair.a.site.module


def _roots_near(runs: Runs, beyond: Measurement) -> list[Root]:
    if not runs.traced:
        updates = [pair for pair in runs.pairs(beyond.pair.a.step - 1, Kind.STATE) if pair.a.site.op == Look.UPDATE]
        return [Root(pair) for pair in updates]
    roots = Tracer(runs, since=beyond.pair.a.step - 1).roots(beyond.pair, [beyond.operands])
    telling = [
        root
        for root in roots
        if root.fork or root.pair.kind is Kind.ENTRY or root.pair.differing(Role.GENERATOR) or _far_apart(root.pair)
    ]
    return sorted(telling, key=lambda root: root.order, reverse=True)[:50]


def _far_apart(pair: Pair) -> bool:
    """A number computed from tensors, such as a clipping factor, differs by rounding too."""
    return any(
        not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-3))
        for _, a, b in pair.differing_arguments()
    )


def tolerance_to_json(tolerance: Tolerance, drift: Drift, first_bit: Finding | None) -> dict[str, Any]:
    worst = drift.worst.error if drift.worst else 0.0
    passes = math.isfinite(worst) and drift.first_not_finite is None
    beyond = drift.first_too_large
    return {
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        "names": None if tolerance.names is None else dict(tolerance.names),
        "limit": (beyond or drift.worst).limit if drift.worst else None,  # type: ignore[union-attr]
        "first_bit_difference": first_bit.to_dict() if first_bit else None,
        "first_too_large": _place(beyond),
        "first_not_finite": _place(drift.first_not_finite),
        "largest": _place(drift.worst),
        "pattern": None if beyond is None else "jump" if drift.is_jump else "amplified",
        "growth_per_step": drift.growth_per_step,
        "smallest_passing_rtol": _round_up(worst) if passes else None,
        "error_by_step": [[step, error if math.isfinite(error) else None] for step, error in drift.by_step.items()],
        "tensors_measured": drift.measured,
        "tensors_estimated": drift.estimated,
        "tensors_unmeasured": drift.unmeasured,
    }


def _place(measurement: Measurement | None) -> dict[str, Any] | None:
    if measurement is None:
        return None
    pair, gap = measurement.pair, measurement.gap
    return {
        "step": pair.a.step,
        "module": pair.a.site.module,
        "tensor": wording.tensor(pair, measurement.operands),
        "error": measurement.error if math.isfinite(measurement.error) else None,
        "estimated": bool(gap and gap.estimated),
        "not_finite": gap.not_finite or None if gap else None,
    }


def _round_up(error: float) -> float:
    """To two digits, upwards, so that the printed value really passes."""
    if not error:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(error)) - 1)
    return float(f"{(math.floor(error / unit) + 1) * unit:.1e}")

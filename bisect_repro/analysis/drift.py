"""Reads a tolerant comparison: a small difference that grew slowly, or a jump at one layer."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from bisect_repro.analysis.compiled import blame_compiler, compiled_jump
from bisect_repro.analysis.slow_growth import blame_hyperparameters
from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root, Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.comparison.tolerance import Drift, Measurement, Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import Decision, decide
from bisect_repro.diagnosis.describe import describe, gap_to_json
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Kind, Look, Role

_ROUNDING_CAUSES = (
    Cause.PLATFORM,
    Cause.THREADS,
    Cause.KERNEL_CHOICE,
    Cause.PRECISION,
    Cause.ATOMIC_REDUCTION,
    Cause.CUDNN_ALGORITHM,
)


class ErrorJumps(NamedTuple):
    tensor: str

    def tell(self, symptom: Symptom) -> Story:
        fix = f"Compare how each run computes {self.tensor}: its arguments, constants and weights."
        return Story("the error jumps here", [], [fix])


def finding_beyond_tolerance(
    runs: Runs, scan: Scan, inheritance: Inheritance | None, layers: Runs, drift: Drift, first_bit: Finding
) -> Finding:
    """Explain the first error that is beyond the limit.

    `layers` are the same runs paired at their layers alone, and `first_bit` is where their bits first differ.
    """
    beyond = drift.first_too_large
    assert beyond is not None
    tensor = wording.tensor(beyond.pair, beyond.operands)
    size = wording.size(beyond.gap) if beyond.gap else "the shapes or whole numbers differ"
    measured = [
        wording.sentence(f"in {tensor} at step {beyond.pair.a.step}, {size}"),
        wording.against_limit(beyond.limit, drift.error_before),
    ]
    if drift.is_jump:
        return _finding_at_jump(runs, scan, inheritance, layers, beyond, measured)
    summary = f"{first_bit.summary}, and training amplifies the difference"
    grown = replace(first_bit, summary=summary, evidence=[*first_bit.evidence, *measured, *_how_it_grew(drift)])
    if first_bit.cause is Cause.CONFIG:
        return grown
    return blame_hyperparameters(layers, beyond, grown)


def _finding_at_jump(
    runs: Runs, scan: Scan, inheritance: Inheritance | None, layers: Runs, beyond: Measurement, measured: list[str]
) -> Finding:
    tensor = wording.tensor(beyond.pair, beyond.operands)
    at_layer = observe(layers, scan, Root(beyond.pair), inheritance)
    nearby = (observe(runs, scan, root, inheritance) for root in _roots_near(runs, beyond))
    compiled = compiled_jump(layers, beyond)
    if compiled is None:
        explained = _explain_jump(chain(nearby, [at_layer]), beyond, _ROUNDING_CAUSES)
    elif compiled.draw:
        explained = None
    else:  # a compiled run always has other ops
        explained = _explain_jump(chain(nearby, [at_layer]), beyond, (*_ROUNDING_CAUSES, Cause.CONTROL_FLOW))
    unexplained = Decision(Hypothesis(Cause.UNEXPLAINED, Support.BARE, ErrorJumps(tensor)))
    symptom, decision = explained or (at_layer, unexplained)
    reasons = decision.best.facts.tell(symptom).evidence
    finding = replace(
        describe(symptom, decision),
        evidence=[*measured, "That is a jump at one place, too large for rounding.", *reasons],
        difference=gap_to_json(tensor, beyond.gap) if beyond.gap else None,
    )
    if compiled and not explained:
        return blame_compiler(layers, compiled, finding)
    return finding


def _how_it_grew(drift: Drift) -> list[str]:
    if drift.amplifier:
        lines = [f"A small difference is enough to do that here: {drift.amplifier}."]
    else:
        lines = ["No single layer makes it jump: training slowly amplifies the first small difference."]
    if drift.growth_per_step and drift.growth_per_step > 1:
        lines.append(f"The error grows about {drift.growth_per_step:.2g} times per step.")
    return lines


def _explain_jump(
    nearest_first: Iterable[Symptom], beyond: Measurement, refuted: Collection[Cause]
) -> tuple[Symptom, Decision] | None:
    """The first symptom that has a cause other than rounding. Bits differ everywhere, so rounding tells nothing."""
    for symptom in nearest_first:
        decision = decide(symptom, refuted=refuted)
        cause = decision.best.cause
        # Other kernels are other ops too, so a different path counts only in the layer that jumps.
        if cause is not Cause.UNEXPLAINED and (
            cause is not Cause.CONTROL_FLOW or _in_same_layer(symptom.pair, beyond.pair)
        ):
            return symptom, decision
    return None


def _in_same_layer(one: Pair, other: Pair) -> bool:
    return (one.a.step, one.a.site.module) == (other.a.step, other.a.site.module)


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
    """Whether an argument differs by more than rounding, which reaches numbers such as a clipping factor too."""
    return any(
        not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-3))
        for _, a, b in pair.differing_arguments()
    )


def tolerance_to_json(tolerance: Tolerance, drift: Drift, first_bit: Finding | None) -> dict[str, Any]:
    most_telling = drift.first_too_large or drift.worst
    return {
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        "names": None if tolerance.names is None else dict(tolerance.names),
        "limit": most_telling.limit if most_telling else None,
        "first_bit_difference": first_bit.to_dict() if first_bit else None,
        "first_too_large": _place(drift.first_too_large),
        "first_not_finite": _place(drift.first_not_finite),
        "largest": _place(drift.worst),
        "pattern": _pattern(drift),
        "growth_per_step": drift.growth_per_step,
        "smallest_passing_rtol": _smallest_passing_rtol(drift),
        "error_by_step": [[step, _if_finite(error)] for step, error in drift.by_step.items()],
        "tensors_measured": drift.measured,
        "tensors_estimated": drift.estimated,
        "tensors_unmeasured": drift.unmeasured,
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


def _place(measurement: Measurement | None) -> dict[str, Any] | None:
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

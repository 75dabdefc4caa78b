"""Turns explained roots into findings: where, how large, and when the loss shows it."""

from dataclasses import asdict
from itertools import islice
from typing import Any

from bisect_repro.comparison.measure import Gap, measure
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.compiled import located, whereabouts
from bisect_repro.diagnosis.explain import explain
from bisect_repro.diagnosis.findings import Cause, Confidence, Explanation, Finding
from bisect_repro.diagnosis.outside import behind_round_trip
from bisect_repro.diagnosis.rules.paths import first_unpaired
from bisect_repro.trace.events import Event, Kind, Phase, Role, Tag

_MAX_ROOTS = 200
_MAX_FINDINGS = 5
_MAX_LOSS_STEPS = 500
# After one difference, arguments, data and paths differ as a consequence. These causes do not arise that way.
_STANDS_ALONE = frozenset(Cause) - {Cause.CONFIG, Cause.CONTROL_FLOW, Cause.UNEXPLAINED, Cause.STATE_REUSE, Cause.DATA}


def findings_of(first: Case) -> list[Finding]:
    """The earliest root, then any other in the same step that has evidence of its own."""
    explained: list[tuple[Case, Explanation]] = []
    places: set[object] = set()
    for root in first.scan.roots:
        place = root.pair.a.site.op, root.pair.a.site.stack, root.fork and root.fork.operands.name, root.pair.a.site.via
        if place in places or len(places) > _MAX_ROOTS:
            continue
        places.add(place)
        case = behind_round_trip(first.about(root))
        explanation = explain(case)
        if not explained or _is_new(case, explanation, [known for _, known in explained]):
            explained.append((case, explanation))
    loss_step = first_differing_loss(first.runs, first.scan.step or 0)
    return [
        describe(case, explanation, loss_step if case is explained[0][0] else None)
        for case, explanation in explained[:_MAX_FINDINGS]
    ]


def _is_new(case: Case, explanation: Explanation, known: list[Explanation]) -> bool:
    several = explanation.cause in (Cause.RNG, Cause.CONFIG)
    if any(
        other.cause is explanation.cause and (not several or other.subject == explanation.subject) for other in known
    ):
        return False
    if explanation.confidence is not Confidence.LIKELY:
        return False
    if case.resumed:
        return explanation.summary.startswith("the checkpoint")
    if explanation.cause is Cause.RNG:
        return bool(explanation.suspects)  # a shift may follow from the first difference; a missing seed cannot
    before_the_model = case.scan.noticed is not None and case.pair.a.index < case.scan.noticed.a.index
    return explanation.cause in _STANDS_ALONE or (
        explanation.cause is Cause.DATA and before_the_model and case.pair.kind is Kind.ENTRY
    )


def describe(case: Case, explanation: Explanation, loss_step: int | None) -> Finding:
    event = _event_to_show(case, explanation)
    evidence, difference = [*explanation.evidence, *whereabouts(case)], None
    if measured := _nearest_measurement(case):
        what, gap = measured
        evidence.append(wording.sentence(f"in {what}, {wording.size(gap)}"))
        difference = gap_to_json(what, gap)
    if loss_step is not None:
        evidence.append(f"The loss first differs at step {loss_step}.")
    return Finding(
        cause=explanation.cause,
        confidence=explanation.confidence,
        summary=explanation.summary,
        step=case.pair.a.step,
        rank=case.runs.a.rank,
        phase=str(Phase.DATA if event.site.kind is Kind.INPUT and not case.runs.traced else event.site.phase),
        op=str(event.site.op),
        module=event.site.module,
        stack=event.site.stack,
        origin=explanation.origin if explanation.origin != event.site.stack else (),
        evidence=evidence,
        fix=explanation.fix,
        alternatives=explanation.alternatives,
        subject=str(explanation.subject),
        difference=difference,
        loss_step=loss_step,
        events=(case.pair.a.index, case.pair.b.index),
        suspects=explanation.suspects,
    )


def _event_to_show(case: Case, explanation: Explanation) -> Event:
    """Where the paths part says more than where they meet again."""
    if case.fork and explanation.cause in (Cause.CONTROL_FLOW, Cause.KERNEL_CHOICE):
        fused = [
            event
            for _, event in case.fork.events()
            if not event.site.tags.isdisjoint((Tag.ATTENTION, Tag.RNN, Tag.CONVOLUTION))
        ]
        first = first_unpaired(case.fork)
        event = fused[-1] if fused and explanation.cause is Cause.KERNEL_CHOICE else first[1] if first else case.pair.a
        return event if event.step in (case.pair.a.step, case.pair.b.step) else case.pair.a
    return located(case)


def gap_to_json(what: str, gap: Gap) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(gap).items() if name not in ("distance", "norm", "gated")}
    return {"tensor": what, "relative_error": gap.relative, **fields, "not_finite": gap.not_finite or None}


def _nearest_measurement(case: Case) -> tuple[str, Gap] | None:
    """Ops keep digests only, so the size is taken at the first tensor downstream that has values or a sketch."""
    noticed = [case.scan.noticed] if case.scan.noticed else []
    later = (
        pair
        for pair in case.runs.pairs(case.scan.step or case.pair.a.step, differing=True)
        if pair.a.index > case.pair.a.index and pair.kind is not Kind.OP
    )
    for pairs in ([case.pair, *case.root.leads_to], later, noticed):
        for pair in pairs:
            if found := _measure_outputs(case.runs, pair):
                return found
    return None


def _measure_outputs(runs: Runs, pair: Pair) -> tuple[str, Gap] | None:
    for operands in pair.differing(Role.OUTPUT):
        if gap := measure(runs, operands):
            return wording.tensor(pair, operands), gap
    return None


def first_differing_loss(runs: Runs, start: int) -> int | None:
    if not runs.a.sites_of(Kind.LOSS).any():
        return None
    for step in islice((step for step in runs.steps if step >= start and not runs.agree_at(step)), _MAX_LOSS_STEPS):
        if any(pair.differing(Role.OUTPUT) for pair in runs.pairs(step, Kind.LOSS)):
            return step
    return None

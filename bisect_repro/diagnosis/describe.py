"""Puts a decision into words, as a finding."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from bisect_repro.comparison.measure import Gap
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import Decision
from bisect_repro.diagnosis.evidence.kernels import are_opened, first_differing_kernel
from bisect_repro.diagnosis.evidence.libraries import in_library
from bisect_repro.diagnosis.evidence.programs import differs_only_when_compiled, enclosing_call
from bisect_repro.diagnosis.evidence.samples import in_loader
from bisect_repro.diagnosis.evidence.settings import device_of
from bisect_repro.diagnosis.evidence.size import nearest_measurement
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.diagnosis.table import info_of
from bisect_repro.trace.events import Event, Kind, Phase, Tag


def describe(symptom: Symptom, decision: Decision, loss_step: int | None = None) -> Finding:
    """The finding for a decision. `loss_step` is the first step at which the losses differ."""
    best = decision.best
    story = best.facts.tell(symptom)
    evidence = [*story.evidence, *_further_evidence(symptom, decision)]
    difference = None
    if measured := nearest_measurement(symptom.runs, symptom.scan, symptom.root):
        tensor = wording.tensor(measured.pair, measured.operands)
        evidence.append(wording.sentence(f"in {tensor}, {wording.size(measured.gap)}"))
        difference = gap_to_json(tensor, measured.gap)
    if best.support < Support.CONSISTENT:
        evidence += _why_not_rounding(symptom, decision.too_small)
    if loss_step is not None:
        evidence.append(f"The loss first differs at step {loss_step}.")
    site = _event_to_show(symptom, best).site
    arose_here = best.origin == site.stack
    library = (best.arose_in if arose_here else None) or site.library
    suspects = chain.from_iterable(each.suspects for each in (best, *decision.kin))
    remedies = chain.from_iterable(each.remedies for each in (best, *decision.kin, *decision.rivals))
    settings = chain.from_iterable(each.settings for each in (best, *decision.rivals))
    return Finding(
        cause=best.cause,
        confidence=decision.confidence,
        summary=story.summary,
        step=symptom.pair.a.step,
        rank=symptom.runs.a.rank,
        phase=str(Phase.DATA if site.kind is Kind.INPUT and not symptom.runs.traced else site.phase),
        op=str(site.op),
        module=site.module,
        stack=site.stack,
        origin=() if arose_here else best.origin,
        in_result=symptom.in_result,
        library=in_library(symptom.runs.a, library),
        origin_library=None if arose_here else in_library(symptom.runs.a, best.arose_in),
        evidence=list(dict.fromkeys(evidence)),
        fix=list(story.fix),
        alternatives=decision.alternatives,
        subject=str(best.subject),
        difference=difference,
        loss_step=loss_step,
        events=(symptom.pair.a.index, symptom.pair.b.index),
        suspects=list(dict.fromkeys(suspects)),
        remedies=tuple(dict.fromkeys(remedies)),
        settings=tuple(settings),
        same_inputs=symptom.shape is Shape.SAME_INPUTS,
        device=device_of(symptom.pair.a),
        inside_one_op=symptom.shape is Shape.SAME_INPUTS and symptom.pair.kind is Kind.OP,
    )


def describe_measurement(runs: Runs, beyond: Measurement, cause: Cause, story: Story) -> Finding:
    """The finding for a story that rests on the first tensor beyond the limit, and on no symptom."""
    pair, site = beyond.pair, beyond.pair.a.site
    return Finding(
        cause=cause,
        confidence=Confidence.POSSIBLE,
        summary=story.summary,
        step=pair.a.step,
        rank=runs.a.rank,
        phase=str(site.phase),
        op=str(site.op),
        module=site.module,
        stack=site.stack,
        origin=(),
        library=in_library(runs.a, site.library),
        evidence=list(story.evidence),
        fix=list(story.fix),
        alternatives=[],
        subject="",
        difference=gap_to_json(wording.tensor(pair, beyond.operands), beyond.gap) if beyond.gap else None,
        loss_step=None,
        events=(pair.a.index, pair.b.index),
    )


def _further_evidence(symptom: Symptom, decision: Decision) -> list[str]:
    """What any finding may add to the story of its own cause."""
    evidence = [*_rival_evidence(symptom, decision), *_changed_line(symptom), *_whereabouts(symptom)]
    if inside := in_loader(symptom):
        evidence += inside.sentences()
    return evidence


def _rival_evidence(symptom: Symptom, decision: Decision) -> list[str]:
    """What speaks for each rival. One that only restates the symptom has nothing to add."""
    lines: list[str] = []
    for rival in decision.rivals[:3]:
        if rival.support is not Support.BARE:
            lines += rival.facts.tell(symptom).evidence
    return lines


def _why_not_rounding(symptom: Symptom, too_small: Sequence[Hypothesis]) -> list[str]:
    titles = [info_of(each.cause).title for each in too_small if each.support >= Support.CONSISTENT]
    if not titles or symptom.size is None:
        return []
    size = wording.in_rounding_units(symptom.size.units)
    return [wording.sentence(f"{wording.listing(titles)} can only change the rounding, and this error is {size}")]


def _changed_line(symptom: Symptom) -> list[str]:
    """A sentence that says so, if the line that both runs were at reads differently in each."""
    a, b = symptom.pair.a.site, symptom.pair.b.site
    for first, second in ((a.library, b.library), (a.stack and a.stack[0], b.stack and b.stack[0])):
        if not (first and second and first.source and second.source):
            continue
        same_place = (first.file, first.line, first.function) == (second.file, second.line, second.function)
        if same_place and first.source != second.source:
            return [f"The code at {wording.line((first,))} changed between the runs. Run B has: {second.source}"]
    return []


def _whereabouts(symptom: Symptom) -> list[str]:
    """What a look inside a compiled call adds to any finding."""
    if Tag.COMPILED in symptom.pair.a.site.tags and symptom.pair.kind is Kind.CALL:
        return wording.about_kernel(symptom.pair.a)
    if are_opened(symptom.pair) and symptom.shape is Shape.SAME_INPUTS:
        kernel = first_differing_kernel(symptom.runs, symptom.pair)
        outside = "So it begins in code that runs eagerly at a graph break, or in a tensor that is no argument."
        if kernel is None:
            return [f"Every kernel of the call agrees. {outside}"]
        where = wording.op_at(kernel.a.site.op, kernel.a.site.stack)
        return [f"The first kernel that differs, {where}, is already given other values. {outside}"]
    if call := enclosing_call(symptom.runs, symptom.pair):
        return [
            f"This is inside the compiled call {call.a.site.op}, whose real results differ. "
            "It was found by running that call again, op by op, in each run."
        ]
    if differs_only_when_compiled(symptom.runs, symptom.root):
        return [
            "Run again op by op, it gives those results alike in both runs. "
            "So the difference is inside the compiled step, in the code that the compiler made of it."
        ]
    return []


def _event_to_show(symptom: Symptom, best: Hypothesis) -> Event:
    """The hypothesis's own event, or else the root's, with the pass and layer where two programs part."""
    pair, program = symptom.pair, symptom.program
    if best.shown_at and best.shown_at.step in (pair.a.step, pair.b.step):
        return best.shown_at
    if program is None or program.change is None or program.call is not pair:
        return pair.a
    equation = program.change.shown
    if equation.phase not in list(Phase):
        return pair.a
    return replace(pair.a, site=pair.a.site._replace(phase=Phase(equation.phase), module=equation.module))


def gap_to_json(tensor: str, gap: Gap) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(gap).items() if name not in ("distance", "norm", "gated")}
    return {"tensor": tensor, "relative_error": gap.relative, **fields, "not_finite": gap.not_finite or None}

"""Puts a decision into words, as a finding."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from bisect_repro.comparison.measure import Gap
from bisect_repro.comparison.ports import name_of
from bisect_repro.comparison.statements.changes import how_it_differs
from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.diagnosis import statement_words, wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.decide import Decision
from bisect_repro.diagnosis.evidence.kernels import are_opened, first_differing_kernel
from bisect_repro.diagnosis.evidence.libraries import in_library
from bisect_repro.diagnosis.evidence.programs import differs_only_when_compiled, enclosing_call
from bisect_repro.diagnosis.evidence.samples import in_loader
from bisect_repro.diagnosis.evidence.settings import device_of
from bisect_repro.diagnosis.evidence.size import nearest_measurement
from bisect_repro.diagnosis.evidence.through_python import origin_of, where_python_decides
from bisect_repro.diagnosis.excess_openings import amplifier_of, how_it_grew, how_it_jumps, how_large
from bisect_repro.diagnosis.findings import Finding, OutputJson, StatementJson, frames_to_json
from bisect_repro.diagnosis.hypothesis import Confidence, Hypothesis, Story, Support
from bisect_repro.diagnosis.symptom import AT_A_ROOT, BEYOND_THE_LIMIT, Shape, Symptom, Unlike
from bisect_repro.diagnosis.table import info_of
from bisect_repro.trace.events import Event, Kind, Phase, Tag

# For each way in which runs can be unlike: what was seen, and what --tolerant does about it.
_UNLIKE = {
    Unlike.PROGRAMS: (
        "The runs seem to be two programs for one model, with different layers, so their bits need not agree.",
        "pairs the layers by their weights and values",
    ),
    Unlike.BATCHES: (
        "The runs give the model the same rows in other batches, so their bits need not agree.",
        "compares the rows that they share",
    ),
}


def describe(case: Case) -> Finding:
    """Put the decision of a case into words. Its captures must be open."""
    symptom, decision, best = case.symptom, case.decision, case.best
    story = _story(case)
    site = _event_to_show(symptom, best).site
    began = origin_of(symptom)
    if began and best.origin and best.origin[0].source.lstrip().startswith(("import ", "from ")):
        best = replace(best, origin=(), arose_in=None)  # a library's import is no line that the user can mend
    only_fetched_there = began and began.query and all(map(began.ran.covers, best.origin[:1]))
    origin = began.stack if began and (only_fetched_there or not best.origin) else best.origin
    arose_here = origin == site.stack
    library = site.library
    if arose_here and best.arose_in:
        library = best.arose_in
    run = symptom.run(best.side)
    suspects = chain.from_iterable(each.suspects for each in (best, *decision.kin))
    remedies = chain.from_iterable(each.remedies for each in (best, *decision.kin, *decision.rivals))
    settings = chain.from_iterable(each.settings for each in (best, *decision.rivals))
    return Finding(
        cause=best.cause,
        confidence=decision.confidence,
        summary=story.summary,
        step=symptom.step,
        rank=symptom.rank,
        phase=str(Phase.DATA if site.kind is Kind.INPUT and not symptom.has_ops else site.phase),
        op=str(site.op),
        module=site.module,
        stack=site.stack,
        origin=() if arose_here else origin,
        statement=began and _statement_to_json(symptom, began),
        in_result=symptom.in_result,
        output=_output_to_json(symptom),
        library=in_library(run, library),
        origin_library=None if arose_here else in_library(run, best.arose_in),
        evidence=list(dict.fromkeys([*story.evidence, *case.remarks])),
        fix=list(story.fix),
        alternatives=decision.alternatives,
        subject=str(best.subject),
        difference=_difference(symptom),
        loss_step=case.loss_step,
        events=(symptom.pair.a.index, symptom.pair.b.index),
        suspects=list(dict.fromkeys(suspects)),
        remedies=tuple(dict.fromkeys(remedies)),
        settings=tuple(settings),
        changes=tuple(best.changes),
        same_inputs=symptom.shape is Shape.SAME_INPUTS,
        device=device_of(symptom.event),
        inside_one_op=symptom.shape is Shape.SAME_INPUTS and symptom.kind is Kind.OP,
        case=case,
    )


def case_of(finding: Finding) -> Case:
    assert finding.case is not None, "a finding keeps its case until it goes into a report"
    return finding.case


def revised(finding: Finding, case: Case) -> Finding:
    """A finding as it reads once evidence has been added to its case. It stays at the place where it was found."""
    return replace(describe(case), step=finding.step, events=finding.events, loss_step=finding.loss_step)


def _story(case: Case) -> Story:
    """The best hypothesis in words, with what the symptom adds to any."""
    symptom, excess = case.symptom, case.symptom.excess
    story = case.best.facts.tell(symptom)
    if symptom.shape in BEYOND_THE_LIMIT:
        return story
    if excess and excess.drift.is_jump:
        return story._replace(evidence=[*how_it_jumps(excess), *story.evidence])
    story = _with_statements(case, story)
    if symptom.shape in AT_A_ROOT:
        story = story._replace(evidence=[*story.evidence, *_further_evidence(case)])
    if excess:
        summary = f"{story.summary}, and {amplifier_of(excess.drift)} amplifies the difference"
        return Story(summary, [*story.evidence, *how_large(excess), *how_it_grew(excess.drift)], story.fix)
    if symptom.unlike:
        return _advising_tolerance(symptom, symptom.unlike, story)
    return story


def _with_statements(case: Case, story: Story) -> Story:
    """Add what the user's statements show or, if they were not recorded and would help, the advice to record them."""
    symptom = case.symptom
    if origin := origin_of(symptom):
        return story._replace(evidence=[*story.evidence, *statement_words.about(symptom.run(), origin)])
    is_open = case.decision.confidence is Confidence.POSSIBLE or case.best.support is Support.BARE
    can_help = any(where_python_decides(symptom)) and symptom.runs.trail is None and symptom.run().from_start
    can_help &= symptom.run().is_of_python
    if is_open and can_help and symptom.same_command and not (symptom.unlike or symptom.arguments):
        return story._replace(fix=[*story.fix, statement_words.RECORD_THEM])
    return story


def _statement_to_json(symptom: Symptom, origin: Origin) -> StatementJson:
    value, callees = origin.value, origin.ran.statement.callees
    return StatementJson(
        stack=frames_to_json(origin.stack),
        variable=value and value.name,
        differs=value and how_it_differs(value).name.lower().replace("_", " "),
        libraries=list(dict.fromkeys(statement_words.release_of(symptom.run(), callee) for callee in callees)),
    )


def _advising_tolerance(symptom: Symptom, unlike: Unlike, story: Story) -> Story:
    seen, does = _UNLIKE[unlike]
    command = shlex.join(["bisect-repro", "compare", *(str(symptom.run(side).path) for side in "AB"), "--tolerant"])
    return Story(story.summary, [seen, *story.evidence], [f"Run `{command}`, which {does}.", *story.fix])


def _difference(symptom: Symptom) -> dict[str, Any] | None:
    """The size of the error: where it is beyond the limit, or else at the nearest tensor that can be measured."""
    excess = symptom.excess
    if symptom.output:
        return None
    if excess and (excess.drift.is_jump or symptom.shape in BEYOND_THE_LIMIT):
        pair, operands, gap = excess.measured.pair, excess.measured.operands, excess.measured.gap
    elif nearest := nearest_measurement(symptom.runs, symptom.scan, symptom.root):
        pair, operands, gap = nearest
    else:
        return None
    return _gap_to_json(wording.tensor(pair, operands), gap) if gap else None


def _further_evidence(case: Case) -> list[str]:
    """What any finding at a root may add to the story of its own cause."""
    symptom, decision = case.symptom, case.decision
    evidence = [*_rival_evidence(symptom, decision), *_changed_line(symptom), *_whereabouts(symptom)]
    if inside := in_loader(symptom):
        evidence += inside.sentences()
    if measured := nearest_measurement(symptom.runs, symptom.scan, symptom.root):
        tensor = wording.tensor(measured.pair, measured.operands)
        evidence.append(wording.sentence(f"in {tensor}, {wording.size(measured.gap)}"))
    if case.best.support < Support.CONSISTENT:
        evidence += _why_not_rounding(symptom, decision.too_small)
    if case.loss_step is not None:
        evidence.append(f"The loss first differs at step {case.loss_step}.")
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
    if symptom.has_tag(Tag.COMPILED) and symptom.kind is Kind.CALL:
        return wording.about_kernel(symptom.event)
    if are_opened(symptom.pair) and symptom.shape is Shape.SAME_INPUTS:
        kernel = first_differing_kernel(symptom.runs, symptom.pair)
        outside = "So it begins in unrecorded code at a graph break, or in a tensor that is no argument."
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
    if symptom.output:
        return pair.a
    if best.shown_at and best.shown_at.step in (pair.a.step, pair.b.step):
        return best.shown_at
    if symptom.port and symptom.kind is Kind.RECORD:  # its name is what pairs it with a layer
        return replace(pair.a, site=pair.a.site._replace(module=name_of(pair.a.site)))
    if program is None or program.change is None or program.call is not pair:
        return pair.a
    equation = program.change.shown
    if equation.phase not in list(Phase):
        return pair.a
    return replace(pair.a, site=pair.a.site._replace(phase=Phase(equation.phase), module=equation.module))


def _output_to_json(symptom: Symptom) -> OutputJson | None:
    output = symptom.output
    if output is None:
        return None
    return OutputJson(file=output.file or None, part=output.part, a=output.a, b=output.b)


def _gap_to_json(tensor: str, gap: Gap) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(gap).items() if name not in ("distance", "norm", "gated")}
    return {"tensor": tensor, "relative_error": gap.relative, **fields, "not_finite": gap.not_finite or None}

"""Reads a comparison of the same rows in other batches."""

from dataclasses import replace
from typing import NamedTuple

from bisect_repro.analysis import missing
from bisect_repro.analysis.slow_growth import blame_hyperparameters
from bisect_repro.comparison.batches import BatchRuns
from bisect_repro.comparison.regions import work_behind
from bisect_repro.comparison.tolerance import Drift, Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import describe_measurement
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Story
from bisect_repro.trace.events import Holds, Kind, Look, Missing, Role


class Reading(NamedTuple):
    cause: Cause
    story: Story
    alternatives: tuple[Cause, ...] = ()


def finding_in_batches(runs: BatchRuns, drift: Drift) -> Finding | None:
    beyond = drift.first_too_large
    if beyond is None:
        return None
    cause, story, alternatives = _read(runs, drift, beyond)
    size = wording.size(beyond.gap) if beyond.gap else "the shapes or whole numbers differ"
    evidence = [
        _what_is_shared(runs, beyond.pair.a.step),
        wording.sentence(f"in {wording.tensor(beyond.pair, beyond.operands)}, {size}"),
        wording.against_limit(beyond.limit, drift.error_before),
        *story.evidence,
    ]
    finding = describe_measurement(runs, beyond, cause, story._replace(evidence=evidence))
    if beyond.operands.a.slot.holds is Holds.GRADIENT:
        losses = list(runs.b.events(beyond.pair.b.step, Kind.LOSS))
        finding = replace(finding, origin=losses[0].site.stack if losses else ())
    if cause is Cause.KERNEL_CHOICE:
        return blame_hyperparameters(runs, beyond, finding)
    return replace(finding, alternatives=list(alternatives))


def _read(runs: BatchRuns, drift: Drift, beyond: Measurement) -> Reading:
    pair, step = beyond.pair, beyond.pair.a.step
    if pair.a.site.op == Look.MODEL and step == runs.steps[0]:
        fix = "Give both runs the same weights: seed them alike, or load one checkpoint."
        return Reading(Cause.UNEXPLAINED, Story("the runs begin with different weights", [], [fix]), (Cause.RNG,))
    if any(unshared <= step for unshared in runs.unshared_steps) and runs.trains:
        unshared = f"In step {min(runs.unshared_steps)}, one run has rows that the other lacks."
        return Reading(
            Cause.DATA, Story("the runs train on different rows", [unshared], ["Give each step the same rows."])
        )
    if not drift.is_jump:
        summary = "the error grows slowly, as when training amplifies the rounding of other batches"
        story = Story(summary, [wording.NO_JUMP], ["Compare fewer steps, or in float64."])
        return Reading(Cause.KERNEL_CHOICE, story)
    if pair.kind is Kind.LAYER:
        return _layer_depends_on_batch(runs, beyond)
    if beyond.operands.a.slot.holds is Holds.GRADIENT:
        fix = (
            "Weigh every row or token alike in both runs: sum the losses of each part, "
            "and divide by the count in the whole batch, not in the part."
        )
        evidence = ["The model's outputs agree, so the runs differ in the loss, or in what is done to the gradients."]
        return Reading(Cause.CONFIG, Story("the parts' gradients do not add up to the batch's", evidence, [fix]))
    fix = f"Compare how each run computes {wording.tensor(pair, beyond.operands)}."
    return Reading(Cause.UNEXPLAINED, Story("the error jumps here", [], [fix]))


def _layer_depends_on_batch(runs: BatchRuns, beyond: Measurement) -> Reading:
    layer = beyond.pair.a
    earlier = [each for each in runs.a.events(layer.step, Kind.LAYER) if each.index < layer.index]
    work = work_behind(runs.a, beyond.operands.a.source, earlier)
    if draw := next((op for op in work if op.of_role(Role.GENERATOR)), None):
        evidence = f"{wording.op_at(draw.site.op, draw.site.stack)} gives a row other numbers in another batch."
        story = Story("random numbers depend on the batch", [evidence], ["Compare in eval mode, or with no dropout."])
        return Reading(Cause.RNG, story)
    fix = (
        f"See what reaches {wording.layer(layer.site.module)} from other rows or from the padding: "
        "positions that count the padding, a missing mask, or statistics over the batch."
    )
    summary = f"{wording.layer(layer.site.module)} is the first to depend on the rest of the batch or on its padding"
    return Reading(Cause.DATA, Story(summary, _unmasked(runs, layer.step), [fix]), (Cause.CONFIG,))


def _unmasked(runs: BatchRuns, step: int) -> list[str]:
    overlap = runs.overlap(step if runs.trains else None)
    for sharing in overlap.sharings if overlap else ():
        for side, call, row in zip("AB", sharing.calls, sharing.rows[0], strict=True):
            if call.real is None and row.positions is not None:
                return [f"Run {side} gives the model padding, and no mask among its arguments."]
    return []


def _what_is_shared(runs: BatchRuns, step: int) -> str:
    overlap = runs.overlap(step if runs.trains else None)
    if overlap is None or not overlap.sharings:
        return "The runs put their rows into other batches."
    shapes = wording.both(*(str(list(call.data.shape)) for call in overlap.sharings[0].calls))
    rows = wording.count(overlap.shared, "row")
    return f"The model's input has the shape {shapes}. The comparison covers the {rows} in both, less any padding."


def notes_on_batches(runs: BatchRuns, drift: Drift) -> list[str]:
    notes = [] if drift.first_too_large else [_what_is_shared(runs, runs.steps[0])]
    if first := drift.first_difference:
        where = wording.tensor(first.pair, first.operands)
        notes += [] if first.too_large else [f"The first difference is in {where}, and is only rounding."]
    elif drift.layers:
        notes.append("They agree bit for bit.")
    if runs.left_out:
        names = wording.listing(sorted(runs.left_out))
        notes.append(f"The shared rows of {names} were not compared: their values were not kept, or have other axes.")
    return notes


def rows_not_compared(runs: BatchRuns) -> list[missing.Entry]:
    if runs.uncompared_outputs:
        text = (
            "The shared rows could not be found in the model's output, or its values were not kept. "
            "Capture both runs with a larger --budget, or with --steps."
        )
        return [missing.entry(Missing.ROWS, text)]
    if runs.has_lone_gradients:
        return [missing.entry(Missing.ROWS, "One run's gradients also come from rows that the other lacks.")]
    if runs.unshared_steps:
        return [missing.entry(Missing.ROWS, "After the first batch, each run has rows that the other lacks.")]
    return []

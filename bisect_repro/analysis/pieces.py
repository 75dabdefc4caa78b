"""What was and was not compared, between runs that cut one computation differently."""

import math
from collections.abc import Iterator

import numpy as np

from bisect_repro.analysis import missing
from bisect_repro.analysis.fields import NotCompared, TokenGap
from bisect_repro.comparison.pieces.coverage import Coverage
from bisect_repro.comparison.pieces.named import NamedRuns
from bisect_repro.comparison.pieces.runs import OwnCalls, PieceRuns
from bisect_repro.comparison.pieces.tokens import first_parting, scores_among, token_gaps
from bisect_repro.comparison.tolerance import Drift
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.excess_openings import what_is_shared
from bisect_repro.trace.events import Look, Missing

_MOST_TOKENS = 4096  # in a report. Those that are furthest apart are kept
_OWN_ROWS = "Each run gives the model rows that the other lacks, so its outputs for those could not be compared."


def notes_on_pieces(runs: PieceRuns, drift: Drift) -> list[str]:
    if isinstance(runs, NamedRuns):
        last = wording.listing(runs.only_the_last)
        fewer = [f"The runs have {last} a different number of times, so the last of each was compared."] if last else []
        return ["Only what --only names was compared.", *fewer]
    notes = [] if drift.first_too_large else [what_is_shared(runs, _telling_step(runs, drift))]
    first = drift.first_difference
    if first and not first.too_large:
        notes.append(f"The first difference is in {wording.tensor(first.pair, first.operands)}, and is only rounding.")
    elif first is None and drift.layers:
        notes.append("They agree bit for bit.")
    left_out = runs.coverage[_telling_step(runs, drift)].layers_left_out - {""}
    if names := wording.listing(sorted(left_out)):
        notes.append(f"The outputs of {names} could not be compared: their values were not kept, or have other axes.")
    for side in "AB":
        if rows := sum(each.left_over.get(side, 0) for each in runs.coverage.values()):
            notes.append(f"The outputs for {wording.count(rows, 'row')} that only run {side} has were not compared.")
    return notes


def pieces_not_compared(runs: PieceRuns) -> list[NotCompared]:
    texts = _why_not_named(runs) if isinstance(runs, NamedRuns) else _why_not_whole(runs)
    entries = [missing.entry(Missing.ROWS, text) for text in texts][:1]
    return list(_other_tokens(runs)) or entries


def ranks_cut_short(runs: PieceRuns) -> list[NotCompared]:
    unfinished = [run for ranks in runs.ranks.values() for run in ranks[1:] if not run.finished]
    return [
        missing.entry(Missing.LAYOUT, f"{run.path} was cut short in step {run.last_step}.") for run in unfinished[:1]
    ]


def _why_not_named(runs: NamedRuns) -> Iterator[str]:
    if names := wording.listing(runs.not_compared):
        yield f"The shapes of {names} do not fit together, or their values were not kept."
    if runs.has_lone_predictions:
        yield _OWN_ROWS


def _why_not_whole(runs: PieceRuns) -> Iterator[str]:
    steps = list(runs.coverage.values())
    if isinstance(runs, OwnCalls):
        steps = [each for each in steps if each.sequences]
        if not steps:
            yield "The run makes no forward pass over tokens that it has generated in the same step."
    if (isinstance(runs, OwnCalls) or not runs.trains) and not all(each.has_outputs for each in steps):
        yield (
            "The shared rows could not be found in the model's output, or its values were not kept. "
            "Capture both runs with a larger --budget, or with --steps."
        )
    if any(each.has_lone_gradients for each in steps):
        yield "One run's gradients also come from rows that the other lacks."
    if isinstance(runs, OwnCalls):
        if not all(each.covers_one_run for each in steps):
            yield "The generation and the forward pass each have sequences that the other lacks."
    elif any(each.has_lone_predictions if runs.trains else not each.covers_one_run for each in steps):
        yield _OWN_ROWS
    if names := wording.listing(sorted(_never_vouched_for(steps))):
        yield f"The pieces of {names} could not be put together, or only one run has them."


def _never_vouched_for(steps: list[Coverage]) -> set[str]:
    """Results that went uncompared. A weight's last value stands for the steps in which its gradient did."""
    compared = set().union(*(each.compared for each in steps))
    lacking = set().union(*(each.not_compared for each in steps))
    lacking |= {key for each in steps for key in each.only_in_one if key[0] == Look.GRADIENTS and key not in compared}
    vouched_for = {name for look, name in compared if look == Look.FINAL and (Look.GRADIENTS, name) in compared}
    vouched_for |= {name for look, name in compared - lacking if look == Look.GRADIENTS}
    return {name for look, name in lacking if look != Look.MODEL and name not in vouched_for}


def _other_tokens(runs: PieceRuns) -> Iterator[NotCompared]:
    for number in [step for step, each in runs.coverage.items() if each.part_ways][:1]:
        step = runs.step(number)
        assert step.overlap is not None
        parting = first_parting(step.overlap, scores_among(step.overlap, step.layers.tensors))
        if parting is None:
            return
        where = f"The runs have another token at position {parting.position} of sequence {parting.sequence}"
        why = "They sample it differently, or one changes the tokens before it scores them."
        if parting.margin is not None:
            why = f"It is a near-tie, and no fault: run A's two best scores are only {parting.margin:.1e} apart."
        text = f"{where}, though their scores agree up to there. {why} What follows cannot be compared."
        yield missing.entry(Missing.TOKENS if parting.margin is None else Missing.TIE, text)


def _telling_step(runs: PieceRuns, drift: Drift) -> int:
    if drift.first_too_large:
        return drift.first_too_large.pair.a.step
    return next((step for step, each in runs.coverage.items() if each.sequences), runs.steps[0])


def tokens_to_json(runs: PieceRuns, drift: Drift) -> list[TokenGap]:
    """For the step of the finding, or else the first with shared tokens. The tokens themselves are left out."""
    if runs.trains and not isinstance(runs, OwnCalls):
        return []
    step = runs.step(_telling_step(runs, drift))
    scores = scores_among(step.overlap, step.layers.tensors) if step.overlap else []
    if not (step.overlap and scores):
        return []
    found = token_gaps(step.overlap, scores)
    kept = np.sort(np.argsort(-found.errors, kind="stable")[:_MOST_TOKENS])
    return [
        TokenGap(sequence=sequence, position=position, error=_if_finite(error), gap=_if_finite(gap))
        for sequence, position, error, gap in zip(*(column[kept].tolist() for column in found), strict=True)
    ]


def _if_finite(number: float) -> float | None:
    return number if math.isfinite(number) else None

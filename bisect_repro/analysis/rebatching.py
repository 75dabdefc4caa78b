"""What was and was not compared, between runs that put the same rows into other batches."""

from bisect_repro.analysis import missing
from bisect_repro.analysis.fields import NotCompared
from bisect_repro.comparison.batches import BatchRuns
from bisect_repro.comparison.tolerance import Drift
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.excess_openings import what_is_shared
from bisect_repro.trace.events import Missing


def notes_on_batches(runs: BatchRuns, drift: Drift) -> list[str]:
    notes = []
    if not drift.first_too_large:
        notes.append(what_is_shared(runs, runs.steps[0]))
    first = drift.first_difference
    if first and not first.too_large:
        where = wording.tensor(first.pair, first.operands)
        notes.append(f"The first difference is in {where}, and is only rounding.")
    elif first is None and drift.layers:
        notes.append("They agree bit for bit.")
    if runs.left_out:
        names = wording.listing(sorted(runs.left_out))
        notes.append(f"The shared rows of {names} were not compared: their values were not kept, or have other axes.")
    return notes


def rows_not_compared(runs: BatchRuns) -> list[NotCompared]:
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

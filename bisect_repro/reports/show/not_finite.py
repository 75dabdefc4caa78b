"""Where the NaN or the infinity in a run's results first shows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bisect_repro.diagnosis import wording
from bisect_repro.reports.events import event_to_json
from bisect_repro.trace.events import Event, Kind, Look, Role
from bisect_repro.trace.reader import Reader

_KEEP_VALUES = (Kind.INPUT, Kind.LAYER, Kind.GRADIENT, Kind.LOSS, Kind.RECORD, Kind.STATE)


def first_not_finite(run: Reader) -> dict[str, Any] | None:
    """The search starts from a result, since a mask holds infinities that do no harm."""
    result = None if run.mask else next((each for each in _results(run) if _is_not_finite(run, each)), None)
    if result is None:
        return None
    # A gradient spoils the step after its own. What was not finite before that has spoilt nothing.
    harmless = {event.site for event in _not_finite_in(run, result.step - 2)}
    suspects = (event for step in (result.step - 1, result.step) for event in _not_finite_in(run, step))
    first = next((event for event in suspects if event.site not in harmless), result)
    what = "The loss" if result.site.kind is Kind.LOSS else "A result"
    where = f"{wording.work(first)} at {wording.line(first.site.stack)}"
    text = f"{what} has a NaN or an infinity at step {result.step}. It first shows in step {first.step}, in {where}."
    return {"text": text, "step": first.step, **event_to_json(first)}


def _results(run: Reader) -> Iterator[Event]:
    """The model's outputs count only where there is no loss, which may mask them."""
    kinds = (Kind.LOSS if run.sites_of(Kind.LOSS).any() else Kind.LAYER, Kind.RECORD, Kind.STATE)
    for event in (event for step in run.steps for event in run.events(step, *kinds)):
        is_inner = event.site.kind is Kind.LAYER and bool(event.site.module)
        if not is_inner and (event.site.kind is not Kind.STATE or event.site.op == Look.FINAL):
            yield event


def _not_finite_in(run: Reader, step: int) -> Iterator[Event]:
    return (event for event in run.events(step, *_KEEP_VALUES) if _is_not_finite(run, event))


def _is_not_finite(run: Reader, event: Event) -> bool:
    sketches = (run.sketch(operand) for operand in event.of_role(Role.OUTPUT) if "float" in operand.slot.dtype)
    return any(sketch is not None and not np.isfinite(sketch).all() for sketch in sketches)

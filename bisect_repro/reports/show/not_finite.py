"""Where the NaN or the infinity in a run's results was made."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bisect_repro.diagnosis import wording
from bisect_repro.reports.events import event_to_json
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Look, Operand, Phase, Role, Site, Tag
from bisect_repro.trace.notes import MadeNotFinite
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.sketch import MEASURED_EVERY

_KEEP_VALUES = (Kind.INPUT, Kind.LAYER, Kind.GRADIENT, Kind.LOSS, Kind.RECORD, Kind.STATE)


def first_not_finite(run: Reader) -> dict[str, Any] | None:
    """The search starts from a result, since a mask holds infinities that do no harm."""
    result = None if run.mask else next((each for each in _results(run) if _is_not_finite(run, each)), None)
    if result is None:
        return None
    # A gradient spoils the step after its own. What was not finite before that has spoilt nothing.
    harmless = _last_seen_not_finite(run, result.step - 2)
    suspects = (event for step in (result.step - 1, result.step) for event in _not_finite_in(run, step))
    first = next((event for event in suspects if _place_of(event) not in harmless), result)
    what = "The loss" if result.site.kind is Kind.LOSS else "A result"
    made_by, how = _maker(run, first)
    text = f"{what} has a NaN or an infinity at step {result.step}. {how}"
    return {"text": text, "step": made_by.step, **event_to_json(made_by)}


def _last_seen_not_finite(run: Reader, last_step: int) -> set[Site]:
    """The places that were not finite when they were last measured, up to a step."""
    places: set[Site] = set()
    for step in range(last_step - MEASURED_EVERY + 1, last_step + 1):
        places -= {_place_of(event) for event in run.events(step, *_KEEP_VALUES) if not _is_unmeasured(run, event)}
        places |= set(map(_place_of, _not_finite_in(run, step)))
    return places


def _place_of(event: Event) -> Site:
    """Its site, whatever the size of the batch."""
    return event.site._replace(slots=())


def _maker(run: Reader, first: Event) -> tuple[Event, str]:
    """The op that has made it or, if that is not known, the first tensor that shows it. With a sentence for either."""
    ops = _ops_behind(run, first)
    are_nan = {note.event: note.is_nan for note in run.noted.of(MadeNotFinite)}
    if makers := [op for op in ops if op.index in are_nan]:
        made = "a NaN" if are_nan[makers[0].index] else "an infinity"
        text = f"The first op to make {made} is {_placed(makers[0])}, in step {makers[0].step}."
        turning = next((op for op in makers if are_nan[op.index]), makers[0])
        return makers[0], text if turning is makers[0] else f"{text} {_placed(turning)} turns it into a NaN."
    shown = f"It first shows in step {first.step}, in {_placed(first)}{_what_may_hide_it(run, first)}."
    in_the_pass = (op for op in ops if (op.step, op.site.phase) == (first.step, first.site.phase))
    suspects = [op for op in in_the_pass if Tag.VIEW not in op.site.tags]
    if not suspects:
        return first, shown
    names = wording.listing((wording.op_at(op.site.op, op.site.stack) for op in suspects), 6)
    which = "what that reads" if len(suspects) == 1 else "what those read"
    return suspects[0] if len(suspects) == 1 else first, f"{shown} It comes from {names}, or was in {which}."


def _what_may_hide_it(run: Reader, first: Event) -> str:
    inner = run.events(first.step, Kind.LAYER, Kind.GRADIENT)
    if not any(event.index < first.index and _is_unmeasured(run, event) for event in inner):
        return ""
    return f" (the layers before it were not measured: record with --steps {first.step}:{first.step + 1} to see them)"


def _placed(event: Event) -> str:
    site = event.site
    if site.kind is not Kind.OP:
        return f"{wording.work(event)} at {wording.line(site.stack)}"
    layer = f" of {wording.layer(site.module)}" if site.module else ""
    backward = f" (in the backward pass{layer})" if site.phase is Phase.BACKWARD else layer
    return wording.op_at(site.op, site.stack) + backward


def _ops_behind(run: Reader, look: Event) -> list[Event]:
    """Those of its step and the one before that lead to what is not finite in it, back to tensors that are."""
    looks = [event for step in (look.step - 1, look.step) for event in run.events(step, *_KEEP_VALUES)]
    outputs = [(output, _is_finite(run, output)) for event in looks for output in event.of_role(Role.OUTPUT)]
    seen = {NO_EVENT} | {output.source for output, is_finite in outputs if is_finite}
    waiting = [output.source for output, is_finite in outputs if is_finite is False and output.event == look.index]
    ops = []
    while waiting:
        index = waiting.pop()
        if index not in seen and (op := run.event(index)).step >= look.step - 1:
            ops += [op] if op.site.kind is Kind.OP else []
            waiting += [read.source for read in op.of_role(Role.INPUT)]
        seen.add(index)
    return sorted(ops, key=lambda op: op.index)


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
    return any(_is_finite(run, output) is False for output in event.of_role(Role.OUTPUT))


def _is_unmeasured(run: Reader, event: Event) -> bool:
    floats = [output for output in event.of_role(Role.OUTPUT) if "float" in output.slot.dtype]
    return bool(floats) and all(run.sketch(output) is None for output in floats)


def _is_finite(run: Reader, tensor: Operand) -> bool | None:
    """None if nothing of its values was kept."""
    sketch = run.sketch(tensor) if "float" in tensor.slot.dtype else None
    return None if sketch is None else bool(np.isfinite(sketch).all())

"""Questions about an error between runs that put the same rows into other batches."""

from bisect_repro.comparison.regions import work_behind
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Event, Holds, Kind, Role, Stack


def is_gradient_of_batch(symptom: Symptom) -> bool:
    if symptom.rebatched is None or symptom.operands is None:
        return False
    return symptom.operands.a.slot.holds is Holds.GRADIENT


def line_of_backward_pass(symptom: Symptom) -> Stack:
    """Where run B begins its backward pass, if the error is in a gradient of rebatched runs."""
    if not is_gradient_of_batch(symptom):
        return ()
    loss = next(symptom.run("B").events(symptom.event_in("B").step, Kind.LOSS), None)
    return loss.site.stack if loss else ()


def draw_in_layer(symptom: Symptom) -> Event | None:
    """An op that draws, in the work of the layer whose output is beyond the limit."""
    if symptom.kind is not Kind.LAYER or symptom.operands is None:
        return None
    layers = symptom.run().events(symptom.step, Kind.LAYER)
    earlier = [layer for layer in layers if layer.index < symptom.event.index]
    work = work_behind(symptom.run(), symptom.operands.a.source, earlier)
    return next((op for op in work if op.of_role(Role.GENERATOR)), None)


def run_with_unmasked_padding(symptom: Symptom) -> str | None:
    """The letter of a run that gives the model padding, and no mask."""
    runs = symptom.rebatched
    overlap = runs.overlap(symptom.step if runs.trains else None) if runs else None
    if overlap is None:
        return None
    for sharing in overlap.sharings:
        for side, call, row in zip("AB", sharing.calls, sharing.rows[0], strict=True):
            if call.real is None and row.positions is not None:
                return side
    return None

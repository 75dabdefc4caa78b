"""Draws that should not be made at all. A seed would make the runs agree, and leave their result wrong."""

from bisect_repro.comparison.rows import Pattern
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Kind, Phase, Role
from bisect_repro.trace.notes import Restoration
from bisect_repro.trace.reader import Reader


def only_predicts(run: Reader) -> bool:
    """Whether a run went to its end, called a model and trained none."""
    has_updated = run.counts_updates and run.last_step > 0  # a saved model may bring an optimizer that never runs
    trains = has_updated or any(site.kind is Kind.LOSS or site.phase is Phase.FIT for site in run.sites)
    calls_a_model = run.sites_of(Kind.INPUT, Kind.LAYER).any() or any(site.phase is Phase.USE for site in run.sites)
    return run.status == "complete" and bool(calls_a_model) and not trains


def is_dropout_in_prediction(symptom: Symptom) -> bool:
    site = symptom.event.site
    lines = [frame.source for frame in (site.library, *site.stack[:1]) if frame]  # attention takes it as an argument
    is_dropout = "dropout" in " ".join([site.op, site.via, *lines]).lower() and site.model is not None
    return symptom.shape is Shape.OTHER_DRAW and is_dropout and only_predicts(symptom.run())


def load_that_left_the_draw(symptom: Symptom) -> Restoration | None:
    """The load that was meant to replace the weight which the symptom initialises, and did not.

    A training that starts a new head from random weights means to. It then has no use for the checkpoint's own head,
    and that has another shape.
    """
    if symptom.shape is not Shape.OTHER_DRAW or symptom.phase is not Phase.SETUP:
        return None
    drawn = {output.slot.shape for output in symptom.event.of_role(Role.OUTPUT)}
    for load in symptom.noted.restorations:
        if not drawn.isdisjoint(load.missing.values()) and (was_only_renamed(load) or only_predicts(symptom.run())):
            return load
    return None


def was_only_renamed(load: Restoration) -> bool:
    return bool(load.missing) and sorted(load.missing.values()) == sorted(load.unexpected.values())


def is_shuffled_for_prediction(symptom: Symptom) -> bool:
    if symptom.shape is not Shape.FROM_OUTSIDE or not only_predicts(symptom.run()):
        return False
    return data_changes.change_of(symptom).pattern in (Pattern.REORDERED, Pattern.MOVED)


def should_not_draw(symptom: Symptom) -> bool:
    return is_dropout_in_prediction(symptom) or load_that_left_the_draw(symptom) is not None

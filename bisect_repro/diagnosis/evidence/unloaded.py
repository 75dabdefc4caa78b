"""Weights that a load was meant to fill, and that keep their first values."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis.evidence.needless import load_that_left_the_draw, only_predicts, was_only_renamed
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import NO_EVENT, Holds, Look, Operand, Role, Stack, Tag, bare_path
from bisect_repro.trace.notes import Restoration
from bisect_repro.trace.reader import Reader


class Unloaded(NamedTuple):
    missing: list[str]
    unexpected: list[str]  # what the checkpoint has, and the model has no place for
    stack: Stack
    is_lenient: bool  # the load itself said so, and was told not to mind


def unloaded_weights(symptom: Symptom) -> Unloaded | None:
    load = load_that_left_the_draw(symptom) or next(_lenient_loads_of_one_run(symptom), None)
    if load:
        return Unloaded(list(load.missing), list(load.unexpected), load.stack, is_lenient=True)
    return _still_as_initialised(symptom) if symptom.just_resumed else None


def _lenient_loads_of_one_run(symptom: Symptom) -> Iterator[Restoration]:
    for side in "AB":
        run, others = symptom.run(side), symptom.run(OTHER[side]).noted.restorations
        for load in run.noted.restorations:
            is_its_own = bool(load.missing) and all(other.missing != load.missing for other in others)
            is_meant_to_fill = was_only_renamed(load) or only_predicts(run) or symptom.resumed == side
            if is_its_own and is_meant_to_fill and _is_never_filled(run, load):
                yield load


def _is_never_filled(run: Reader, load: Restoration) -> bool:
    """A checkpoint can be loaded in parts, each of which lacks the others' keys."""
    loads = [each for each in run.noted.restorations if each.act is load.act]
    return all(not each.missing.keys().isdisjoint(load.missing) for each in loads)


def _still_as_initialised(symptom: Symptom) -> Unloaded | None:
    """For a load that tells nothing, such as `from_pretrained`: the weights that differ, and that it never wrote."""
    side, look = symptom.resumed or "B", symptom.look(Look.MODEL)
    if look is None or not symptom.in_first_step or not (symptom.state and symptom.state.holds is Holds.PARAMETER):
        return None
    resumed, whole = symptom.run(side), symptom.run(OTHER[side])
    weights = [both for both in look.of_role(Role.OUTPUT) if both.a.slot.holds is Holds.PARAMETER]
    differing = [(both.a, both.b) if side == "B" else (both.b, both.a) for both in weights if both.differ]
    if len(differing) == len(weights) or not any(_was_drawn(resumed, got) for _, got in differing):
        return None
    missing = [bare_path(got.slot.name) or "" for _, got in differing]
    saves = whole.looks(abs(symptom.runs.offset), Look.SAVED)
    saved = {operand.digest: operand.slot.name for save in saves for operand in save.operands}
    names = [saved[wanted.digest] for wanted, _ in differing if wanted.digest in saved]
    unexpected = [name for name in names if not name.endswith(tuple(missing))]
    loads = resumed.noted.loads
    return Unloaded(missing, unexpected, loads[-1] if loads else (), is_lenient=False)


def _was_drawn(run: Reader, weight: Operand) -> bool:
    return weight.source != NO_EVENT and Tag.RANDOM in run.event(weight.source).site.tags

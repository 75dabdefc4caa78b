"""What became of one tensor on its way through a checkpoint, from the run that saved it to the one that resumed."""

from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.diagnosis.evidence.restoring import last_act
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.arrays import is_inexact, numpy_dtype
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Operand, Role, Slot, Stack
from bisect_repro.trace.notes import Act
from bisect_repro.trace.reader import Reader

LOADED_BY = {Holds.OPTIMIZER: Act.OPTIMIZER_LOADED, Holds.PARAMETER: Act.MODEL_LOADED, Holds.BUFFER: Act.MODEL_LOADED}


class Fate(Enum):
    NEVER_SAVED = auto()
    NEVER_LOADED = auto()
    OVERWRITTEN = auto()
    NARROWED = auto()


class Loss(NamedTuple):
    fate: Fate
    at: Stack  # the line that saves, overwrites or converts
    dtypes: tuple[str, str] = ("", "")  # its own, and the narrower one


def how_it_was_lost(symptom: Symptom, state: NamedState) -> Loss | None:
    """Find where state went missing between a run and its resumed copy. None if the recordings do not show."""
    if symptom.resumed is None or state.holds is Holds.SCALER:  # whose state is saved as plain numbers
        return None
    runs, step = symptom.runs, abs(symptom.runs.offset)
    original, resumed = runs.side(OTHER[symptom.resumed]), runs.side(symptom.resumed)
    wanted, got = _held(original, step, state), _held(resumed, 0, state)
    if wanted is None or (got and got.digest == wanted.digest):
        return None
    load = last_act(symptom, LOADED_BY[state.holds]) if state.holds in LOADED_BY else None
    if got and _is_narrower(got.slot, wanted.slot):
        return Loss(Fate.NARROWED, load.stack if load else (), (wanted.slot.dtype, got.slot.dtype))
    if lost := _lost_after_reading(resumed, wanted, got):
        return lost
    return _lost_in_saving(original, step, wanted, is_loaded=load is not None and not runs.traced)


def _held(run: Reader, step: int, state: NamedState) -> Operand | None:
    """The tensor as it goes into a step."""
    for look in run.events(step, Kind.STATE):
        if look.site.op not in (Look.MODEL, Look.OPTIMIZER):
            continue
        for operand in look.of_role(Role.OUTPUT):
            if (operand.slot.name, operand.slot.holds) == state:
                return operand
    return None


def _is_narrower(slot: Slot, than: Slot) -> bool:
    own, other = numpy_dtype(slot.dtype), numpy_dtype(than.dtype)
    if own is None or other is None or slot.shape != than.shape:
        return False
    return is_inexact(slot.dtype) and is_inexact(than.dtype) and own.itemsize < other.itemsize


def _lost_after_reading(resumed: Reader, wanted: Operand, got: Operand | None) -> Loss | None:
    """Whether the right values reached the resumed run, and it then converted or replaced them."""
    uses = [event for event in resumed.events(0, Kind.OP) if _has_digest(event, wanted.digest)]
    for use in uses:
        for result in use.of_role(Role.OUTPUT):
            if _is_narrower(result.slot, wanted.slot):
                return Loss(Fate.NARROWED, use.site.stack, (wanted.slot.dtype, result.slot.dtype))
    if not uses or got is None or got.source == NO_EVENT:
        return None
    writer = resumed.event(got.source)
    return Loss(Fate.OVERWRITTEN, writer.site.stack) if writer.index > uses[0].index else None


def _has_digest(event: Event, digest: int) -> bool:
    return any(operand.digest == digest for operand in event.operands)


def _lost_in_saving(original: Reader, step: int, wanted: Operand, *, is_loaded: bool) -> Loss | None:
    """Tell from the original run's saves whether state was never saved, saved too narrow, or never loaded.

    `is_loaded` says that the resumed run loads state of this sort, with no op recorded to show what.
    """
    saves = [event for event in original.events(step, Kind.STATE) if event.site.op == Look.SAVED]
    for save in saves:
        if _has_digest(save, wanted.digest):
            return None if is_loaded else Loss(Fate.NEVER_LOADED, save.site.stack)
    last_name = wanted.slot.name.rpartition(".")[2]
    for save in saves:
        for saved in save.of_role(Role.OUTPUT):
            if saved.slot.name.endswith(last_name) and _is_narrower(saved.slot, wanted.slot):
                return Loss(Fate.NARROWED, save.site.stack, (wanted.slot.dtype, saved.slot.dtype))
    return Loss(Fate.NEVER_SAVED, saves[-1].site.stack) if saves else None

"""What became of state on its way through a checkpoint, from the run that saved it to the one that resumed."""

from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.diagnosis.evidence.lost_pieces import Differing, around_the_checkpoint, last_name
from bisect_repro.diagnosis.evidence.restoring import last_act
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.arrays import is_inexact, numpy_dtype
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Operand, Role, Slot, Stack
from bisect_repro.trace.notes import Act, Overwritten
from bisect_repro.trace.reader import Reader

LOADED_BY = {Holds.OPTIMIZER: Act.OPTIMIZER_LOADED, Holds.PARAMETER: Act.MODEL_LOADED, Holds.BUFFER: Act.MODEL_LOADED}


class Fate(Enum):
    NEVER_SAVED = auto()
    NEVER_LOADED = auto()
    DROPPED = auto()  # it was read, and never put in its place
    OVERWRITTEN = auto()
    OF_ANOTHER_RANK = auto()
    NARROWED = auto()


class Loss(NamedTuple):
    fate: Fate
    at: Stack  # the line that saves, overwrites or converts
    dtypes: tuple[str, str] = ("", "")  # its own, and the narrower one
    held_in: str = ""  # where the resumed run has, or had, the right values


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
    if lost := _lost_after_reading(resumed, wanted, got) or _dropped(symptom, {wanted.digest}):
        return lost
    return _lost_in_saving(original, step, wanted, is_loaded=load is not None and not runs.traced)


def fate_of_piece(symptom: Symptom, piece: Differing) -> Loss | None:
    """None if the recordings do not show."""
    saved, side = around_the_checkpoint(symptom).saved, symptom.resumed or "B"
    whole, digests = symptom.run(OTHER[side]), set(piece.whole.digests)
    if saved is None or saved.saved_at is None:
        loads = symptom.run(side).noted.loads
        return Loss(Fate.OF_ANOTHER_RANK, loads[-1]) if whole.rank and loads else None
    at_save = next((held.shown for held in saved.pieces if held.path == piece.path), "")
    if lost := _dropped(symptom, digests) or overwritten(symptom, piece.name, at_save):
        return lost
    output = whole.output()
    if output is None or any(file.rest or file.problem for file in output.files):
        return None
    members = [member for file in output.files for member in file.members]
    if any(member.path.rpartition(".")[2] == piece.name or member.digest in digests for member in members):
        return Loss(Fate.NEVER_LOADED, saved.saved_at)
    numbers = (member.bounds[0] for member in members if member.size == 1 and member.bounds)
    has_its_number = any(f"{number:g}" == at_save for number in numbers)  # perhaps under another name
    has_unread_bytes = any(not (member.type or member.text is not None) for member in members)
    return None if has_its_number or has_unread_bytes else Loss(Fate.NEVER_SAVED, saved.saved_at)


def overwritten(symptom: Symptom, name: str, right: str) -> Loss | None:
    """Whether the resumed run loaded the right value into a number of this name, and changed it before any use."""
    for each in symptom.run(symptom.resumed or "B").noted.of(Overwritten):
        if each.loaded == right and last_name(each.path) == name and each.stack:
            return Loss(Fate.OVERWRITTEN, each.stack, held_in=each.path)
    return None


def _dropped(symptom: Symptom, digests: set[int]) -> Loss | None:
    """Whether the resumed run has the right tensors in some other variable."""
    for held in around_the_checkpoint(symptom).resumed.values():
        if held.last_used and digests and digests.issubset(held.digests):
            return Loss(Fate.DROPPED, held.last_used, held_in=held.path)
    return None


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
    if writer.index > uses[0].index:
        return Loss(Fate.OVERWRITTEN, writer.site.stack)
    loads = (use for use in uses if use.site.writes_in_place())
    return next((Loss(Fate.DROPPED, load.site.stack) for load in loads), None)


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

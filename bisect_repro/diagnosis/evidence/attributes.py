"""The plain attributes of a model that differ as a call begins, and the work that made them so."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Event, Kind
from bisect_repro.trace.notes import MOST_ATTRIBUTE_NOTES, AttributeChange, AttributesChanged, ChangedBy
from bisect_repro.trace.reader import Reader

History = dict[str, list[tuple[AttributesChanged, AttributeChange]]]  # by the attribute's path


class LeftBehind(NamedTuple):
    side: str  # the run that changed it
    change: AttributeChange
    by: ChangedBy
    call: Event | None  # that changed it, or before which other code did
    values: dict[str, str]  # in each run, as the call at the symptom begins


def call_around(run: Reader, index: int) -> Event | None:
    """The last model call that began no later than an event."""
    step = run.step_of(min(index, run.count - 1))
    calls = (call for each in (step - 1, step) if each in run.steps for call in run.events(each, Kind.INPUT))
    return next(reversed([call for call in calls if call.index <= index]), None)


def attributes_left_behind(symptom: Symptom) -> Iterator[LeftBehind]:
    """Those that differ because of something that only one run did."""
    histories = {side: _history(symptom, side) for side in "AB"}
    for side, history in histories.items():
        others = histories[OTHER[side]]
        if history is None or others is None:
            return
        for path, entries in history.items():
            theirs = others.get(path, [])
            values = {side: entries[-1][1].after, OTHER[side]: theirs[-1][1].after if theirs else entries[0][1].before}
            if values["A"] == values["B"]:
                continue
            for note, change in reversed(entries):
                call = _call_of(symptom.run(side), note)
                if _is_one_sided(symptom, side, note, call, len(entries) > len(theirs)):
                    yield LeftBehind(side, change, note.by, call, values)
                    break


def _history(symptom: Symptom, side: str) -> History | None:
    """The changes up to the symptom. None if they may not all have been noted."""
    event = symptom.writers.get(side) or symptom.event_in(side)
    model = symptom.event_in(side).site.model or event.site.model
    last = max(event.index, symptom.event_in(side).index) if symptom.event_in(side).site.model else event.index
    notes = symptom.run(side).noted.of(AttributesChanged)
    if len(notes) >= MOST_ATTRIBUTE_NOTES and notes[-1].event <= last:
        return None
    history: History = {}
    for note in notes:
        if note.model == model and note.event <= last:
            for change in note.changes:
                history.setdefault(change.path, []).append((note, change))
    return history


def _call_of(run: Reader, note: AttributesChanged) -> Event | None:
    """A call's own changes are noted after its events, and any others just before them."""
    if note.by is ChangedBy.CALL:
        return call_around(run, note.event - 1)
    later = run.events(run.step_of(min(note.event, run.count - 1)), Kind.INPUT)
    return next((call for call in later if call.index >= note.event), None)


def _is_one_sided(symptom: Symptom, side: str, note: AttributesChanged, call: Event | None, has_more: bool) -> bool:
    if call is not None and symptom.is_extra(side, call):
        return True
    return has_more and note.by is not ChangedBy.CALL

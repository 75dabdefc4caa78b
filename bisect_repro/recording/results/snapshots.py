"""Looks that are taken now and recorded later, when the tensors may be gone."""

from functools import partial

from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Holds
from bisect_repro.trace.fold import can_be_folded, stored_fold
from bisect_repro.trace.layout import Form
from bisect_repro.trace.sketch import sketch


def snapshot(recorder: Recorder, reading: Reading) -> Reading:
    """A reading that holds a sketch of its tensor, or its few values, and no reference to the tensor."""
    values = reading.array() if reading.array else None
    if values is None:
        return Reading(reading.slot, reading.digest, reading.source)
    (form,) = recorder.values.forms(values.nbytes, Keep.SKETCH)
    kept = {form: values.copy() if form is Form.FULL else sketch(values)}
    if (
        form is Form.SKETCH
        and reading.slot.holds in (Holds.PARAMETER, Holds.BUFFER, Holds.SAVED)
        and can_be_folded(reading.slot)
    ):
        kept[Form.FOLD] = stored_fold(values, reading.slot)
    return Reading(reading.slot, reading.digest, reading.source, keep=partial(_store, recorder, kept))


def _store(recorder: Recorder, kept: dict[Form, Array], event: int, position: int, _: Keep) -> None:
    for form, data in kept.items():
        recorder.writer.keep(event, position, form, data)

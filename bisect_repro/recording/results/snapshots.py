"""Looks that are taken now and recorded later, when the tensors may be gone."""

from functools import partial

from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.layout import Form
from bisect_repro.trace.sketch import sketch


def snapshot(recorder: Recorder, reading: Reading) -> Reading:
    """A reading that holds a sketch of its tensor, or its few values, and no reference to the tensor."""
    values = reading.array() if reading.array else None
    if values is None:
        return Reading(reading.slot, reading.digest, reading.source)
    (form,) = recorder.values.forms(values.nbytes, Keep.SKETCH)
    kept = values.copy() if form is Form.FULL else sketch(values)
    return Reading(reading.slot, reading.digest, reading.source, keep=partial(_store, recorder, form, kept))


def _store(recorder: Recorder, form: Form, kept: Array, event: int, position: int, _: Keep) -> None:
    recorder.writer.keep(event, position, form, kept)

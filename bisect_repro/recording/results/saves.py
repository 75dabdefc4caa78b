"""Records results that no model holds: what the script saves, and the copies of weights that it ends with."""

import io
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.containers import TensorFinder
from bisect_repro.recording.results.savers import Save
from bisect_repro.recording.results.snapshots import snapshot
from bisect_repro.trace.events import Holds, Kind, Look, Site
from bisect_repro.trace.generator_names import GENERATOR_STATES
from bisect_repro.trace.notes import SavedFile
from bisect_repro.trace.saved_names import digest_of_name
from bisect_repro.trace.times import Period, Quantity, quantity_of

_MAX_WAITING = 64


class _Waiting(NamedTuple):
    site: Site
    readings: list[Reading]


class Results:
    def __init__(self, recorder: Recorder, adapters: Sequence[object], on_own_thread: Callable[[], bool]) -> None:
        self.any_saved = False
        self._recorder = recorder
        self._started = time.time()
        self._adapters = adapters
        self._on_own_thread = on_own_thread
        self._from_other_threads: dict[object, _Waiting] = {}

    def saved(self, save: Save) -> None:
        """Record a save, even outside the chosen steps."""
        if not self._recorder.alive:
            return
        try:
            self._record_save(save)
        except Exception as error:
            self._recorder.fail(error)

    def _record_save(self, save: Save) -> None:
        recorder, finder = self._recorder, TensorFinder(self._adapters)
        tensors = [(path or "values", tensor) for path, tensor in finder.walk(save.value)]
        readings = [reading for reading in _read(finder, tensors, Holds.SAVED) if _is_result(reading, self._started)]
        if not readings:
            return
        self.any_saved = True
        stack = recorder.stacks.at(save.caller).frames
        site = Site(Kind.STATE, Look.SAVED, recorder.training.idle_phase, stack=stack, via=save.saver)
        file = _file_digest(save.file)
        if not self._on_own_thread():
            self._hold_back((stack, file), site, readings)
            return
        event = recorder.emit(site, readings, keep=Keep.SKETCH)
        recorder.note(SavedFile(event, file))

    def _hold_back(self, key: object, site: Site, readings: list[Reading]) -> None:
        """Another thread's save has no fixed place among the events, so the last to each file waits for the end."""
        recorder, waiting = self._recorder, self._from_other_threads
        snapshots = [snapshot(recorder, reading) for reading in readings]
        with recorder.lock:
            waiting.pop(key, None)
            waiting[key] = _Waiting(site, snapshots)
            if len(waiting) > _MAX_WAITING:
                del waiting[next(iter(waiting))]

    def finish(self, *, whole_script: bool) -> None:
        """Record what waited for the end. Only a recording of the whole script may claim its global variables."""
        recorder = self._recorder
        try:
            with recorder.lock:
                waiting = sorted(self._from_other_threads.values(), key=_order_without_timing)
            for site, readings in waiting:
                recorder.emit(site._replace(phase=recorder.training.idle_phase), readings, keep=Keep.SKETCH)
            if whole_script and recorder.weight_shapes.telling:
                self._record_global_copies()
        except Exception as error:
            recorder.fail(error)

    def _record_global_copies(self) -> None:
        """Look at each global variable that has a tensor for every weight of a model, as an average of them has."""
        recorder, shapes = self._recorder, self._recorder.weight_shapes
        variables = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
        readings = []
        for name in sorted(name for name in list(variables) if not name.startswith("__")):
            finder = TensorFinder(self._adapters, is_variable=True)
            tensors, found = [], []
            for path, tensor in finder.walk(variables.get(name), name):
                shape = finder.shape_if_copy(tensor)
                if shape is not None and shape in shapes.all:
                    tensors.append((path, tensor))
                    found.append(shape)
            if shapes.cover_a_model(found) and not shapes.telling.isdisjoint(found):
                readings += _read(finder, tensors, Holds.COPY)
        if readings:
            recorder.emit(Site(Kind.STATE, Look.GLOBALS, recorder.training.idle_phase), readings, keep=Keep.SKETCH)


def _read(finder: TensorFinder, tensors: list[tuple[str, Any]], holds: Holds) -> list[Reading]:
    readings = filter(None, (finder.reading(name, tensor) for name, tensor in dict(tensors).items()))
    return [reading._replace(slot=reading.slot._replace(holds=holds)) for reading in readings]


def _is_result(reading: Reading, started: float) -> bool:
    """Neither a generator's state nor a time is one. The file that holds them is still compared whole."""
    slot = reading.slot
    if (slot.dtype, slot.shape) in GENERATOR_STATES:
        return False
    if slot.shape in ((), (1,)) and quantity_of(slot.name) is Quantity.DURATION:  # perhaps summed over earlier runs
        return False
    values = reading.array() if reading.array and len(slot.shape) <= 1 else None
    if values is None or not values.size or values.dtype.kind not in "iuf":
        return True
    return not Period(started, time.time()).explains(slot.name, float(values.min()), float(values.max()))


def _file_digest(file: Any) -> int:
    """0 if the file has no name."""
    if isinstance(file, io.BufferedWriter | io.BufferedRandom | io.FileIO):
        file = file.name
    if not isinstance(file, str | bytes | os.PathLike):
        return 0
    return digest_of_name(file)


def _order_without_timing(waiting: _Waiting) -> tuple[object, ...]:
    return waiting.site.stack, [(reading.slot.name, reading.digest) for reading in waiting.readings]

"""Writes a call down: the data that enters it, the call itself, and a look at what it gave and what it learned."""

from functools import partial
from typing import Any

import numpy as np

from bisect_repro.adapters.sklearn import data
from bisect_repro.adapters.sklearn.contents import Contents
from bisect_repro.adapters.sklearn.descriptions import Descriptions
from bisect_repro.adapters.sklearn.fitted import FittedStates
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.work import Passed, Work
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import NO_EVENT, Entry, Kind, Look, Note, Phase, Role, Site, Slot, Tag
from bisect_repro.trace.facts import Argument
from bisect_repro.trace.layout import Form

TAGS = frozenset({Tag.ESTIMATOR})
_MAX_ROWS_OF_TEXT = 200_000


class Events:
    def __init__(
        self, observer: Observer, contents: Contents, states: FittedStates, descriptions: Descriptions
    ) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._contents = contents
        self._states = states
        self._descriptions = descriptions

    def begin(self, work: Work) -> None:
        """Read the inputs, before the call can change them."""
        work.first_event = self._recorder.writer.count
        work.inputs = self._take_data(work, work.data)
        if _reads_its_state(work):
            state = self._states.before_use(work.estimator)
            entry = self._enter(work, state, Keep.SKETCH if self._observer.is_alone else Keep.NOTHING)
            work.inputs += _from(entry, state)

    def _take_data(self, work: Work, given: dict[str, Any]) -> list[Reading]:
        """A library's pipeline hands values on untouched. Any other value may have been changed since it was read."""
        parent = work.parent
        passed = parent.passed if parent and parent.is_composite else {}
        by_name = {}
        for name, value in given.items():
            known = passed.get(id(value))
            by_name[name] = known.readings_as(name) if known else self._read_input(name, value)
        readings = [each for found in by_name.values() for each in found]
        entry = self._enter(work, readings, self._keep_of_data(work))
        if work.is_composite:
            work.passed = {id(value): Passed(value, name, _from(entry, by_name[name])) for name, value in given.items()}
        return _from(entry, readings)

    def _read_input(self, name: str, value: Any) -> list[Reading]:
        if self._contents.is_unreadable(value):
            return [Reading(Slot(Role.OUTPUT, name, note=Note.UNSEEN), 0)]
        return self._contents.readings(name, value)

    def _enter(self, work: Work, readings: list[Reading], keep: Keep) -> int:
        """Record the values that no recorded call wrote, if there are any."""
        new = [each for each in readings if each.source == NO_EVENT and not each.slot.note]
        if not new:
            return NO_EVENT
        site = Site(Kind.ENTRY, Entry.NEW, Phase.DATA, stack=work.stack, module=work.path, tags=TAGS)
        return self._emit(site, new, keep)

    def end(self, work: Work, result: Any) -> list[Reading]:
        """Returns what the estimator has learned or, for a function, its result."""
        results = [] if result is work.estimator else self._contents.readings("result", result)
        state = self._states.read(work.estimator) if _writes_its_state(work) else []
        index = self._record_call(work, [*state, *results])
        self._states.written_by(index, state)
        state, results = _written_by(index, state), _written_by(index, results)
        if work.parent and work.parent.is_composite:
            _hand_on(work, result, results)
        # Beside another framework's model, the preparation of data counts only if it reaches that model.
        if work.has_a_model or self._observer.is_alone:
            self._look(work, state, results)
        return results if work.estimator is None else state

    def _record_call(self, work: Work, outputs: list[Reading]) -> int:
        settings, tags = self._descriptions.of(work)
        if work.parent is None and not self._observer.is_alone:
            tags |= {Tag.LEAVES}
        site = Site(
            Kind.CALL,
            work.name,
            _phase_of(work),
            stack=work.stack,
            module=work.path,
            arguments=((Argument.CLASS, work.kind.name), *work.parameters.texts),
            settings=settings,
            tags=TAGS | tags,
        )
        inputs = [each._replace(slot=each.slot._replace(role=Role.INPUT)) for each in work.inputs]
        has_earlier_events = work.first_event < self._recorder.writer.count
        return self._recorder.emit(site, [*inputs, *outputs], work.first_event if has_earlier_events else NO_EVENT)

    def _look(self, work: Work, state: list[Reading], results: list[Reading]) -> None:
        site = Site(Kind.LAYER, work.name, _phase_of(work), stack=work.stack, module=work.path, tags=TAGS)
        keep = self._keep_of_results(work)
        if state and work.fits:
            self._emit(site._replace(kind=Kind.STATE, op=Look.FITTED), state, keep)
        if results:
            self._emit(site, results, keep)

    def _keep_of_data(self, work: Work) -> Keep:
        if work.parent is not None:
            return Keep.NOTHING
        if self._observer.is_alone:
            return Keep.BATCH
        return Keep.ENTRY if work.predicts else Keep.NOTHING

    def _keep_of_results(self, work: Work) -> Keep:
        options = self._recorder.options
        if work.parent is None:
            return Keep.VALUES if self._observer.is_alone else Keep.SKETCH
        if options.level == "steps" or not options.wants_layer(work.path or ""):
            return Keep.NOTHING
        return Keep.VALUES if options.layers else Keep.SKETCH

    def _emit(self, site: Site, readings: list[Reading], keep: Keep) -> int:
        return self._recorder.emit(site, list(map(self._with_rows_if_text, readings)), keep=keep)

    def _with_rows_if_text(self, reading: Reading) -> Reading:
        if reading.slot.dtype != data.TEXT or reading.array is None:
            return reading
        return reading._replace(keep=partial(self._keep_rows, reading))

    def _keep_rows(self, text: Reading, event: int, position: int, keep: Keep) -> None:
        """Text has no values to measure, but a digest of each row shows whether the rows were reordered."""
        codes = text.array() if text.array else None
        if keep not in (Keep.BATCH, Keep.ENTRY) or codes is None or not codes.ndim or len(codes) > _MAX_ROWS_OF_TEXT:
            return
        if codes.ndim > 1:
            self._recorder.values.store(event, position, codes, Form.ROWS)
        elif Form.FULL in self._recorder.values.forms(4 * len(codes), keep):
            self._recorder.writer.keep(event, position, Form.ROWS, codes.astype(np.dtype("<u4")))


def _phase_of(work: Work) -> Phase:
    if work.fits or work.trains_a_model:
        return Phase.FIT
    prepares_data = work.method == "split" or not (work.method or work.scores or work.predicts)
    return Phase.DATA if prepares_data else Phase.USE


def _reads_its_state(work: Work) -> bool:
    """Whether a call depends on what its estimator has learned so far.

    A library's `fit` starts afresh. The steps of a pipeline each read their own state.
    """
    if work.estimator is None or work.method == "split":
        return False
    if work.kind.is_users:
        return True
    if work.is_composite:
        return False
    return not work.fits or work.goes_on_from_earlier_fit


def _writes_its_state(work: Work) -> bool:
    """Whether the estimator's state must be read after a call, because the call may have changed it.

    Any method of the user's may. Within a search, what a pipeline learns was already seen in its steps.
    """
    if work.estimator is None or work.method == "split":
        return False
    seen_in_steps = work.is_composite and work.parent is not None and work.workers == 1
    return work.kind.is_users or (work.fits and not seen_in_steps)


def _hand_on(work: Work, result: Any, readings: list[Reading]) -> None:
    """Tell the enclosing pipeline what this step gave, so that the next step need not read it again.

    The call may have changed its input in place, so its result takes the input's place.
    """
    assert work.parent is not None
    work.parent.passed.clear()
    if data.is_data(result):
        work.parent.passed[id(result)] = Passed(result, "result", readings)


def _written_by(call: int, readings: list[Reading]) -> list[Reading]:
    return [each._replace(source=call) for each in readings]


def _from(entry: int, readings: list[Reading]) -> list[Reading]:
    """Make an entry the source of the readings that have none."""
    return [each._replace(source=entry) if each.source == NO_EVENT else each for each in readings]

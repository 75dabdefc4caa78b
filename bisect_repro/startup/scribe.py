"""Writes down what a Python script passes to its `Run`. Bad values raise; a fault of ours only ends the recording."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from bisect_repro.errors import UsageError
from bisect_repro.recording.by_hand import HandRecorder, given
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.machine import blas
from bisect_repro.recording.objects.named import all_leaves, array_reading
from bisect_repro.startup.recording import Recording
from bisect_repro.trace.events import Phase, Setting, Stack
from bisect_repro.trace.notes import AdviceNote

_PLAIN = (int, float, bool, str, type(None))


class Scribe:
    def __init__(self, recording: Recording) -> None:
        self._context = recording.context
        self._recorder = recording.recorder
        self._hand = HandRecorder(self._recorder)
        self._framework_tensors = False

    @property
    def active(self) -> bool:
        return self._recorder.active

    def record(self, name: str, value: Any, inputs: Mapping[str, Any], phase: Phase | None) -> None:
        leaves = list(all_leaves(inputs, "", self._owned))
        # NumPy's scalars are results, though some are floats too.
        plain = {path: leaf for path, leaf in leaves if type(leaf) in _PLAIN}
        read = given(self._readings(leaf for leaf in leaves if leaf[0] not in plain), plain)
        tensors = self._read(name, value)
        phase = phase or (self._recorder.phase if self._context.has_tensors and not inputs else None)
        self._write(
            partial(self._hand.record, name, tensors, read, phase or self._recorder.scope.phase or Phase.FORWARD)
        )

    def record_readable(self, name: str, value: Any) -> None:
        readings = []
        with suppress(UsageError):  # it contains itself
            for leaf in all_leaves(value, name, self._owned):
                with suppress(UsageError):
                    readings.append(self._reading(*leaf))
                    self._framework_tensors |= self._owned(leaf[1])
        if readings:
            phase = self._recorder.phase if self._context.has_tensors else Phase.FORWARD
            self._write(partial(self._hand.record, name, readings, given((), {}), phase))

    def data(self, name: str, value: Any) -> None:
        self._write(partial(self._hand.data, name, self._read(name, value)))

    def look(self, what: str, name: str, value: Any) -> None:
        self._write(partial(self._hand.look, what, self._read(name, value)))

    def config(self, values: Mapping[str, Any]) -> None:
        leaves = all_leaves(values, "", lambda value: not isinstance(value, Mapping))
        self._write(partial(self._hand.config, {path: _setting(leaf) for path, leaf in leaves}))

    def step(self) -> None:
        self._recorder.steps.mark()

    def _owned(self, value: Any) -> bool:
        return any(adapter.owns(value) for adapter in self._context.adapters)

    def _read(self, name: str, value: Any) -> list[Reading]:
        leaves = [(path or "weights", leaf) for path, leaf in all_leaves(value, name, self._owned)]
        self._framework_tensors = any(self._owned(leaf) for _, leaf in leaves)
        # A layer with no bias has None in its place.
        return self._readings(leaves if value is None else (leaf for leaf in leaves if leaf[1] is not None))

    def _readings(self, leaves: Iterable[tuple[str, Any]]) -> list[Reading]:
        readings = [self._reading(*leaf) for leaf in leaves]
        names = [reading.slot.name for reading in readings]
        if len(set(names)) < len(names):
            raise UsageError(f"Cannot record two values that are both called {Counter(names).most_common(1)[0][0]!r}.")
        return readings

    def _reading(self, name: str, value: Any) -> Reading:
        adapter = next((adapter for adapter in self._context.adapters if adapter.owns(value)), None)
        return adapter.reading(name, value) if adapter else array_reading(name, value)

    def _write(self, emit: Callable[[Stack], None]) -> None:
        try:
            with self._recorder.lock:
                self._recorder.training.begin()
                stack = self._recorder.stacks.at(sys._getframe()).frames
                self._context.generators.poll(stack)
                self._hand.settings = () if self._framework_tensors else self._blas.settings()
                emit(stack)
        except Exception as error:
            self._recorder.fail(error)

    @cached_property
    def _blas(self) -> blas.Blas:
        advice = AdviceNote(influences=blas.INFLUENCES)
        if not self._context.has_tensors:  # a framework's own remedies stand
            advice = AdviceNote(influences=blas.INFLUENCES, remedies=blas.REMEDIES)
        self._recorder.gaps.blind_spot("Work in NumPy and plain Python was compared only where the script recorded it.")
        self._recorder.note(advice)
        return blas.Blas()


def _setting(value: Any) -> Setting:
    plain: Setting = value.item() if getattr(value, "shape", None) == () else value
    return plain if type(plain) in _PLAIN else str(plain)

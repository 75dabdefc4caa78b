"""What each type of line means. docs/languages.md is the specification."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from bisect_repro.recording.by_hand import Given, HandRecorder, given
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.stream import lines
from bisect_repro.stream.facts import Facts
from bisect_repro.stream.fields import Count, LineError, check, read, show, unknown
from bisect_repro.stream.files import RawBytes
from bisect_repro.stream.tensors import Tensor, describe
from bisect_repro.trace.notes import RunNote

STREAM_VERSION = 1


class Records:
    def __init__(self, recorder: Recorder, raw: RawBytes) -> None:
        self.started = False
        self.ending: tuple[str, str] | None = None
        self._recorder = recorder
        self._raw = raw
        self._hand = HandRecorder(recorder)
        self._facts = Facts(recorder)
        self._types: dict[str, tuple[type[Struct], Callable[[Any], None]]] = {
            "start": (lines.Start, self._start),
            "data": (lines.Data, self._data),
            "record": (lines.Record, self._record),
            "layer": (lines.Layer, self._layer),
            "layer gradient": (lines.LayerGradient, self._layer_gradient),
            "state": (lines.Look, partial(self._look, "state")),
            "parameters": (lines.Look, partial(self._look, "parameters")),
            "gradients": (lines.Look, partial(self._look, "gradients")),
            "config": (lines.Config, self._config),
            "generator": (lines.Generator, self._facts.generator),
            "setting": (lines.Setting, self._setting),
            "blind spot": (lines.BlindSpot, self._blind_spot),
            "step": (lines.WithTensors, self._step),
            "end": (lines.End, self._end),
        }

    def take(self, fields: dict[str, Any]) -> None:
        kind = fields.pop("type", None)
        if kind is None:
            raise LineError("the line needs the field 'type'")
        if not (isinstance(kind, str) and kind in self._types):
            raise LineError(unknown(kind, self._types, "type"))
        # A writer may learn of the error only after it has closed the stream.
        if self.ending and not (kind == "end" and fields.get("error") and self.ending[0] == "complete"):
            raise LineError("the stream has already ended. Give each run a file of its own")
        if self.started and kind == "start":
            raise LineError("the stream has already started. Give each run a file of its own")
        if not self.started and kind != "start":
            raise LineError(f'a stream must begin with {{"type": "start", "version": {STREAM_VERSION}}}')
        if kind == "start":  # before its other fields, which a later version may add to
            _check_version(fields.get("version"))
        declaration, take_line = self._types[kind]
        take_line(read(declaration, fields, "the line"))

    def _start(self, line: lines.Start) -> None:
        self._recorder.note(RunNote(command=line.command, folder=line.folder, rank=0))
        self._recorder.gaps.blind_spot("Only what the script recorded was compared, not the ops in between.")
        self._recorder.steps.optimizer_found()
        self.started = True

    def _data(self, line: lines.Data) -> None:
        stack = line.frames()
        if tensors := self._read(line, line.name, {}):
            self._hand.data(line.name, tensors[0], stack)

    def _record(self, line: lines.Record) -> None:
        stack = line.frames()
        if tensors := self._read(line, line.name, line.inputs):
            self._hand.record(line.name, *tensors, line.phase, stack)

    def _layer(self, line: lines.Layer) -> None:
        stack = line.frames()
        if tensors := self._read(line, "output", line.inputs, self._wants(line.name)):
            self._hand.layer(line.name, line.op, *tensors, stack)

    def _layer_gradient(self, line: lines.LayerGradient) -> None:
        stack = line.frames()
        if tensors := self._read(line, "output", {}, self._wants(line.name)):
            self._hand.layer_gradient(line.name, line.op, tensors[0], stack)

    def _wants(self, path: str) -> bool:
        options = self._recorder.options
        return not path or (options.level != "steps" and options.wants_layer(path))

    def _look(self, kind: str, line: lines.Look) -> None:
        stack = line.frames()
        if tensors := self._read(line, line.name, {}):
            self._hand.look(kind, tensors[0], stack)

    def _step(self, line: lines.WithTensors) -> None:
        stack = line.frames()
        has_tensors = line.value is not None or line.values is not None
        if has_tensors and (tensors := self._read(line, "", {})):
            self._hand.look("step", tensors[0], stack)
        self._recorder.steps.update_finished()

    def _config(self, line: lines.Config) -> None:
        stack = line.frames()
        if self._recorder.active:
            self._hand.config(dict(_in_order(line.values)), stack)

    def _setting(self, line: lines.Setting) -> None:
        self._facts.setting(line)
        self._hand.settings = self._facts.settings

    def _blind_spot(self, line: lines.BlindSpot) -> None:
        self._recorder.gaps.blind_spot(line.text)

    def _end(self, line: lines.End) -> None:
        self.ending = ("cut short", f"it ended with {line.error}") if line.error else ("complete", "")

    def _read(
        self, line: lines.WithTensors, name: str, described: dict[str, Any], wanted: bool = True
    ) -> tuple[list[Reading], Given] | None:
        """A line's tensors, and the inputs that it has described. One that is not wanted is checked all the same."""
        outputs, named = _outputs(line, name), _in_order(described)
        inputs = [describe(key, value) for key, value in named if isinstance(value, dict)]
        plain = {key: _plain_input(key, value) for key, value in named if not isinstance(value, dict)}
        self._raw.claim([(each.place, each.size) for each in (*inputs, *outputs) if isinstance(each.place, int)])
        if not (wanted and self._recorder.active):
            return None
        self._recorder.training.begin()
        return [each.read(self._raw) for each in outputs], given([each.read(self._raw) for each in inputs], plain)


def _check_version(version: Any) -> None:
    if version is None:
        return  # reading the line's fields reports this
    check(version, Count, "version")
    if version != STREAM_VERSION:
        raise LineError(f"this bisect-repro reads streams of version {STREAM_VERSION}, not {int(version)}")


def _in_order(entries: dict[str, Any]) -> list[tuple[str, Any]]:
    """Sorted, because many languages keep an object's keys in no fixed order."""
    return [(key, entries[key]) for key in sorted(entries)]


def _outputs(line: lines.WithTensors, name: str) -> list[Tensor]:
    if (line.value is None) == (line.values is None):
        raise LineError("the line needs either the field 'value' or the field 'values'")
    if line.values is None:
        return [describe(name or "weights", line.value)]
    return [describe(".".join(filter(None, (name, key))), value) for key, value in _in_order(line.values)]


def _plain_input(name: str, value: Any) -> Any:
    if isinstance(value, list):
        raise LineError(f"the input {show(name)} is a list. Write it as a tensor, with dtype, shape and data")
    return value

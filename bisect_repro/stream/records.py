"""What each type of line means. docs/languages.md is the specification."""

from collections.abc import Callable
from typing import Any

from bisect_repro.recording.by_hand import Given, HandRecorder, given
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.stream.facts import Facts
from bisect_repro.stream.fields import MAX_ENTRIES, Fields, LineError, as_count, as_setting, as_text, show
from bisect_repro.stream.files import RawBytes
from bisect_repro.stream.tensors import Tensor, describe
from bisect_repro.trace.events import Phase

STREAM_VERSION = 1
_PHASES = tuple(phase.value for phase in Phase)
_TENSORS = ("type", "value", "values", "stack")


class Records:
    def __init__(self, recorder: Recorder, raw: RawBytes) -> None:
        self.started = False
        self.ending: tuple[str, str] | None = None
        self._recorder = recorder
        self._raw = raw
        self._hand = HandRecorder(recorder)
        self._facts = Facts(recorder)
        self._types: dict[str, Callable[[Fields], None]] = {
            "start": self._start,
            "data": self._data,
            "record": self._record,
            "layer": self._layer,
            "layer gradient": self._layer_gradient,
            "state": self._look,
            "parameters": self._look,
            "gradients": self._look,
            "config": self._config,
            "generator": self._facts.generator,
            "setting": self._setting,
            "blind spot": self._blind_spot,
            "step": self._step,
            "end": self._end,
        }

    def take(self, line: Fields) -> None:
        kind = line.choice("type", self._types)
        # A writer may learn of the error only after it has closed the stream.
        if self.ending and not (kind == "end" and line.text("error") and self.ending[0] == "complete"):
            raise LineError("the stream has already ended. Give each run a file of its own")
        if self.started and kind == "start":
            raise LineError("the stream has already started. Give each run a file of its own")
        if not self.started and kind != "start":
            raise LineError(f'a stream must begin with {{"type": "start", "version": {STREAM_VERSION}}}')
        self._types[kind](line)

    def _start(self, line: Fields) -> None:
        version = as_count(line.need("version"), "version")
        if version != STREAM_VERSION:
            raise LineError(f"this bisect-repro reads streams of version {STREAM_VERSION}, not {version}")
        line.only("type", "version", "command", "folder")
        command = [as_text(word, "each word of command") for word in line.array("command", MAX_ENTRIES)]
        self._recorder.note("run", {"command": command, "folder": line.text("folder"), "rank": 0})
        self._recorder.gaps.blind_spot("Only what the script recorded was compared, not the ops in between.")
        self._recorder.steps.optimizer_found()
        self.started = True

    def _data(self, line: Fields) -> None:
        line.only(*_TENSORS, "name")
        name, stack = line.name(), line.stack()
        if read := self._read(line, name):
            self._hand.data(name, read[0], stack)

    def _record(self, line: Fields) -> None:
        line.only(*_TENSORS, "name", "inputs", "phase")
        name, stack, phase = line.name(), line.stack(), Phase(line.choice("phase", _PHASES, "forward"))
        if read := self._read(line, name):
            self._hand.record(name, *read, phase, stack)

    def _layer(self, line: Fields) -> None:
        line.only(*_TENSORS, "name", "op", "inputs")
        path, op, stack = as_text(line.need("name"), "name"), line.text("op", "layer"), line.stack()
        if read := self._read(line, "output", self._wants(path)):
            self._hand.layer(path, op, *read, stack)

    def _layer_gradient(self, line: Fields) -> None:
        line.only(*_TENSORS, "name", "op")
        path, op, stack = as_text(line.need("name"), "name"), line.text("op", "layer"), line.stack()
        if read := self._read(line, "output", self._wants(path)):
            self._hand.layer_gradient(path, op, read[0], stack)

    def _wants(self, path: str) -> bool:
        options = self._recorder.options
        return not path or (options.level != "steps" and options.wants_layer(path))

    def _look(self, line: Fields) -> None:
        line.only(*_TENSORS, "name")
        stack = line.stack()
        if read := self._read(line, line.text("name")):
            self._hand.look(line.get("type"), read[0], stack)

    def _step(self, line: Fields) -> None:
        line.only(*_TENSORS)
        stack = line.stack()
        if (line.get("value") is not None or line.get("values") is not None) and (read := self._read(line, "")):
            self._hand.look("step", read[0], stack)
        self._recorder.steps.update_finished()

    def _config(self, line: Fields) -> None:
        line.only("type", "values", "stack")
        line.need("values")
        values, stack = {name: as_setting(value, show(name)) for name, value in line.entries("values")}, line.stack()
        if self._recorder.active:
            self._hand.config(values, stack)

    def _setting(self, line: Fields) -> None:
        self._facts.setting(line)
        self._hand.settings = self._facts.settings

    def _blind_spot(self, line: Fields) -> None:
        line.only("type", "text")
        self._recorder.gaps.blind_spot(line.name("text"))

    def _end(self, line: Fields) -> None:
        line.only("type", "error")
        error = line.text("error")
        self.ending = ("cut short", f"it ended with {error}") if error else ("complete", "")

    def _read(self, line: Fields, name: str, wanted: bool = True) -> tuple[list[Reading], Given] | None:
        """A line's tensors and inputs. One that is not wanted is checked all the same."""
        outputs, named = _outputs(line, name), line.entries("inputs")
        inputs = [describe(key, value) for key, value in named if isinstance(value, dict)]
        plain = {key: _plain_input(key, value) for key, value in named if not isinstance(value, dict)}
        self._raw.claim([(each.place, each.size) for each in (*inputs, *outputs) if isinstance(each.place, int)])
        if not (wanted and self._recorder.active):
            return None
        self._recorder.training.begin()
        return [each.read(self._raw) for each in outputs], given([each.read(self._raw) for each in inputs], plain)


def _outputs(line: Fields, name: str) -> list[Tensor]:
    if (line.get("value") is None) == (line.get("values") is None):
        raise LineError("the line needs either the field 'value' or the field 'values'")
    if line.get("value") is not None:
        return [describe(name or "weights", line.get("value"))]
    return [describe(".".join(filter(None, (name, key))), value) for key, value in line.entries("values")]


def _plain_input(name: str, value: Any) -> Any:
    if isinstance(value, list):
        raise LineError(f"the input {show(name)} is a list. Write it as a tensor, with dtype, shape and data")
    return as_setting(value, f"the input {show(name)}")

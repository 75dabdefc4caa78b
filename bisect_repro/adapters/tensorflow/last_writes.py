"""The values with which the variables end, including those that are freed before the exit.

A freed variable cannot be read, so each is digested whenever it is written outside an update.
"""

import re
from collections.abc import Sequence

from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.updates import Updates
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.recording.compiled.variables import UniqueNames
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.results.last_state import record_last_state
from bisect_repro.recording.results.snapshots import snapshot
from bisect_repro.trace.events import Holds, Missing, Phase, Role


class LastWrites:
    def __init__(self, observer: Observer, variables: Variables, updates: Updates) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._variables = variables
        self._updates = updates
        self._copies: dict[VariableCell, str] = {}  # variables that follow the weights, as an average does

    def wrote(self, cells: Sequence[VariableCell]) -> None:
        """Called after an eager op has written these variables."""
        phase = self._recorder.scope.phase
        if phase is Phase.OPTIMIZER or (phase and not self._recorder.active):
            return
        for cell in cells:
            if cell.awaits_first_value:
                cell.awaits_first_value = False
            elif cell not in self._updates.due and not (cell.is_copy or cell.meaning.stream):
                self._remember(cell, sketched=phase is None)

    def call_wrote(self, cells: Sequence[VariableCell]) -> None:
        """Called after a `tf.function` has written these variables. It has looks of its own at a model's."""
        for cell in cells:
            is_bare = not (cell.meaning.model or cell.meaning.optimizer or cell.meaning.stream)
            # All that a call writes counts as derived from the model, so a single number may be a timer.
            if is_bare and cell.form.shape and cell.form.shape in self._recorder.weight_shapes.all:
                self._remember(cell, sketched=self._recorder.active)

    def _remember(self, cell: VariableCell, *, sketched: bool) -> None:
        if cell.stale:
            self._variables.refresh([cell])
        shape = cell.form.shape
        is_like_a_weight = shape in self._recorder.weight_shapes.all and bool(shape or cell.derived)
        if sketched and (cell.meaning.model or is_like_a_weight):
            cell.last_look = snapshot(self._recorder, cell.reading(Role.OUTPUT))
        if is_like_a_weight and cell not in self._copies:
            # Keras numbers its names through the whole process.
            self._copies[cell] = cell.label or re.sub(r"_[0-9]+(?=/)|:0$", "", getattr(cell.variable(), "name", "copy"))

    def finish(self) -> None:
        # A collection must not take the variables while they are read.
        held = [(cell, cell.handle()) for cell in list(self._variables.cells.values())]
        cells = dict.fromkeys([*(cell for cell, _ in held), *self._variables.freed])
        models: dict[str, list[VariableCell]] = {}
        for cell in cells:
            if cell.meaning.model and not cell.meaning.stream:
                models.setdefault(cell.meaning.model, []).append(cell)
        for model, weights in sorted(models.items()):
            weights.sort(key=lambda cell: cell.meaning.name)
            with self._observer.queue:
                record_last_state(self._recorder, model, self._read(weights))
        self._look_at_copies()

    def _look_at_copies(self) -> None:
        unique, readings = UniqueNames(), []
        for cell, name in self._copies.items():
            if not (cell.meaning.model or cell.meaning.optimizer or cell.meaning.holds is Holds.ATTRIBUTE):
                slot = cell.form.slot(Role.OUTPUT, unique(name), Holds.PARAMETER)
                readings += [reading._replace(slot=slot) for reading in self._read([cell])]
        record_last_state(self._recorder, None, readings)

    def _read(self, cells: Sequence[VariableCell]) -> list[Reading]:
        self._variables.refresh([cell for cell in cells if cell.handle() is not None])
        if any(cell.stale for cell in cells):  # written in a step that was not recorded, and then freed
            self._recorder.gaps.missing(Missing.FREED)
            return []
        return [cell.reading(Role.OUTPUT) if cell.handle() is not None else _of_freed(cell) for cell in cells]


def _of_freed(cell: VariableCell) -> Reading:
    reading = cell.reading(Role.OUTPUT)._replace(array=None, keep=None)
    if cell.last_look and int(cell.last_look.digest) == int(cell.digest):
        return reading._replace(keep=cell.last_look.keep)
    return reading

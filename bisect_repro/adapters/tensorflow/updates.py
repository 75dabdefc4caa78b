"""Finds the end of a step in a loop that updates its variables by hand, with no Keras optimizer."""

from collections.abc import Iterable

from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.trace.events import Phase, Role


class Updates:
    """A step ends once every variable for which a gradient was taken has been written."""

    def __init__(self, observer: Observer, variables: Variables) -> None:
        self.due: set[VariableCell] = set()
        self._observer = observer
        self._recorder = observer.recorder
        self._variables = variables
        self._written: list[VariableCell] = []

    def took_gradient(self, cells: Iterable[VariableCell]) -> None:
        self.due.update(cells)

    def wrote(self, cells: Iterable[VariableCell]) -> None:
        if self._recorder.scope.phase is Phase.OPTIMIZER:  # whoever set that phase ends the step
            self.due.difference_update(cells)
        elif self.due and (updated := [cell for cell in cells if cell in self.due]):
            self.due.difference_update(updated)
            self._written += updated
            if not self.due:
                self.end_step()

    def end_step(self) -> None:
        """Also called before the next gradient, in case the loop writes only some of the variables."""
        written, self._written = self._written, []
        if not written:
            return
        self.due.clear()
        if self._recorder.active:
            self._variables.freshen(written)
            weights = [cell.reading(Role.OUTPUT) for cell in written]
            self._observer.calls.look_at_update(weights, self._observer.stack(), written[0].meaning.model)
        self._recorder.steps.update_finished()

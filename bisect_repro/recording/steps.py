"""Counts the steps of a recording: an optimizer's updates or, until one appears, the calls of a model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from bisect_repro.trace.layout import Clock

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder


class Steps:
    """Call its methods outside any guard: a step's callbacks may change the framework's state, or end the run."""

    def __init__(self, recorder: "Recorder") -> None:
        self.number = 0
        self.clock = Clock.MODEL_CALLS
        self.held = False  # set by an adapter that counts the step itself, while the one beneath it runs
        self.on_begin: list[Callable[[], None]] = []
        self._recorder = recorder
        self._updated_since_mark = False

    def optimizer_found(self) -> None:
        if self.clock is Clock.MODEL_CALLS:
            self.clock = Clock.UPDATES
            self._begin(0)

    def update_finished(self) -> None:
        if self.held:
            return
        self.optimizer_found()
        self._updated_since_mark = True
        self._begin(self.number + 1)

    def model_call_finished(self) -> None:
        if self.clock is Clock.MODEL_CALLS and not self.held:
            self._begin(self.number + 1)

    def passed_without_hooks(self) -> None:
        """End a step that ran no optimizer or model in Python. The first format counted none, so each is noted."""
        if self.held:
            return
        self._recorder.note("hookless step", [self.number, self.clock])
        if self.clock is Clock.UPDATES:
            self.update_finished()
        else:
            self.model_call_finished()

    def mark(self) -> None:
        """The user's own mark. It does not count again a step that an optimizer has just ended."""
        if not self._updated_since_mark:
            self.update_finished()
        self._updated_since_mark = False

    def _begin(self, number: int) -> None:
        recorder = self._recorder
        if not recorder.alive:
            return
        try:
            with recorder.lock:
                recorder.writer.begin_step(number, self.clock)
                self.number = number
                recorder.active = recorder.options.wants_step(number)
                recorder.commits.between_steps()
            for callback in self.on_begin:
                callback()
        except Exception as error:
            recorder.fail(error)

"""Counts the steps of a recording: an optimizer's updates or, until one appears, the calls of a model."""

from collections.abc import Callable

from bisect_repro.recording.core.commits import Commits
from bisect_repro.recording.core.open_capture import OpenCapture
from bisect_repro.trace.layout import Clock
from bisect_repro.trace.notes import HooklessStep


class Steps:
    """Call its methods outside any guard: a step's callbacks may change the framework's state, or end the run."""

    def __init__(self, capture: OpenCapture, commits: Commits) -> None:
        self.number = 0
        self.clock = Clock.MODEL_CALLS
        self.updates_recorded = 0
        self.held = False  # set by an adapter that counts the step itself, while the one beneath it runs
        self.on_begin: list[Callable[[], None]] = []
        self._capture = capture
        self._commits = commits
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
        self.updates_recorded += self._capture.active
        self._begin(self.number + 1)

    def model_call_finished(self) -> None:
        if self.clock is Clock.MODEL_CALLS and not self.held:
            self._begin(self.number + 1)

    def passed_without_hooks(self) -> None:
        """End a step that ran no optimizer or model in Python. The first format counted none, so each is noted."""
        if self.held:
            return
        self._capture.note(HooklessStep(self.number, self.clock))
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
        capture = self._capture
        if not capture.alive:
            return
        try:
            with capture.lock:
                capture.writer.begin_step(number, self.clock)
                self.number = number
                capture.active = capture.options.wants_step(number)
                self._commits.between_steps()
            for callback in self.on_begin:
                callback()
        except Exception as error:
            capture.fail(error)

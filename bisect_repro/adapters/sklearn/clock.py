"""Counts the steps of a script that has no other framework: the turns of its loop around `partial_fit`."""

from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.work import Work
from bisect_repro.trace.events import Stack


class Clock:
    """Only the first line that updates a model twice counts, so that an extra fit elsewhere shifts no later step.

    Call its methods outside any guard.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._lines: set[Stack] = set()
        self._loop: Stack | None = None

    def before(self, work: Work) -> None:
        if self._loop is not None or not self._is_update(work):
            return
        if work.stack in self._lines:
            self._loop = work.stack
            self._observer.recorder.steps.model_call_finished()  # the first turn, which only now is known to be one
        self._lines.add(work.stack)

    def after(self, work: Work) -> None:
        if work.stack == self._loop and self._is_update(work):
            self._observer.recorder.steps.model_call_finished()

    def _is_update(self, work: Work) -> bool:
        return work.parent is None and work.predicts and work.goes_on_from_earlier_fit and self._observer.is_alone

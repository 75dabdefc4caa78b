"""Decides when what has been recorded goes to the file."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from bisect_repro.trace.layout import Clock

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder

MAX_PENDING_EVENTS = 20_000
_MAX_PENDING_BYTES = 2**24
_ALWAYS_COMMITTED_STEPS = 32
_WORK_PER_COMMIT = 0.1  # seconds; steps shorter than this share a commit


class Commits:
    def __init__(self, recorder: "Recorder") -> None:
        self.before: list[Callable[[], None]] = []  # each may add to the commit
        self.blockers: list[Callable[[], bool]] = []
        self.last_step = 0, Clock.MODEL_CALLS  # where the run was at the last commit
        self._recorder = recorder
        self._last_time = time.monotonic()
        self._steps_with_events = 0

    def between_steps(self) -> None:
        if not self._recorder.writer.pending:
            return
        self._steps_with_events += 1
        is_due = time.monotonic() - self._last_time > _WORK_PER_COMMIT
        if is_due or self._steps_with_events <= _ALWAYS_COMMITTED_STEPS:
            self.now()

    def if_full(self) -> None:
        writer = self._recorder.writer
        if len(writer.pending) > MAX_PENDING_EVENTS or writer.pending_bytes > _MAX_PENDING_BYTES:
            self.now()

    def now(self) -> None:
        recorder = self._recorder
        if not recorder.alive or any(blocks() for blocks in self.blockers):
            return
        with recorder.lock:
            for callback in self.before:
                callback()
            recorder.values.sketches.finish()
            recorder.writer.commit()
            self._last_time = time.monotonic()
            self.last_step = recorder.steps.number, recorder.steps.clock

"""Decides when what has been recorded goes to the file."""

import time
from collections.abc import Callable

from bisect_repro.recording.core.open_capture import OpenCapture
from bisect_repro.recording.core.sketches import Sketches
from bisect_repro.trace.layout import Clock

_MAX_PENDING_EVENTS = 20_000
_MAX_PENDING_BYTES = 2**24
_ALWAYS_COMMITTED_STEPS = 32
_WORK_PER_COMMIT = 0.1  # seconds; steps shorter than this share a commit


class Commits:
    def __init__(self, capture: OpenCapture, sketches: Sketches) -> None:
        self.before: list[Callable[[], None]] = []  # each may add to the commit
        self.blockers: list[Callable[[], bool]] = []
        self.last_step = 0, Clock.MODEL_CALLS  # where the run was at the last commit
        self._capture = capture
        self._sketches = sketches
        self._last_time = time.monotonic()
        self._steps_with_events = 0

    def between_steps(self) -> None:
        """Commit each of the first steps, and after those only once enough time has passed."""
        if not self._capture.writer.pending:
            return
        self._steps_with_events += 1
        is_due = time.monotonic() - self._last_time > _WORK_PER_COMMIT
        if is_due or self._steps_with_events <= _ALWAYS_COMMITTED_STEPS:
            self.now()

    def if_full(self) -> None:
        writer = self._capture.writer
        if writer.pending > _MAX_PENDING_EVENTS or writer.pending_bytes > _MAX_PENDING_BYTES:
            self.now()

    def are_blocked(self) -> bool:
        return any(blocks() for blocks in self.blockers)

    def now(self) -> None:
        """Commit, unless the recording has ended or a blocker forbids it."""
        capture = self._capture
        if not capture.alive or self.are_blocked():
            return
        with capture.lock:
            for callback in self.before:
                callback()
            self._sketches.finish()
            capture.writer.commit()
            self._last_time = time.monotonic()
            self.last_step = capture.writer.step

"""Watches a run from outside, and asks it to end once it has had its time or has departed from an earlier run."""

import time
from pathlib import Path

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.errors import BisectReproError
from bisect_repro.plan import STOP_REQUEST, STOPPED

_TIME_TO_EXIT = 20.0
_SHORTEST_PAUSE = 1.0  # between two comparisons with the earlier run
_PAUSE_PER_SECOND_COMPARING = 4


class Watch:
    def __init__(self, capture: Path, *, training: float | None, in_all: float | None, earlier: Path | None) -> None:
        """The run may take `training` seconds once it has a model, and `in_all` seconds with its start-up."""
        self.start_up: float | None = None
        self.ran_out_of_time = False
        self.departed = False
        self.was_ended = False  # from outside, since the writer of a stream hears no request
        self._capture = capture
        self._training = training
        self._in_all = in_all
        self._earlier = earlier
        self._began = time.monotonic()
        self._next_comparison = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def must_be_ended(self, spool: Path) -> bool:
        """Ask the run to stop when it is time, and tell whether it must be ended by force. Call this often."""
        streams = any((spool / "streams").iterdir())
        if self.start_up is None and (streams or self._capture.exists()):
            self.start_up = self.seconds
            self._next_comparison = self.seconds + _SHORTEST_PAUSE
        if self.start_up is None or (spool / STOPPED).exists():
            return _lingers(spool / STOPPED)
        if not (self.ran_out_of_time or self.departed):
            self.ran_out_of_time = self._has_had_its_time(self.start_up)
            self.departed = not streams and self._has_departed()
        if self.ran_out_of_time or self.departed:
            (spool / STOP_REQUEST).touch()
        self.was_ended = self.ran_out_of_time and streams and self._capture.exists()
        return self.was_ended

    def _has_had_its_time(self, start_up: float) -> bool:
        if self._training is None or self._in_all is None:
            return False
        return self.seconds > min(start_up + self._training, self._in_all)

    def _has_departed(self) -> bool:
        began = self.seconds
        if self._earlier is None or began < self._next_comparison:
            return False
        try:
            differs = bool(diagnose_commands(self._earlier, self._capture, offset=0).findings)
        except BisectReproError:  # too little has been written yet
            differs = False
        pause = max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND_COMPARING * (self.seconds - began))
        self._next_comparison = self.seconds + pause
        return differs


def _lingers(stopped: Path) -> bool:
    """Whether a script has taken too long to exit, as when it catches the request or hangs in its clean-up."""
    try:
        return time.time() - stopped.stat().st_mtime > _TIME_TO_EXIT
    except FileNotFoundError:
        return False

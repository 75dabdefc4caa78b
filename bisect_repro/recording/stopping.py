"""Decides at which step an experiment's run ends."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_repro.plan import STOP_REQUEST, Plan

if TYPE_CHECKING:
    from bisect_repro.recording.core.recorder import Recorder

_FEWEST_STEPS = 4  # of a run that is asked to stop, whose time may all have gone on loading its data


class Stopper:
    def __init__(self, plan: Plan, spool: Path) -> None:
        self._plan = plan
        self._request = spool / STOP_REQUEST
        self._agreed_step = spool / "last step"

    def is_due(self, recorder: "Recorder") -> bool:
        from bisect_repro.trace.layout import Clock

        step, limit = recorder.steps.number, self._plan.stop_after
        counts = recorder.steps.clock is Clock.UPDATES or not self._plan.stop_at_updates
        if limit is not None and step >= limit and counts:
            return True
        if not (self._plan.may_be_stopped and step >= _FEWEST_STEPS and self._request.exists()):
            return False
        _, ranks = recorder.training.find_rank()
        return ranks == 1 or step >= self._last_step_of_all_ranks(step)

    def _last_step_of_all_ranks(self, step: int) -> int:
        """Another rank may be past this step's beginning, and wait for this one in a collective."""
        with contextlib.suppress(FileExistsError):
            os.symlink(str(step + 1), self._agreed_step)  # the first to make it decides
        return int(os.readlink(self._agreed_step))

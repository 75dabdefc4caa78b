"""Records a whole process, as the launcher's plan asks."""

import atexit
import os
import sys
import traceback
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_repro.plan import WORKER_SUFFIX, Plan
from bisect_repro.startup import interventions
from bisect_repro.startup.endings import Ending
from bisect_repro.startup.session import Session

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder

launched: list[Session] = []  # this process's session, which `bisect_repro.capture` joins
ending = Ending()


def start(spool: str) -> None:
    ending.watch_exits()
    ProcessCapture(Path(spool)).open()


def _runs_a_pools_task() -> bool:
    """A forked worker has its parent's frames too, so only those since its own start count."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    own = takewhile(lambda module: module != "multiprocessing.process", modules)
    return not {"multiprocessing.pool", "concurrent.futures.process"}.isdisjoint(own)


class ProcessCapture:
    """Every Python process of the command records into the spool. One that trains moves its file to the output."""

    def __init__(self, spool: Path, *, parent: Plan | None = None) -> None:
        self._spool = spool
        self._plan = parent or Plan.load(spool)
        self._imported_at_fork: set[str] = set()
        self._forked = parent is not None
        self._claimed = self._pool_checked = False
        self._part = spool / f"part-{os.getpid()}.h5"
        self._session = Session(self._part, self._plan.options, spool, from_start=parent is None)

    def open(self) -> None:
        (self._spool / "started").touch()
        if self._plan.snippets:
            os.register_at_fork(after_in_child=lambda: self._imported_at_fork.update(sys.modules))
        self._session.on_recorder.append(self._recording_began)
        self._session.on_forked_work.append(self._start_again)
        interventions.before_recording(self._plan, self._session)
        self._session.open()
        launched.append(self._session)
        interventions.after_recording_began(self._plan, self._session)

    def _recording_began(self, recorder: "Recorder") -> None:
        if self._plan.revision:
            recorder.note("environment", {"git commit": self._plan.revision})
        recorder.training.on_begin.append(self._claim_output)
        recorder.steps.on_begin += [self._claim_output, self._stop_if_done, ending.carried_on]
        recorder.on_failure.append(partial((self._spool / f"failed-{os.getpid()}").write_text, errors="replace"))
        atexit.register(self._close)  # after h5py's own handlers, so that it runs before them

    def _start_again(self) -> None:
        """A forked child records nothing, until it shows that it has training of its own to do."""
        from multiprocessing.util import Finalize, register_after_fork

        self._session.close("complete")
        ending.in_forked_child()
        not_yet_run = tuple(snippet for snippet in self._plan.snippets if snippet.module not in self._imported_at_fork)
        capture = ProcessCapture(self._spool, parent=replace(self._plan, snippets=not_yet_run))
        capture.open()
        # multiprocessing's forked children skip atexit, and drop their finalizers as they start.
        close_at_exit = partial(Finalize, None, capture._close, exitpriority=0)
        close_at_exit()
        register_after_fork(capture, lambda _: close_at_exit())

    def _claim_output(self) -> None:
        from bisect_repro.trace.layout import Clock

        recorder = self._session.recorder
        if self._claimed or not (recorder.training.has_begun and recorder.alive):
            return
        if not self._pool_checked:
            self._pool_checked = True
            if _runs_a_pools_task():
                recorder.note("run", {"pool worker": True})
                recorder.gaps.blind_spot("This is one worker of a pool, which may give it other tasks in each run.")
        trains = recorder.steps.clock is Clock.UPDATES or recorder.training.backward_seen
        if self._is_worker() and not trains and recorder.training.find_rank()[1] == 1:
            if not recorder.steps.number:  # it may only score or prepare data for the process that trains
                self._part.with_suffix(WORKER_SUFFIX).touch()
            return
        self._claimed = True
        self._plan.claim_output(self._spool, self._part, recorder.training.rank)

    def _is_worker(self) -> bool:
        multiprocessing = sys.modules.get("multiprocessing")
        return self._forked or bool(multiprocessing and multiprocessing.parent_process())

    def _stop_if_done(self) -> None:
        limit, recorder = self._plan.stop_after, self._session.recorder
        if limit is None or recorder.steps.number < limit or not self._claimed:
            return
        # Hooks stay on: this runs inside one, and the process is about to end.
        recorder.close("stopped", f"it was stopped after {limit} steps")
        (self._spool / "stopped").touch()
        raise SystemExit(0)

    def _close(self) -> None:
        if self._session.has_saved_tensors and not self._is_worker():
            # A stage that only merges or converts checkpoints has results, though it has no model.
            self._session.recorder.training.begin()
        self._claim_output()
        reason = ending.why_cut_short()
        self._session.close("cut short" if reason else "complete", reason)

"""Records a whole process, as the launcher's plan asks."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from bisect_repro.plan import STARTED, STOPPED, WORKER_SUFFIX, Plan, process_name
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.recording.results.marks import Marks, Moment
from bisect_repro.recording.stopping import Stopper
from bisect_repro.startup import interventions
from bisect_repro.startup.endings import Ending
from bisect_repro.startup.session import Session

if TYPE_CHECKING:
    from bisect_repro.startup.recording import Recording

launched: list[Session] = []  # this process's session, which `bisect_repro.capture` joins
ending = Ending()


def start(spool: str) -> None:
    ending.watch_exits()
    ProcessCapture(Path(spool)).open()


def _runs_a_pools_task() -> bool:
    """Whether this code runs in a worker of a process pool.

    A forked worker has its parent's frames too, so only those since its own start count.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    own = takewhile(lambda module: module != "multiprocessing.process", modules)
    return not {"multiprocessing.pool", "concurrent.futures.process"}.isdisjoint(own)


def _quiet_h5py(logging: ModuleType) -> None:
    """h5py logs as we import it, which would show in the log of a script that logs at the debug level."""
    logging.getLogger("h5py._conv").setLevel(logging.INFO)


@contextmanager
def _own_exit_handlers() -> Iterator[None]:
    """Run at the end of a block the exit handlers that it registers.

    Python never runs one that is registered while it exits, and h5py crashes without its own.
    """
    with ExitStack() as handlers:
        patches = Patches()
        patches.replace(atexit, "register", handlers.callback)
        try:
            yield
        finally:
            patches.remove()


class ProcessCapture:
    """Every Python process of the command records into the spool. One that trains moves its file to the output."""

    def __init__(self, spool: Path, *, parent: Plan | None = None, marks: Marks | None = None) -> None:
        """A forked child goes on with its parent's plan and marks."""
        self._spool = spool
        self._plan = parent or Plan.load(spool)
        self._imported_at_fork: set[str] = set()
        self._forked = parent is not None
        self._process = os.getpid()
        self._is_first = False  # of the command's Python processes
        self._claimed: set[Recording] = set()
        self._pool_checked = False
        self._end_statements: Callable[[], None] = lambda: None
        self._stopper = Stopper(self._plan, spool)
        self._session = Session(
            spool / f"part-{process_name()}.h5", self._plan.options, spool, from_start=parent is None
        )
        self._marks = marks or Marks(spool, self._session.stacks, self._moment)
        self._rank_in_environment = os.environ.get("RANK", "")

    def open(self) -> None:
        with suppress(FileExistsError):
            (self._spool / STARTED).touch(exist_ok=False)
            self._is_first = True
        if self._plan.snippets:
            os.register_at_fork(after_in_child=lambda: self._imported_at_fork.update(sys.modules))
        self._session.on_recording.append(self._recording_began)
        self._session.on_forked_work.append(self._start_again)
        self._session.on_written.append(self._marks.wrote)
        if self._forked:  # it has these hooks from its parent
            self._marks.moment = self._moment
        else:
            interventions.for_the_process(self._plan, self._session, self._spool)
            self._marks.install()
            self._session.imports.when_imported("logging", self._marks.watch_log_files)
            self._session.imports.when_imported("logging", _quiet_h5py)
            atexit.register(self._exit)  # the first, so that it runs after all of the script's
        interventions.before_recording(self._plan, self._session)
        self._session.open()
        launched.append(self._session)
        if not self._forked:
            self._end_statements = self._session.record_statements()
        interventions.after_recording_began(self._plan, self._session)

    def _moment(self) -> Moment:
        moment = self._session.moment()
        if self._rank_in_environment.isdecimal():  # the recording learns its rank only once it has a model
            return moment._replace(rank=int(self._rank_in_environment))
        return moment

    def _recording_began(self, recording: "Recording") -> None:
        from bisect_repro.trace.notes import Environment, RunNote

        recorder, claim_output = recording.recorder, partial(self._claim_output, recording)
        recorder.note(RunNote(looks_at_output=True))
        recorder.steps.on_begin.append(self._marks.step_began)
        if self._plan.revision:
            recorder.note(Environment({"git commit": self._plan.revision}))
        recorder.training.on_begin.append(claim_output)
        recorder.steps.on_begin += [claim_output, partial(self._stop_if_done, recording)]
        recorder.on_failure.append(partial((self._spool / f"failed-{process_name()}").write_text, errors="replace"))
        if not recording.is_of_a_thread:
            recorder.steps.on_begin.append(ending.carried_on)
            atexit.register(self._close)  # after h5py's own handlers, so that it runs before them

    def _start_again(self) -> None:
        """A forked child records nothing, until it shows that it has training of its own to do."""
        from multiprocessing.util import Finalize, register_after_fork

        self._session.close("complete")
        ending.in_forked_child()
        not_yet_run = tuple(snippet for snippet in self._plan.snippets if snippet.module not in self._imported_at_fork)
        capture = ProcessCapture(self._spool, parent=replace(self._plan, snippets=not_yet_run), marks=self._marks)
        capture.open()
        # multiprocessing's forked children skip atexit, and drop their finalizers as they start.
        close_at_exit = partial(Finalize, None, capture._close, exitpriority=0)
        close_at_exit()
        register_after_fork(capture, lambda _: close_at_exit())

    def _claim_output(self, recording: "Recording") -> None:
        recorder = recording.recorder
        if recording in self._claimed or not (recorder.training.has_begun and recorder.alive):
            return
        if not self._pool_checked:
            self._pool_checked = True
            if _runs_a_pools_task():
                recording.note_pool_worker()
                recorder.gaps.blind_spot("This is one worker of a pool, which may give it other tasks in each run.")
        if self._is_worker() and not recorder.training.changes_weights and recorder.training.find_rank()[1] == 1:
            if not recorder.steps.number:  # it may only score or prepare data for the process that trains
                recording.path.with_suffix(WORKER_SUFFIX).touch()
            return
        self._claimed.add(recording)
        self._plan.claim_output(self._spool, recording.path, recorder.training.rank, recording.task.order)

    def _is_worker(self) -> bool:
        multiprocessing = sys.modules.get("multiprocessing")
        return self._forked or bool(multiprocessing and multiprocessing.parent_process())

    def _stop_if_done(self, recording: "Recording") -> None:
        recorder = recording.recorder
        # A capture cannot end while it cannot be written, so the run then stops a step later.
        if recording not in self._claimed or recorder.commits.are_blocked() or not self._stopper.is_due(recorder):
            return
        # Hooks stay on: this runs inside one, and the thread is about to end.
        recorder.close("stopped", f"it was stopped after {recorder.steps.number} steps")
        (self._spool / STOPPED).touch()
        raise SystemExit(0)

    def _exit(self) -> None:
        self._end_statements()
        self._marks.close()
        if self._session.recordings or not self._is_worth_a_recording():
            return
        # A program that used no framework. Its recording begins only now, with the draws that it has made.
        with _own_exit_handlers():
            try:
                _ = self._session.first
            except Exception as error:
                self._session.fail(error)

    def _is_worth_a_recording(self) -> bool:
        """Whether a process that used no framework is the command's first or has drawn, and no other has a capture."""
        if self._is_worker() or os.getpid() != self._process:
            return False
        if not self._spool.is_dir() or any(self._spool.glob("claim-*")) or any(self._spool.glob("streams/*")):
            return False
        return self._is_first or bool(self._session.threads.first.drawer.history)

    def _close(self) -> None:
        self._end_statements()
        if first := self._session.recordings.get(self._session.threads.first):
            self._claim_last_results(first)
        reason = ending.why_cut_short()
        self._session.close("cut short" if reason else "complete", reason)

    def _claim_last_results(self, recording: "Recording") -> None:
        """A stage that only merges or converts checkpoints has results, though it has no model."""
        try:
            if recording.results.any_saved and not self._is_worker():
                recording.recorder.training.begin()
            self._claim_output(recording)
            recording.end_if_idle()
        except Exception as error:
            recording.recorder.fail(error)

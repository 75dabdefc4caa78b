"""The recording of one thread: its file, and an adapter for each framework in use."""

import contextlib
import os
from pathlib import Path
from types import ModuleType

from bisect_repro.adapters.registry import adapter_module
from bisect_repro.adapters.unsupported import Unsupported
from bisect_repro.recording.context import Context
from bisect_repro.recording.results.saves import Results
from bisect_repro.trace.events import Kind, Site
from bisect_repro.trace.notes import RunNote, ThreadStart


class Recording:
    def __init__(self, path: Path, context: Context) -> None:
        self.path = path
        self.context = context
        self.recorder = context.recorder
        self.task = context.task
        self.adapters = context.adapters
        self.results = Results(self.recorder, self.adapters, lambda: context.threads.here.task is self.task)
        if self.is_of_a_thread:
            self.recorder.note(ThreadStart(self.task.started_at, self.task.after_event))
            self.task.on_end.append(self._thread_ended)
        self.recorder.note(RunNote(process=os.getpid()))

    @property
    def is_of_a_thread(self) -> bool:
        """Whether this records another thread than the one that opened the capture."""
        return self.task is not self.context.threads.first

    def attach(self, framework: str, module: ModuleType) -> None:
        attached = len(self.adapters)
        try:
            self.adapters.append(adapter_module(framework, "adapter").FrameworkAdapter(self.context))
            self.adapters[-1].attach()
        except Exception as error:
            self.detach(keep=attached, quietly=True)
            self.adapters.append(Unsupported(self.recorder, module, error))
            self.adapters[-1].attach()

    def note_pool_worker(self) -> None:
        """Note that a pool hands out this recording's tasks, and may hand out others in each run."""
        self.recorder.note(RunNote(pool_worker=True))

    def end_if_idle(self) -> None:
        """Give a run with no framework's work one event, so that its draws and its output can be compared."""
        if self.recorder.active and not self.recorder.writer.has_work:
            self.context.generators.poll(())
            self.recorder.emit(Site(Kind.END, "end of the program", self.recorder.phase), [])

    def _thread_ended(self) -> None:
        """The file stays open, since the script may yet change the models that this thread leaves."""
        try:
            self.recorder.commits.now()
        except Exception as error:
            self.recorder.fail(error)

    def close(self, status: str, reason: str, *, claims_globals: bool) -> None:
        if self.task.has_rivals:
            self.note_pool_worker()
        if self.task.error:
            status, reason = "cut short", f"its thread ended with {self.task.error}"
        elif self.is_of_a_thread and self.task.is_running and status == "complete":
            status, reason = "cut short", "its thread was still running at the end"
        if status == "complete" and self.recorder.alive:
            with self.context.threads.acting_for(self.task):
                for adapter in self.adapters:
                    adapter.finish()
                self.results.finish(whole_script=claims_globals)
        self.recorder.close(status, reason)

    def detach(self, keep: int = 0, *, quietly: bool = False) -> None:
        while len(self.adapters) > keep:
            with contextlib.suppress(Exception) if quietly else contextlib.nullcontext():
                self.adapters.pop().detach()

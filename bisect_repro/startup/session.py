"""One capture in one process: the generator watch, the recorder, and an adapter for each framework in use."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from bisect_repro.adapters.registry import ADAPTERS, adapter_module
from bisect_repro.options import Options
from bisect_repro.outputs import say
from bisect_repro.recording.generators import Backlog, GeneratorWatch
from bisect_repro.recording.imports import ImportWatcher
from bisect_repro.recording.numpy_random import NumpyGenerators
from bisect_repro.recording.outside_order import OrderWatch
from bisect_repro.recording.python_random import watch_python_random
from bisect_repro.recording.savers import Save, SaverHooks
from bisect_repro.recording.signals import pass_on_if_theirs
from bisect_repro.recording.stacks import Stacks
from bisect_repro.recording.threads import OthersWatch, recorded_threads
from bisect_repro.recording.workers import WorkerLog, WorkerLogReader, log_path

if TYPE_CHECKING:
    from bisect_repro.recording.context import Adapter, Context
    from bisect_repro.recording.recorder import Recorder
    from bisect_repro.recording.results import Results

_open_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_patching = threading.RLock()  # captures in two threads wrap the same functions


class Session:
    def __init__(self, path: Path, options: Options, spool: Path, *, from_start: bool) -> None:
        self.adapters: list[Adapter] = []
        self.on_recorder: list[Callable[[Recorder], None]] = []
        self.on_forked_work: list[Callable[[], None]] = []
        self.imports = ImportWatcher(self.fail)
        self.stacks = Stacks(frameworks={*ADAPTERS, "numpy"})
        self.generators = GeneratorWatch(self.stacks, self.fail, from_start=from_start)
        self.others = OthersWatch(self.stacks)
        self._orders = OrderWatch(self.stacks, self.fail)
        self._savers = SaverHooks(self.stacks, self._saved)
        self._results: Results | None = None
        self._thread: int | None = None  # the one that is recorded
        self._path = path
        self._options = options
        self._spool = spool
        self._from_start = from_start
        self._context: Context | None = None
        self._worker_log = log_path(spool, os.getpid())
        self._forked = False
        self._on_fork: list[Callable[[], None]] = []
        self._compiler_in_use = False

    def open(self) -> None:
        with _patching:
            self._watch_everything()

    def _watch_everything(self) -> None:
        _open_sessions.add(self)
        self.others.install(self.generators.methods)
        self._orders.install(self.generators.methods, self.imports)
        self.imports.when_imported("random", self._watch_python)
        self.imports.when_imported("numpy.random", self._watch_numpy)
        self.imports.when_imported("numba.core", self._spare_functions)
        self._savers.install(self.imports)
        for framework in ADAPTERS:
            self.imports.when_imported(framework, partial(self._attach, framework))

    def _watch_python(self, random: ModuleType) -> None:
        watch_python_random(self.generators, random)

    def _watch_numpy(self, random: ModuleType) -> None:
        NumpyGenerators(self.generators, random).install()
        if self._compiler_in_use:
            self.generators.functions.remove()

    def _spare_functions(self, _: ModuleType) -> None:
        """Numba compiles `np.random.rand` and its kin by identity. Their draws are still found, by polling."""
        self._compiler_in_use = True
        self.generators.functions.remove()

    def _saved(self, save: Save) -> None:
        if self._results and not self.generators.paused:  # a compiler saves things of its own
            self._results.saved(save)

    @property
    def has_saved_tensors(self) -> bool:
        return bool(self._results and self._results.any_saved)

    def _attach(self, framework: str, module: ModuleType) -> None:
        if self._forked:
            if self._context is None:  # the parent records nothing, as a fork server does not
                self.start_again()
            return
        context, attached = self.context, len(self.adapters)
        try:
            self.adapters.append(adapter_module(framework, "adapter").FrameworkAdapter(context))
            self.adapters[-1].attach()
        except Exception as error:
            from bisect_repro.adapters.unsupported import Unsupported

            while len(self.adapters) > attached:
                with contextlib.suppress(Exception):
                    self.adapters.pop().detach()
            self.adapters.append(Unsupported(context.recorder, module, error))
            self.adapters[-1].attach()

    @property
    def recorder(self) -> "Recorder":
        return self.context.recorder

    @property
    def context(self) -> "Context":
        if self._context is None:
            self._context = self._begin_recording()
            for callback in self.on_recorder:
                callback(self._context.recorder)
        return self._context

    def _begin_recording(self) -> "Context":
        from bisect_repro.recording.context import Context
        from bisect_repro.recording.distributions import DistributionNotes
        from bisect_repro.recording.environment import describe_environment, describe_process
        from bisect_repro.recording.generator_events import GeneratorEvents
        from bisect_repro.recording.recorder import Recorder
        from bisect_repro.recording.results import Results
        from bisect_repro.recording.source.notes import SourceNotes

        recorder = Recorder(self._path, self._options, self.stacks)
        recorder.note("run", describe_process() | {"from start": self._from_start})
        recorder.note("environment", describe_environment())
        recorder.commits.before += [
            SourceNotes(recorder, self._orders).write,
            DistributionNotes(recorder.note).write,
            WorkerLogReader(self._worker_log, recorder.note).copy,
        ]
        self._results = Results(recorder, self.adapters)
        self._thread = threading.get_ident()
        recorded_threads[self._thread] += 1
        self.others.report_to(recorder.gaps.blind_spot)
        backlog, events = self.generators.sink, GeneratorEvents(recorder)
        self.generators.sink = events
        if isinstance(backlog, Backlog) and recorder.active:
            backlog.replay(events)
        return Context(
            recorder,
            self.generators,
            events,
            self.imports,
            self._from_start,
            self._become_worker,
            self._on_fork,
            self.start_again,
            self.adapters,
        )

    def _become_worker(self, name: str) -> None:
        from multiprocessing import parent_process

        parent = parent_process()  # with a fork server, not the process that forked
        log = log_path(self._spool, parent.pid or 0) if parent else self._worker_log
        self.recorder.abandon()
        self._detach_adapters()
        self.generators.take_over(WorkerLog(log, name))

    def start_again(self) -> None:
        """If this is a forked child, it has turned out to do work of its own."""
        for callback in self.on_forked_work if self._forked else ():
            try:
                callback()
            except Exception as error:
                say(f"this process cannot be recorded ({error!r}). The run goes on.")

    def fail(self, error: Exception) -> None:
        if self._context:
            self.recorder.fail(error)
        else:
            self.generators.paused = True
            say(f"recording could not start ({error!r}). The run goes on.")
            pass_on_if_theirs(error)

    def close(self, status: str, reason: str = "") -> None:
        _open_sessions.discard(self)
        try:
            if self._context and not self._forked:
                if status == "complete" and self.recorder.alive:
                    self._record_results()
                self.recorder.close(status, reason)
        finally:
            with _patching:
                self.imports.remove()
                self._detach_adapters()
                self.generators.remove()
                self._savers.remove()
                if self._thread is not None:
                    recorded_threads[self._thread] -= 1
                    self._thread = None

    def _record_results(self) -> None:
        for adapter in self.adapters:
            adapter.finish()
        if self._results:
            self._results.finish(whole_script=self._from_start)

    def _detach_adapters(self) -> None:
        while self.adapters:
            self.adapters.pop().detach()

    def leave_to_parent(self) -> None:
        self._forked = True
        if self._context:
            self.recorder.abandon()
        while self._on_fork:
            self._on_fork.pop()()


def _note_fork() -> None:
    for session in _open_sessions:
        session.others.note_fork()


def _after_fork() -> None:
    global _patching
    _patching = threading.RLock()
    for session in _open_sessions:
        session.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork, after_in_parent=_note_fork)

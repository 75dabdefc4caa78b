"""One capture in one process: what watches the whole process, and a recording for each thread that has a model."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from bisect_repro.adapters.registry import ADAPTERS, adapter_module
from bisect_repro.options import Options
from bisect_repro.outputs import say
from bisect_repro.plan import worker_log_path
from bisect_repro.recording.chance.generators import GeneratorWatch
from bisect_repro.recording.chance.numpy_random import NumpyGenerators
from bisect_repro.recording.chance.outside import OutsideNotes, OutsideWatch
from bisect_repro.recording.chance.python_random import watch_python_random
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.results.marks import Moment
from bisect_repro.recording.results.savers import Save, SaverHooks
from bisect_repro.recording.threads import Task, Threads, Work, sessions_in_thread
from bisect_repro.trace.secrets.scrubber import SecretScrubber

if TYPE_CHECKING:
    from bisect_repro.recording.context import Shared
    from bisect_repro.recording.core.recorder import Recorder
    from bisect_repro.recording.data.workers import WorkerLog
    from bisect_repro.startup.recording import Recording

_open_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_patching = threading.RLock()  # captures and recordings in two threads wrap the same functions


class Session:
    def __init__(self, path: Path, options: Options, spool: Path, *, from_start: bool) -> None:
        self.recordings: dict[Task, Recording] = {}
        self.on_recording: list[Callable[[Recording], None]] = []
        self.on_forked_work: list[Callable[[], None]] = []
        self.imports = ImportWatcher(self.fail)
        self.stacks = Stacks(frameworks={*ADAPTERS, "numpy"})
        self.threads = Threads(self.stacks, self._record_thread, self.fail)
        self.generators = GeneratorWatch(self.stacks, self.threads, self.fail, from_start=from_start)
        self._outside = OutsideWatch(self.stacks, self.fail, lambda: self.generators.paused)
        self._savers = SaverHooks(self.stacks, self._saved)
        self._frameworks: dict[str, ModuleType] = {}  # in the order of their import
        self._shared: Shared | None = None
        self._opened_in: int | None = None
        self._path = path
        self._options = options
        self._spool = spool
        self._from_start = from_start
        self._worker_log = worker_log_path(spool, os.getpid())
        self._forked = False
        self._on_fork: list[Callable[[], None]] = []
        self._compiler_in_use = False

    def open(self) -> None:
        with _patching:
            _open_sessions.add(self)
            self._opened_in = threading.get_ident()
            sessions_in_thread[self._opened_in] += 1
            self._watch_everything()

    def _watch_everything(self) -> None:
        self.threads.install(self.generators.methods, self.imports)
        self._outside.install(self.generators.methods, self.imports)
        self.imports.when_imported("random", self._watch_python)
        self.imports.when_imported("numpy.random", self._watch_numpy)
        self.imports.when_imported("numba.core", self._spare_functions)
        self._savers.install(self.imports)
        self.on_written.append(self._may_be_a_checkpoint)
        self._outside.on_read.append(self._may_be_a_load)
        for framework in ADAPTERS:
            self.imports.when_imported(framework, partial(self._attach, framework))

    def record_statements(self) -> Callable[[], None]:
        """Begin to record the user's statements, if the options ask for that. Returns the function that ends it."""
        if self._options.lines is None:
            return lambda: None
        from bisect_repro.recording.statements.visits import Surroundings, Visits

        around = Surroundings(self.stacks, self._readers_of_tensors, self.generators, self._count_events)
        visits = Visits(self._spool, self._options.lines, around)
        self.imports.when_imported("torch", partial(_hide_from_the_compiler, visits.tracer.callbacks))
        self.on_written.append(visits.writes)
        self.on_recording.append(partial(_tell_of_steps, visits.step_begins))
        visits.start()
        return visits.stop

    def _readers_of_tensors(self) -> list[object]:
        first = self.recordings.get(self.threads.first)
        return [each for each in first.adapters if hasattr(each, "result_reading")] if first else []

    def _count_events(self) -> int:
        first = self.recordings.get(self.threads.first)
        return first.recorder.writer.count if first else 0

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

    @property
    def on_written(self) -> list[Callable[[object, FrameType, int], None]]:
        """Each is called when a file is opened for writing or saved: with its name, the caller, and its size before."""
        return self._outside.on_written

    def moment(self) -> Moment:
        """How far the calling thread's recording has got or, if it has none, the first."""
        task = self.threads.here.task
        recorder = (task and task.recorder) or self.threads.first.recorder
        if recorder is None:
            return Moment()
        return Moment(recorder.training.rank, recorder.steps.number, bool(recorder.steps.clock))

    def _may_be_a_checkpoint(self, file: object, caller: FrameType, _: int) -> None:
        task = self.threads.here.task
        if task and (recording := self.recordings.get(task)):
            recording.context.snapshots.written(file, caller)

    def _may_be_a_load(self, caller: FrameType) -> None:
        task = self.threads.here.task
        if task and (recording := self.recordings.get(task)) and not recording.recorder.steps.number:
            recording.context.snapshots.loaded(caller)

    def _saved(self, save: Save) -> None:
        if not self.generators.paused:
            for callback in self.on_written:
                callback(save.file, save.caller, 0)
        if self.recordings and not self.generators.paused:  # a compiler saves things of its own
            task = self.threads.here.task
            own = self.recordings.get(task) if task else None
            (own if own and own.recorder.training.has_begun else self.first).results.saved(save)

    def _attach(self, framework: str, module: ModuleType) -> None:
        if self._forked:
            if not self.recordings:  # the parent records nothing, as a fork server does not
                self.start_again()
            return
        with _patching:
            recordings = list(self.recordings.values()) or [self.first]
            self._frameworks[framework] = module
            for recording in recordings:
                recording.attach(framework, module)

    @property
    def first(self) -> "Recording":
        """The recording of the thread that opened the capture. It begins when it is first needed."""
        return self.recordings.get(self.threads.first) or self._begin_recording(self.threads.first, self._path)

    def recording_here(self) -> "Recording":
        """The calling thread's recording or, if it cannot have one, the first."""
        first, task = self.first, self.threads.here.task
        self.threads.works_with_a_model(Work.BUILDS)
        return self.recordings.get(task, first) if task else first

    def _record_thread(self, task: Task) -> None:
        with _patching:
            if self.threads.has_stopped or not self.first.recorder.alive:
                return
            path = self._path.with_stem(f"{self._path.stem}-{len(self.recordings)}")
            try:
                recording = self._begin_recording(task, path)
                for framework, module in self._frameworks.items():
                    recording.attach(framework, module)
            except Exception as error:
                self.first.recorder.fail(error)

    def _begin_recording(self, task: Task, path: Path) -> "Recording":
        from bisect_repro.recording.chance.generator_events import GeneratorEvents
        from bisect_repro.recording.context import Adapter, Context, Shared
        from bisect_repro.recording.state.attributes import Attributes
        from bisect_repro.recording.state.snapshots import Snapshots
        from bisect_repro.startup.recording import Recording

        is_first = task is self.threads.first
        recorder = self._new_recorder(path, self.stacks if is_first else self.stacks.for_another_thread())
        events = GeneratorEvents(recorder)
        events.take_over(task.drawer)
        self._shared = self._shared or Shared()
        adapters: list[Adapter] = []
        snapshots = Snapshots(recorder, adapters, self._spool, has_loaded=self._outside.has_read_a_recent_file)
        context = Context(
            recorder=recorder,
            task=task,
            threads=self.threads,
            shared=self._shared,
            generators=self.generators,
            generator_events=events,
            snapshots=snapshots,
            attributes=Attributes(recorder, snapshots),
            imports=self.imports,
            from_start=self._from_start and is_first,
            become_worker=self._become_worker,
            on_fork=self._on_fork,
            start_again=self.start_again,
            adapters=adapters,
        )
        recording = self.recordings[task] = Recording(path, context)
        self.threads.began_recording(task, recorder)
        for callback in self.on_recording:
            callback(recording)
        return recording

    def _new_recorder(self, path: Path, stacks: Stacks) -> "Recorder":
        from bisect_repro.recording.core.recorder import Recorder
        from bisect_repro.recording.data.workers import WorkerLogReader
        from bisect_repro.recording.machine.distributions import DistributionNotes
        from bisect_repro.recording.machine.environment import describe_environment
        from bisect_repro.trace.notes import Environment, RunNote, Times

        recorder = Recorder(path, self._options, stacks)
        recorder.note(RunNote(command=sys.orig_argv, folder=os.getcwd(), from_start=self._from_start))
        recorder.note(Times(started=self._outside.started))
        recorder.note(Environment(describe_environment()))
        recorder.commits.before += [
            OutsideNotes(self._outside, recorder.note).write,
            DistributionNotes(recorder.note).write,
            WorkerLogReader(self._worker_log, recorder.note).copy,
        ]
        return recorder

    def _become_worker(self, name: str) -> "WorkerLog":
        from multiprocessing import parent_process

        from bisect_repro.recording.data.workers import WorkerLog

        parent = parent_process()  # with a fork server, not the process that forked
        log = WorkerLog(worker_log_path(self._spool, parent.pid or 0) if parent else self._worker_log, name)
        self.threads.leave_to_parent()
        for recording in reversed(self.recordings.values()):
            recording.recorder.abandon()
            recording.detach()
        self.threads.here.task = self.threads.first
        self.threads.first.drawer.report_to(log)
        return log

    def start_again(self) -> None:
        """Begin to record a forked child, which has turned out to do work of its own. Does nothing elsewhere."""
        if not self._forked:
            return
        for callback in self.on_forked_work:
            try:
                callback()
            except Exception as error:
                say(f"this process cannot be recorded ({SecretScrubber().error_text(repr(error))}). The run goes on.")

    def fail(self, error: Exception) -> None:
        task = self.threads.here.task
        if recorder := (task and task.recorder) or self.threads.first.recorder:
            recorder.fail(error)
        else:
            self.generators.stopped = True
            say(f"recording could not start ({SecretScrubber().error_text(repr(error))}). The run goes on.")
            pass_on_if_theirs(error)

    def with_a_model(self) -> "list[Recording]":
        """The recordings of further threads that hold results, in the order in which the threads were started."""
        found = [each for each in self.recordings.values() if each.is_of_a_thread and each.recorder.training.has_begun]
        return sorted(found, key=lambda recording: recording.task.order)

    def close(self, status: str, reason: str = "") -> None:
        _open_sessions.discard(self)
        try:
            with _patching:
                self.threads.stop()
            if not self._forked:
                self._close_recordings(status, reason)
        finally:
            with _patching:
                self._remove_hooks()

    def _close_recordings(self, status: str, reason: str) -> None:
        # Several threads fill the script's global variables in an order that their timing decides.
        alone = len(self.with_a_model()) <= 1
        for recording in self.recordings.values():
            if recording.is_of_a_thread and not recording.recorder.training.has_begun:
                recording.recorder.close(status, reason)
                recording.path.unlink(missing_ok=True)
            else:
                claims_globals = self._from_start and (alone or not recording.is_of_a_thread)
                recording.close(status, reason, claims_globals=claims_globals)

    def _remove_hooks(self) -> None:
        self.imports.remove()
        for recording in reversed(self.recordings.values()):
            recording.detach()
        self.generators.remove()
        self._savers.remove()
        if self._opened_in is not None:
            sessions_in_thread[self._opened_in] -= 1
            self._opened_in = None

    def leave_to_parent(self) -> None:
        self._forked = True
        self.threads.leave_to_parent()
        for recording in self.recordings.values():
            recording.recorder.abandon()
        while self._on_fork:
            self._on_fork.pop()()


def _tell_of_steps(step_begins: Callable[[int], None], recording: "Recording") -> None:
    steps = recording.recorder.steps
    steps.on_begin.append(lambda: step_begins(steps.number))


def _hide_from_the_compiler(callbacks: list[Callable[..., object]], _: ModuleType) -> None:
    """Python calls them in the middle of compiled functions."""
    for callback in callbacks:
        adapter_module("torch", "private").hide_from_dynamo(callback, with_what_it_calls=True)


def _note_fork() -> None:
    for session in _open_sessions:
        session.threads.note_fork()


def _after_fork() -> None:
    global _patching
    _patching = threading.RLock()
    for session in _open_sessions:
        session.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork, after_in_parent=_note_fork)

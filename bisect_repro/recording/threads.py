"""Follows the threads that a script starts, and the calls that it hands to pools of threads.

Each is a task. A task gets a recording of its own once it builds or runs a model, and is known across runs by the
line that started it and by its place in the order of starts.
"""

import functools
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from bisect_repro.recording.chance.draws import Drawer
from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.trace.events import Missing, Stack

if TYPE_CHECKING:
    from bisect_repro.recording.core.recorder import Recorder

UNSEEN = "Threads that ran no model were not recorded, apart from their random draws."
_FORKED = "The script forked. What a child process does is not in this capture."

# Each recording holds a file open.
MOST_FROM_ONE_LINE = 64
MOST_RECORDINGS = 256
_MAX_GENERATIONS = 32  # a timer can start its own successor for ever

_EXECUTOR_FILE = "concurrent/futures/thread.py"
_POOL_FILE = "multiprocessing/dummy/__init__.py"

sessions_in_thread: Counter[int] = Counter()  # by thread, how many captures it has opened and not closed


class Work(Enum):
    """What a call shows that its thread does with a model."""

    BUILDS = auto()
    RUNS = auto()


class Task:
    """The life of one thread, or one call in a pool of threads."""

    def __init__(self, parent: "Task | None" = None, started_at: Stack = ()) -> None:
        self.started_at = started_at
        self.order: tuple[int, ...] = ()  # its number among its parent's tasks, after those of its ancestors
        self.after_event = 0  # how many events the first thread had recorded when it set this work going
        self.drawer: Drawer = Drawer(parent.drawer.history if parent else ())
        self.recorder: Recorder | None = None
        self.may_record = True
        self.is_noteworthy = False  # it runs the user's code or a framework's
        self.has_rivals = False  # other threads from the same line run beside it, and may share out the work
        self.is_running = True
        self.error = ""  # the name of what ended it
        self.on_end: list[Callable[[], object]] = []  # called in its own thread
        self._children = 0
        if parent:
            parent._children += 1
            self.order = (*parent.order, parent._children)[:_MAX_GENERATIONS]
            self.after_event = parent.after_event
            if parent.recorder and not parent.order:
                self.after_event = parent.recorder.writer.count

    def descends_from(self, other: "Task") -> bool:
        return self.order[: len(other.order)] == other.order


class Here(threading.local):
    task: Task | None = None  # None in a thread that is older than the capture, or that Python did not start


class Threads:
    def __init__(self, stacks: Stacks, record: Callable[[Task], None], on_error: Callable[[Exception], None]) -> None:
        """`record` is to begin the recording of the calling thread's task."""
        self.here = Here()
        self.first = self.here.task = Task()
        self.recording: tuple[Task, ...] = ()  # the tasks that have a recording and are still running
        self.on_task_begin: list[Callable[[Task], None]] = []  # called in its own thread
        self.has_stopped = False
        self._stacks = stacks
        self._record = record
        self._on_error = on_error
        self._running: set[Task] = set()
        self._recordings: Counter[Stack] = Counter()
        self._noticed: set[str] = set()
        self._unrecorded_model: Stack | None = None  # where the first ran
        self._lock = threading.RLock()

    def install(self, patches: Patches, imports: ImportWatcher) -> None:
        self._notice_older_threads()
        self._watch_starts(patches)
        imports.when_imported("concurrent.futures.thread", functools.partial(self._watch_submissions, patches))

    def _notice_older_threads(self) -> None:
        for thread, innermost in sys._current_frames().items():
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost))
            if thread != threading.get_ident() and any(self._stacks.owner(file) is Owner.USER for file in files):
                self._noticed.add(UNSEEN)

    def _watch_starts(self, patches: Patches) -> None:
        original = threading.Thread.start

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            if thread.ident is None and (task := self._new_task(sys._getframe(1), is_thread=True)):
                self._run_as(task, thread)
            original(thread)

        patches.replace(threading.Thread, "start", start)

    def _run_as(self, task: Task, thread: threading.Thread) -> None:
        """Give a thread a `run` of its own, which takes itself away again as the thread starts."""
        attributes, run = vars(thread), thread.run
        own = {"run": attributes["run"]} if "run" in attributes else {}

        def run_task() -> None:
            attributes.pop("run", None)
            attributes.update(own)
            self._run(task, run)

        attributes["run"] = run_task

    def _watch_submissions(self, patches: Patches, module: ModuleType) -> None:
        original = module.ThreadPoolExecutor.submit

        @functools.wraps(original)
        def submit(executor: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if task := self._new_task(sys._getframe(1), is_thread=False):
                function = functools.partial(self._run, task, function)
            return original(executor, function, *args, **kwargs)

        patches.replace(module.ThreadPoolExecutor, "submit", submit)

    def _new_task(self, caller: FrameType, *, is_thread: bool) -> Task | None:
        """Libraries keep threads for progress bars, queues and logs, and frameworks for parts of one model."""
        parent = self.here.task
        caller = self._past_our_frames(caller)
        file = caller.f_code.co_filename.replace("\\", "/")
        if self.has_stopped or parent is None or (is_thread and file.endswith(_EXECUTOR_FILE)):
            return None
        try:
            asker = self._asker(caller) if file.endswith(_POOL_FILE) or not is_thread else caller.f_code.co_filename
            task = Task(parent, self._stacks.at(caller).frames)
            task.is_noteworthy = self._stacks.owner(asker) is Owner.USER
            is_part_of_a_call = parent.recorder is not None and parent.recorder.scope.model is not None
            task.may_record = not is_part_of_a_call and (task.is_noteworthy or self._stacks.is_plain_library(asker))
            if is_thread:
                self._find_rivals(task)
        except Exception as error:
            self._on_error(error)
            return None
        return task

    def _past_our_frames(self, frame: FrameType) -> FrameType:
        """Another capture's wrappers may lie between us and the caller."""
        while frame.f_back and self._stacks.owner(frame.f_code.co_filename) is Owner.OURS:
            frame = frame.f_back
        return frame

    def _asker(self, frame: FrameType) -> str:
        """The file whose code, through the standard library, has led to this frame."""
        files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        return next((file for file in files if self._stacks.owner(file) in (Owner.USER, Owner.LIBRARY)), __file__)

    def _find_rivals(self, task: Task) -> None:
        with self._lock:
            for other in self._running:
                if other.started_at == task.started_at and other.order[:-1] == task.order[:-1]:
                    other.has_rivals = task.has_rivals = True
            self._running.add(task)

    def _run(self, task: Task, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self.here.task = self.here.task, task
        try:
            if task.may_record:
                self._call_safely([functools.partial(callback, task) for callback in self.on_task_begin])
            return function(*args, **kwargs)
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            task.error = "" if is_clean_exit else type(error).__name__
            raise
        finally:
            self._end(task)
            self.here.task = outer

    def _end(self, task: Task) -> None:
        task.is_running = False
        self._call_safely(task.on_end[::-1])
        with self._lock:
            self._running.discard(task)
            self.recording = tuple(each for each in self.recording if each is not task)
        self._notice_if_unrecorded(task)

    def _call_safely(self, callbacks: list[Callable[[], object]]) -> None:
        try:
            for callback in callbacks:
                callback()
        except Exception as error:
            self._on_error(error)

    def works_with_a_model(self, work: Work) -> None:
        """Begin to record the calling thread or, if that cannot be, note that a model runs unobserved."""
        task = self.here.task
        if self.has_stopped or (task is not None and task.recorder is not None):
            return
        if sessions_in_thread[threading.get_ident()] and task is not self.first:
            return  # it has a capture of its own
        if task is not None and task.may_record and self._has_room_for(task):
            task.may_record = False  # so that a failure is not repeated
            self._record(task)
        is_recorded = task is not None and task.recorder is not None
        if work is Work.RUNS and not is_recorded and self._unrecorded_model is None:
            self._unrecorded_model = self._stacks.at(sys._getframe()).frames

    def _has_room_for(self, task: Task) -> bool:
        with self._lock:
            if self._recordings[task.started_at] >= MOST_FROM_ONE_LINE or self._recordings.total() >= MOST_RECORDINGS:
                return False
            self._recordings[task.started_at] += 1
            return True

    def began_recording(self, task: Task, recorder: "Recorder") -> None:
        with self._lock:
            task.recorder = recorder
            self.recording = (*self.recording, task)
        recorder.commits.before.append(functools.partial(self._declare_gaps, recorder))

    def _declare_gaps(self, recorder: "Recorder") -> None:
        """Note what was not seen of other threads. Every recording gets this, since it may be the only one kept."""
        for text in sorted(self._noticed):
            recorder.gaps.blind_spot(text)
        if self._unrecorded_model is not None:
            recorder.gaps.missing(Missing.THREAD, self._unrecorded_model)

    def passed_by(self) -> None:
        """For a hook that lets the calling thread's work through unrecorded."""
        if self.here.task is None:
            self._noticed.add(UNSEEN)
        else:
            self.here.task.is_noteworthy = True

    @contextmanager
    def acting_for(self, task: Task) -> Iterator[None]:
        """Let the calling thread take the last looks of another's recording."""
        own, self.here.task = self.here.task, task
        try:
            yield
        finally:
            self.here.task = own

    def stop(self) -> None:
        """Begin no further recording, and note the threads that go on unrecorded."""
        self.has_stopped = True
        for task in list(self._running):
            self._notice_if_unrecorded(task)

    def leave_to_parent(self) -> None:
        """Stop in a forked child, where the other threads are gone and one of them may have held the lock."""
        self.has_stopped = True
        self.recording = ()
        self._lock = threading.RLock()

    def note_fork(self) -> None:
        # A loader's workers are left to the adapter that watches them.
        if self._stacks.owner(self._asker(sys._getframe())) is Owner.USER:
            self._noticed.add(_FORKED)

    def _notice_if_unrecorded(self, task: Task) -> None:
        if task.is_noteworthy and not (task.recorder and task.recorder.training.has_begun):
            self._noticed.add(UNSEEN)

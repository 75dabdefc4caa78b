"""The captures of one process: one for each thread or task that sends events."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from bisect_repro.feeds import dl4j, julia, messages
from bisect_repro.feeds.threads import ThreadRecording
from bisect_repro.plan import Plan, process_name
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.machine.environment import describe_machine
from bisect_repro.recording.threads import MOST_FROM_ONE_LINE, MOST_RECORDINGS
from bisect_repro.trace.events import Kind, Missing, Setting, Site, Stack
from bisect_repro.trace.journal import append_note
from bisect_repro.trace.notes import Environment, RunNote, ThreadStart

_FRAMEWORKS = {"dl4j": dl4j.FRAMEWORK, "julia": julia.FRAMEWORK}


class Captures:
    def __init__(self, start: messages.Start, plan: Plan, spool: Path) -> None:
        self.open: dict[int, ThreadRecording] = {}  # the first stays open as long as the process runs
        self._start = start
        self._plan = plan
        self._spool = spool
        self._framework = _FRAMEWORKS[start.hooks]
        self._facts: dict[str, Setting] = describe_machine()
        self._paths: dict[int, Path] = {}
        self._starts: Counter[Stack] = Counter()
        self._started_at: dict[int, Stack] = {}  # of the open threads that are no tasks

    @property
    def recorders(self) -> list[Recorder]:
        return [thread.recorder for thread in self.open.values()]

    def of(self, thread: int) -> ThreadRecording | None:
        """None for a thread beyond the limit."""
        if not self._paths:
            self._open(thread)
        return self.open.get(thread)

    def begin(self, thread: int, started_at: Stack, *, is_task: bool) -> None:
        # A thread that the program has started is never the first, however quick it is.
        self.of(self._start.thread if started_at else thread)
        if thread in self.open:
            return
        first = self.recorders[0]
        self._starts[started_at[:1]] += 1
        if len(self._paths) >= MOST_RECORDINGS or self._starts[started_at[:1]] > MOST_FROM_ONE_LINE:
            first.training.begin()  # so that it is kept, with this note
            first.gaps.missing(Missing.THREAD, started_at)
            return
        self._open(thread).note(ThreadStart(started_at, after_event=first.writer.count))
        if not is_task:
            self._started_at[thread] = started_at
            self._note_rivals(started_at)

    def _note_rivals(self, started_at: Stack) -> None:
        """Threads from one line that overlap may share out their work differently in each run."""
        rivals = [thread for thread, stack in self._started_at.items() if stack == started_at]
        for thread in rivals if len(rivals) > 1 else ():
            self.open[thread].recorder.note(RunNote(pool_worker=True))

    def finish(self, thread: int) -> None:
        if thread in self.open and not self._is_first(thread):
            self._started_at.pop(thread, None)
            self.open.pop(thread).recorder.close("complete")

    def learn(self, facts: dict[str, Setting]) -> None:
        self._facts.update(facts)
        for recorder in self.recorders:
            recorder.note(Environment(facts))

    def _is_first(self, thread: int) -> bool:
        return thread == next(iter(self._paths))

    def _open(self, thread: int) -> Recorder:
        start, options = self._start, self._plan.options
        if options.level == "ops" and not self._framework.advice.has_ops:
            options = replace(options, level="layers")
        part = self._paths[thread] = self._spool / f"part-{process_name(start.process)}-{thread}.h5"
        recorder = Recorder(part, options, Stacks())
        recorder.note(RunNote(command=start.command, folder=start.folder, process=start.process, from_start=True))
        recorder.note(RunNote(looks_at_output=True, digest=start.digest))
        recorder.note(self._framework.advice)
        recorder.note(Environment(dict(self._facts)))
        recorder.training.on_begin.append(partial(self._claim, thread))
        self.open[thread] = ThreadRecording(recorder, self._framework, self._facts)
        return recorder

    def _claim(self, thread: int) -> None:
        place = () if self._is_first(thread) else (thread,)
        claim = partial(self._plan.claim_output, process=self._start.process, thread=place)
        self._paths[thread] = claim(self._spool, self._paths[thread])

    def close(self, status: str, reason: str) -> None:
        self.of(self._start.thread)  # a program with no event may still have output
        for recorder in self.recorders:
            if status == "complete" and recorder.active and not recorder.writer.has_work:
                recorder.emit(Site(Kind.END, "end of the program", recorder.phase), [])
            recorder.close(status, reason)
        if status == "stopped":  # the process is some steps further by now, and so is its output
            for path in self._paths.values():
                append_note(path, RunNote(looks_at_output=False))

    def discard(self) -> None:
        for recorder in self.recorders:
            recorder.close("cut short", "the program records itself")
        for path in self._paths.values():
            path.unlink()

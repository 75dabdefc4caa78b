"""Records the messages of one process: a capture for each thread that sends events."""

import os
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from bisect_repro.feeds import dl4j, julia, messages
from bisect_repro.feeds.frames import SourceFiles
from bisect_repro.feeds.threads import ThreadRecording
from bisect_repro.plan import STOPPED, Plan, process_name
from bisect_repro.recording.chance.draws import Seed, Stream
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.machine.environment import describe_machine
from bisect_repro.recording.stopping import Stopper
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.events import Kind, Seeding, Setting, Site, Stack
from bisect_repro.trace.notes import Environment, RunNote

_FRAMEWORKS = {"dl4j": dl4j.FRAMEWORK, "julia": julia.FRAMEWORK}
_MOST_GENERATORS = 100_000  # a program may make one for each sample


class ProcessRecording:
    def __init__(self, start: messages.Start, feed: Path, plan: Plan, spool: Path) -> None:
        self.is_stopped = False
        self._start = start
        self._feed = feed
        self._plan = plan
        self._spool = spool
        self._framework = _FRAMEWORKS[start.hooks]
        self._stopper = Stopper(plan, spool)
        self._files = SourceFiles(start.folder, start.sources)
        self._facts: dict[str, Setting] = describe_machine()
        self._stacks: dict[int | None, Stack] = {None: ()}
        self._stream = lru_cache(_MOST_GENERATORS)(lambda number: Stream("a generator", Seed(Seeding.UNKNOWN)))
        self._threads: dict[int, ThreadRecording] = {}
        self._paths: dict[int, Path] = {}

    def take(self, message: messages.Message, data: bytes) -> None:
        """`data` is what followed the message's line."""
        match message:
            case messages.Event():
                self._thread(message.thread).event(message, self._stacks[message.stack])
            case messages.Scope():
                self._thread(message.thread).enter(message)
            case messages.Allocated():
                self._thread(message.thread).operands.memory.allocate(message.block)
            case messages.Bytes():
                self._thread(message.thread).operands.waiting_bytes.append(data)
            case messages.Step():
                self._step(message)
            case messages.Drew():
                self._drew(message)
            case messages.Seeded():
                self._seeded(message)
            case messages.Frames():
                self._stacks[message.number] = tuple(self._files.frame(*frame) for frame in message.frames)
            case messages.Facts():
                self._facts.update(message.values)
                self._note_in_all(Environment(message.values))
            case messages.Unseen():
                self._thread(message.thread).recorder.gaps.blind_spot(message.text)

    def _step(self, message: messages.Step) -> None:
        thread = self._thread(message.thread)
        thread.step(message)
        if not (thread.recorder.alive and self._stopper.is_due(thread.recorder)):
            return
        # The process is some steps further by now, and so is its output.
        self._note_in_all(RunNote(looks_at_output=False))
        thread.recorder.close("stopped", f"it was stopped after {thread.recorder.steps.number} steps")
        self.is_stopped = not any(recorder.alive and recorder.training.has_begun for recorder in self._recorders())
        if self.is_stopped:
            (self._spool / STOPPED).touch()
            self._feed.with_suffix(".stop").touch()

    def _seeded(self, message: messages.Seeded) -> None:
        seed = Seed(message.how, self._stacks[message.stack], message.value, message.via)
        stream = self._stream(message.generator)
        stream.name, stream.seed = message.name, seed
        if message.thread in self._threads:
            self._threads[message.thread].drawer.seeded(stream, seed)

    def _drew(self, message: messages.Drew) -> None:
        stream, stack = self._stream(message.generator), self._stacks[message.stack]
        if message.recorded:
            self._thread(message.thread).drew(stream, message, stack)
        for number, thread in self._threads.items():
            if number != message.thread:
                thread.generators.used_by_other_thread(stream, stack, message.thread, recorded=message.recorded)

    def _thread(self, number: int) -> ThreadRecording:
        if number not in self._threads:
            self._threads[number] = ThreadRecording(self._open(number), self._framework, self._facts)
        return self._threads[number]

    def _open(self, thread: int) -> Recorder:
        start, options = self._start, self._plan.options
        if options.level == "ops" and not self._framework.has_ops:
            options = replace(options, level="layers")
        part = self._paths[thread] = self._spool / f"part-{process_name(start.process)}-{thread}.h5"
        recorder = Recorder(part, options, Stacks())
        recorder.note(RunNote(command=start.command, folder=start.folder, process=start.process, from_start=True))
        recorder.note(RunNote(looks_at_output=True))
        if start.digest:
            recorder.note(RunNote(digest=start.digest))
        recorder.note(self._framework.advice)
        recorder.note(Environment(dict(self._facts)))
        recorder.training.on_begin.append(partial(self._claim, thread))
        return recorder

    def _claim(self, thread: int) -> None:
        place = (thread,) if thread != min(self._threads) else ()
        claim = partial(self._plan.claim_output, process=self._start.process, thread=place)
        self._paths[thread] = claim(self._spool, self._paths[thread])

    def _recorders(self) -> list[Recorder]:
        return [thread.recorder for thread in self._threads.values()]

    def _note_in_all(self, note: CaptureNote) -> None:
        for recorder in self._recorders():
            recorder.note(note)

    def close(self, status: str, reason: str) -> None:
        if not self._threads:
            self._thread(self._start.thread)
        for recorder in self._recorders():
            if status == "complete" and recorder.active and not recorder.writer.has_work:
                recorder.emit(Site(Kind.END, "end of the program", recorder.phase), [])
            recorder.close(status, reason)

    def fail(self, error: Exception) -> None:
        for recorder in self._recorders():
            recorder.fail(error)

    def discard(self) -> None:
        for recorder in self._recorders():
            recorder.close("cut short", "the program records itself")
        for path in self._paths.values():
            os.unlink(path)

"""Gives each message of one process to the part that records it."""

from functools import lru_cache
from pathlib import Path

from bisect_repro.feeds import messages
from bisect_repro.feeds.captures import Captures
from bisect_repro.feeds.frames import SourceFiles
from bisect_repro.feeds.threads import ThreadRecording
from bisect_repro.plan import STOPPED, Plan
from bisect_repro.recording.chance.draws import Seed, Stream
from bisect_repro.recording.stopping import Stopper
from bisect_repro.trace.events import Seeding, Stack

_MOST_GENERATORS = 100_000  # a program may make one for each sample


class ProcessRecording:
    def __init__(self, start: messages.Start, feed: Path, plan: Plan, spool: Path) -> None:
        self.captures = Captures(start, plan, spool)
        self.is_stopped = False
        self._feed = feed
        self._spool = spool
        self._stopper = Stopper(plan, spool)
        self._files = SourceFiles(start.folder, start.sources)
        self._stacks: dict[int | None, Stack] = {None: ()}
        self._stream = lru_cache(_MOST_GENERATORS)(lambda number: Stream("a generator", Seed(Seeding.UNKNOWN)))

    def take(self, message: messages.Message, data: bytes) -> None:
        """`data` is what followed the message's line."""
        match message:
            case messages.Frames():
                self._stacks[message.number] = tuple(self._files.frame(*frame) for frame in message.frames)
            case messages.Facts():
                self.captures.learn(message.values)
            case messages.Began():
                self.captures.begin(message.thread, self._stacks[message.stack], is_task=message.is_task)
            case messages.Finished():
                self.captures.finish(message.thread)
            case messages.Seeded():
                self._seeded(message)
            case messages.Drew():
                self._drew(message)
            case _ if thread := self.captures.of(message.thread):
                self._in_thread(thread, message, data)

    def _in_thread(self, thread: ThreadRecording, message: messages.Message, data: bytes) -> None:
        match message:
            case messages.Event():
                thread.event(message, self._stacks[message.stack])
            case messages.Scope():
                thread.enter(message)
            case messages.Allocated():
                thread.operands.memory.allocate(message.block)
            case messages.Bytes():
                thread.operands.waiting_bytes.append(data)
            case messages.Step():
                thread.step(message)
                self._stop_if_due(thread)
            case messages.Unseen():
                thread.recorder.gaps.blind_spot(message.text)

    def _stop_if_due(self, thread: ThreadRecording) -> None:
        if not (thread.recorder.alive and self._stopper.is_due(thread.recorder)):
            return
        thread.recorder.close("stopped", f"it was stopped after {thread.recorder.steps.number} steps")
        self.is_stopped = not any(each.alive and each.training.has_begun for each in self.captures.recorders)
        if self.is_stopped:
            (self._spool / STOPPED).touch()
            self._feed.with_suffix(".stop").touch()

    def _seeded(self, message: messages.Seeded) -> None:
        seed = Seed(message.how, self._stacks[message.stack], message.value, message.via)
        stream = self._stream(message.generator)
        stream.name, stream.seed = message.name, seed
        if thread := self.captures.open.get(message.thread):
            thread.drawer.seeded(stream, seed)

    def _drew(self, message: messages.Drew) -> None:
        stream, stack = self._stream(message.generator), self._stacks[message.stack]
        if message.recorded and (own := self.captures.of(message.thread)):
            own.drew(stream, message, stack)
        for number, thread in self.captures.open.items():
            if number != message.thread:
                thread.generators.used_by_other_thread(stream, stack, message.thread, recorded=message.recorded)

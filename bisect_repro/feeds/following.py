"""Reads a feed while its process writes it."""

import contextlib
import io
import threading
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path

import msgspec

from bisect_repro.feeds import messages
from bisect_repro.feeds.process import ProcessRecording
from bisect_repro.plan import Plan
from bisect_repro.stream.files import Growing, Space

_DECODER = msgspec.json.Decoder(messages.Message)
_BUFFER = 2**20


def follow_feed(feed: Path, plan: Plan, spool: Path, done: threading.Event) -> None:
    """Record until the process has ended. `done` is set once the command has."""
    with contextlib.closing(_read(feed, done)) as received:
        start, _ = next(received, (None, b""))
        if not isinstance(start, messages.Start):
            return
        process = ProcessRecording(start, feed, plan, spool)
        try:
            _record(process, received)
        except Exception as error:  # what has been recorded of a long training must not be lost over this
            for recorder in process.captures.recorders:
                recorder.fail(error)
            deque(received, maxlen=0)  # the process would wait for a reader


def _record(process: ProcessRecording, received: Iterator[tuple[messages.Message, bytes]]) -> None:
    for message, data in received:
        if isinstance(message, messages.Withdrawn):
            return process.captures.discard()
        if isinstance(message, messages.End):
            return process.captures.close("cut short" if message.error else "complete", message.error)
        process.take(message, data)
        if process.is_stopped:
            return process.captures.close("stopped", "it was stopped with its other threads")
    return process.captures.close("cut short", "its process was killed, or is still running")


def _read(feed: Path, done: threading.Event) -> Generator[tuple[messages.Message, bytes], None, None]:
    """Each whole message, with the bytes that follow it. The space that they took is given back."""
    with (
        io.BufferedReader(Growing(feed, done), _BUFFER) as file,
        feed.open("r+b") as writable,
        feed.with_suffix(".read").open("wb") as progress,
    ):
        space, position, reported = Space(writable), 0, 0
        while (line := file.readline()).endswith(b"\n"):
            message = _DECODER.decode(line)
            size = message.size if isinstance(message, messages.Bytes) else 0
            data = file.read(size)
            if len(data) < size:
                return
            position += len(line) + size
            if position > reported + _BUFFER:
                reported = progress.truncate(position)  # a hole, which takes no space
                space.give_back(position)
            yield message, data

"""Reads one stream from its first line to its last, into one capture."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bisect_repro.errors import BisectReproError, UsageError
from bisect_repro.options import Options
from bisect_repro.outputs import drafting
from bisect_repro.plan import Plan
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.stream.fields import LineError, NotJsonError, parse
from bisect_repro.stream.files import Lines, MissingBytesError, RawBytes
from bisect_repro.stream.records import Records
from bisect_repro.trace.notes import RunNote


class StreamError(BisectReproError):
    """A stream breaks its format. The message names the line."""


class Imported(NamedTuple):
    steps: int
    events: int
    status: str
    reason: str


def import_stream(stream: Path, output: Path, options: Options) -> Imported:
    """Turn a stream into a capture. The capture appears only if the stream has no fault."""
    if not stream.is_file():
        raise UsageError(f"{stream} {'is not a plain file' if stream.exists() else 'does not exist'}.")
    if stream.suffix == ".bin":
        raise UsageError(
            f"{stream} holds the raw bytes. Name the lines that go with it: {stream.with_suffix('.jsonl')}"
        )
    if output.resolve() in (stream.resolve(), stream.resolve().with_suffix(".bin")):
        raise UsageError(f"{output} is part of the stream. Name another file to write.")
    done = threading.Event()
    done.set()
    with drafting(output) as draft:
        recorder = Recorder(draft, options, Stacks())
        imported = _read_into(recorder, stream, done)
        if not recorder.training.has_begun:
            where = " in the steps chosen" if options.steps else ""
            raise StreamError(f"{stream} holds no tensor{where}, so there is nothing to import.")
    return imported


def follow_stream(stream: Path, plan: Plan, spool: Path, done: threading.Event) -> None:
    """Import a stream while a launched command writes it."""
    part = stream.with_suffix(".h5")
    recorder = Recorder(part, plan.options, Stacks())
    recorder.note(RunNote(from_start=True))
    recorder.training.on_begin.append(lambda: plan.claim_output(spool, part))

    def enough() -> str:
        if plan.stop_after is None or recorder.steps.number < plan.stop_after:
            return ""
        (spool / "stopped").touch()
        return f"it was stopped after {plan.stop_after} steps"

    try:
        _read_into(recorder, stream, done, live=True, enough=enough)
    except StreamError as error:
        raise StreamError("The command's stream " + str(error).removeprefix(f"{stream.parent}{os.sep}")) from None


def _read_into(
    recorder: Recorder, stream: Path, done: threading.Event, *, live: bool = False, enough: Callable[[], str] = str
) -> Imported:
    """Reads until `done` is set and nothing is left, or `enough` gives a reason to stop. Closes the recorder.

    A `live` stream is ours, and its bytes are thrown away as they are read.
    """
    with (
        contextlib.closing(Lines(stream, done)) as lines,
        contextlib.closing(RawBytes(stream.resolve().with_suffix(".bin"), done, release=live)) as raw,
    ):
        records = Records(recorder, raw)
        status, reason = "cut short", "its stream could not be read to the end"
        try:
            status, reason = _read(lines, records, enough, stream)
            recorder.commits.now()
        except OSError as error:
            if not live:
                recorder.abandon()
                raise
            recorder.fail(error)
            with contextlib.suppress(LineError, OSError):  # read on, which frees the space that the stream takes
                _read(lines, records, enough, stream)
        except LineError as error:
            raise _at(stream, lines.number, error) from None
        finally:
            recorder.close(status, reason)
    if recorder.writer.pending and not live:
        raise BisectReproError(f"The capture of {stream} could not be written.")
    return Imported(recorder.steps.number, recorder.writer.count, status, reason)


def _read(lines: Lines, records: Records, enough: Callable[[], str], stream: Path) -> tuple[str, str]:
    for line in lines:
        try:
            records.take(parse(line))
        except NotJsonError:
            if line.endswith("\n") or records.ending or not records.started:
                raise
            return "cut short", f"its stream breaks off in line {lines.number}"
        except MissingBytesError as error:
            number = lines.number
            if any(map(_is_end, lines)):  # the writer lived to the end, so the bytes were lost later
                raise _at(stream, number, error) from None
            return "cut short", f"its stream lacks the bytes of line {number}"
        if reason := enough():
            return "stopped", reason
    return records.ending or ("cut short", "its stream has no end line: it was killed, or is still running")


def _is_end(line: str) -> bool:
    try:
        return bool(parse(line).get("type") == "end")
    except LineError:
        return False


def _at(stream: Path, number: int, error: LineError) -> StreamError:
    text = str(error)
    return StreamError(f"{stream}, line {number}: {text}{'' if text.endswith(('.', '?')) else '.'}")

"""Completes the captures of a command that has ended, with what only its launcher knows."""

import gc
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from bisect_repro.collecting.collect import Collector
from bisect_repro.errors import CaptureFileError
from bisect_repro.launch.ended import Captured, Ended, describe_status
from bisect_repro.launch.spool import Spool
from bisect_repro.outputs import other_ranks, say
from bisect_repro.plan import Plan
from bisect_repro.recording.statements.storing import add_statements
from bisect_repro.source.notes import add_source_notes
from bisect_repro.trace.events import Kind, Missing
from bisect_repro.trace.journal import append_data, append_note
from bisect_repro.trace.notes import BlindSpot, End, Exit, MissingResult, OutputNote
from bisect_repro.trace.output import Maker
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_Answer = TypeVar("_Answer")


def finish(spool: Spool, plan: Plan, ended: Ended) -> Captured:
    files = _collect(spool, plan, ended)
    size = _size(files[0]) if files else None
    if size is None:
        return Captured(ended.status, [], spool.why_nothing_was_recorded(), was_interrupted=bool(ended.signals))
    for file in files:
        add_source_notes(file)
    if plan.options.lines:
        add_statements(files, spool.folder)
    ranks = set(other_ranks(Path(plan.output)).values())
    if others := [file.name for file in files[1:] if file not in ranks]:
        append_note(files[0], End(other_processes=others))
    if reason := _why_it_ended_badly(ended):
        for file in files:
            append_note(file, Exit(ended.status, reason))
    return Captured(ended.status, files, "", *size, was_interrupted=bool(ended.signals))


def _why_it_ended_badly(ended: Ended) -> str:
    if ended.status:
        return describe_status(ended.status)
    return f"it was sent {signal.Signals(ended.signals[0]).name}" if ended.signals else ""


def _collect(spool: Spool, plan: Plan, ended: Ended) -> list[Path]:
    """Give the captures their names, and add to the first what the command printed and wrote."""
    spool.settle_names(_trains)
    workers = spool.workers()
    if spool.claimed() and workers:
        first = spool.claimed()[0]
        append_note(first, BlindSpot("Worker processes ran a model without training it, and were not kept."))
        append_note(first, MissingResult(Missing.WORKER, ()))
    if not spool.claimed():
        for part in list(filter(_has_work, workers)) or islice(filter(_has_work, spool.unclaimed()), 1):
            plan.claim_output(spool.folder, part)
    if files := spool.claimed():
        _add_output(files[0], spool, plan, ended)
        return files
    # A program that used no framework is worth a capture if it put anything out.
    idle = max(filter(_size, spool.unclaimed()), key=_claim_to_be_the_program, default=None)
    if idle and _add_output(idle, spool, plan, ended):
        plan.claim_output(spool.folder, idle)
    return spool.claimed()


def _claim_to_be_the_program(part: Path) -> tuple[bool, tuple[int, int]]:
    """Python often has Java do its work, as with Spark, and Java seldom Python."""
    return bool(_ask(lambda run: run.is_of_python, part)), _size(part) or (0, 0)


def _add_output(capture: Path, spool: Spool, plan: Plan, ended: Ended) -> bool:
    """Returns whether the command printed or wrote anything, beyond the message with which it failed."""
    try:
        with Reader(capture) as run, _without_collecting_garbage():
            failed_by_itself = ended.status > 0 and not ended.signals
            if not (run.looks_at_output and (run.finished or failed_by_itself)):
                return False
            output = Collector(spool.folder, run, ended, dict(plan.edited)).output()
    except CaptureFileError:
        return False
    except Exception as error:  # the capture of a long training must not be lost over this
        say(f"what the command printed and wrote could not be read ({SecretScrubber().error_text(repr(error))}).")
        return False
    append_data(capture, OutputNote, output.encode())
    makers = {output.origins[passage.origin].maker for passage in output.printed.passages}
    return bool(output.files or (Maker.USER in makers if ended.status else makers))


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Thousands of marks make no cycles, and would have the collector search all of NumPy and h5py several times."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _ask(question: Callable[[Reader], _Answer], path: Path) -> _Answer | None:
    """None if the file is no readable capture."""
    try:
        with Reader(path) as run:
            return question(run)
    except CaptureFileError:
        return None


def _trains(path: Path) -> bool:
    return bool(_ask(lambda run: run.counts_updates or run.sites_of(Kind.LOSS).any(), path))


def _has_work(path: Path) -> bool:
    return bool(_ask(lambda run: run.has_work, path))


def _size(path: Path) -> tuple[int, int] | None:
    """The steps and events in a capture, or None if it holds only seedings and draws."""

    def size(run: Reader) -> tuple[int, int] | None:
        return (run.last_step, run.count) if run.count and not run.sites_of(Kind.SEED, Kind.DRAW).all() else None

    return _ask(size, path)

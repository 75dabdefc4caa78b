"""One recorded run of a command."""

import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from bisect_repro.collecting.collect import Collector
from bisect_repro.errors import CaptureFileError
from bisect_repro.experiments.streams import following_streams
from bisect_repro.launch import earlier
from bisect_repro.launch.revision import describe_revision
from bisect_repro.launch.spool import Spool
from bisect_repro.launch.taps import Ended
from bisect_repro.outputs import say
from bisect_repro.plan import Plan
from bisect_repro.recording.statements.storing import add_statements
from bisect_repro.source.notes import add_source_notes
from bisect_repro.trace.events import Kind, Missing
from bisect_repro.trace.journal import append_data, append_note
from bisect_repro.trace.notes import BlindSpot, End, Exit, MissingResult, OutputNote
from bisect_repro.trace.ranks import other_ranks
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Captured:
    status: int  # the exit status, or minus the signal
    files: list[Path]  # one for each process that trained, the main one first
    problem: str  # why there is none
    steps: int = 0
    events: int = 0


def capture_command(plan: Plan, run: Callable[[Mapping[str, str]], Ended], signals: Sequence[int] = ()) -> Captured:
    """Capture a command. `run` starts it with the given environment, and waits for its end."""
    output = Path(plan.output)
    with Spool(replace(plan, revision=describe_revision())) as spool:
        replaced = earlier.set_aside(output) if plan.replace else []
        try:
            with following_streams(spool, plan):
                ended = run(spool.environment())
            status = ended.status
            files = _collect(spool, plan, ended)
            size = _size(files[0]) if files else None
            if size is None:
                return Captured(status, [], spool.why_nothing_was_recorded())
            for file in files:
                add_source_notes(file)
            if plan.options.lines:
                add_statements(files, spool.folder)
            earlier.discard(replaced)
        finally:
            _say_what_was_kept(replaced)
    ranks = set(other_ranks(output).values())
    if others := [file.name for file in files[1:] if file not in ranks]:
        append_note(files[0], End(other_processes=others))
    if status or signals:
        for file in files:
            reason = describe_status(status) if status else f"it was sent {signal.Signals(signals[0]).name}"
            append_note(file, Exit(status, reason))
    return Captured(status, files, "", *size)


def _say_what_was_kept(replaced: Sequence[Path]) -> None:
    kept = [file.name for file in replaced if file.exists()]
    if kept:
        say(f"this run made no capture to replace the earlier one, which is now {', '.join(kept)}.")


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
    idle = max(filter(_size, spool.unclaimed()), key=lambda part: _size(part) or (0, 0), default=None)
    if idle and not ended.status and _add_output(idle, spool, plan, ended):
        plan.claim_output(spool.folder, idle)
    return spool.claimed()


def _add_output(capture: Path, spool: Spool, plan: Plan, ended: Ended) -> bool:
    """Returns whether the command printed or wrote anything."""
    try:
        with Reader(capture) as run:
            if not (run.looks_at_output and run.finished):
                return False
            output = Collector(spool.folder, run, ended, dict(plan.edited)).output()
    except CaptureFileError:
        return False
    except Exception as error:  # the capture of a long training must not be lost over this
        say(f"what the command printed and wrote could not be read ({SecretScrubber().error_text(repr(error))}).")
        return False
    append_data(capture, OutputNote, output.encode())
    return bool(output.printed.passages or output.files)


def describe_status(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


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

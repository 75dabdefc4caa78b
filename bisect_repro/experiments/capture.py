"""One recorded run of a command."""

import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from bisect_repro.errors import CaptureFileError
from bisect_repro.experiments.streams import following_streams
from bisect_repro.launch import earlier
from bisect_repro.launch.revision import describe_revision
from bisect_repro.launch.spool import Spool
from bisect_repro.outputs import say
from bisect_repro.plan import Plan
from bisect_repro.trace.events import Kind, Missing
from bisect_repro.trace.journal import append_note
from bisect_repro.trace.notes import BlindSpot, End, Exit, MissingResult
from bisect_repro.trace.ranks import other_ranks
from bisect_repro.trace.reader import Reader


@dataclass(frozen=True)
class Captured:
    status: int  # the exit status, or minus the signal
    files: list[Path]  # one for each process that trained, the main one first
    problem: str  # why there is none
    steps: int = 0
    events: int = 0


def capture_command(plan: Plan, run: Callable[[Mapping[str, str]], int], signals: Sequence[int] = ()) -> Captured:
    """Capture a command. `run` starts it with the given environment, waits, and returns its status."""
    output = Path(plan.output)
    with Spool(replace(plan, revision=describe_revision())) as spool:
        replaced = earlier.set_aside(output) if plan.replace else []
        try:
            with following_streams(spool, plan):
                status = run(spool.environment())
            files = _collect(spool, plan)
            size = _size(files[0]) if files else None
            if size is None:
                return Captured(status, [], spool.why_nothing_was_recorded())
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


def _collect(spool: Spool, plan: Plan) -> list[Path]:
    spool.settle_names(_trains)
    workers = spool.workers()
    if files := spool.claimed():
        if workers:
            append_note(files[0], BlindSpot("Worker processes ran a model without training it, and were not kept."))
            append_note(files[0], MissingResult(Missing.WORKER, ()))
        return files
    for part in list(filter(_size, workers)) or islice(filter(_size, spool.unclaimed()), 1):
        plan.claim_output(spool.folder, part)
    return spool.claimed()


def _trains(path: Path) -> bool:
    try:
        with Reader(path) as run:
            return run.counts_updates or bool(run.sites_of(Kind.LOSS).any())
    except CaptureFileError:
        return False


def describe_status(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


def _size(path: Path) -> tuple[int, int] | None:
    """The steps and events in a capture, or None if it holds no tensor work."""
    try:
        with Reader(path) as run:
            has_work = run.count and not run.sites_of(Kind.SEED, Kind.DRAW).all()
            return (run.last_step, run.count) if has_work else None
    except CaptureFileError:
        return None

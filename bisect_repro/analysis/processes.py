"""Compares every training process of two commands, and reports the first that differs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bisect_repro.analysis import missing
from bisect_repro.analysis.outcome import Gather, Outcome, Progress, with_missing
from bisect_repro.analysis.ranks import WORST_FIRST, Files, diagnose_ranks
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.findings import Verdict
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Kind, Missing
from bisect_repro.trace.ranks import further_processes, rank_files
from bisect_repro.trace.reader import Reader

Compare = Callable[[Files, Files], Outcome]


def diagnose_commands(
    a: Path,
    b: Path,
    *,
    offset: int | None = None,
    tolerance: Tolerance | None = None,
    progress: Progress = lambda *_: None,
    gather: Gather | None = None,
) -> Outcome:
    """Compare the captures of two commands, with all their ranks and further training processes."""
    compare = partial(diagnose_ranks, offset=offset, tolerance=tolerance, progress=progress, gather=gather)
    first_a, first_b = rank_files(a), rank_files(b)
    processes_a: list[Files] = [first_a, *further_processes(first_a)]
    processes_b: list[Files] = [first_b, *further_processes(first_b)]
    if len(processes_a) == len(processes_b) == 1:
        return compare(first_a, first_b)
    return _compare_all(processes_a, _in_order_of(processes_a, processes_b), compare)


def _compare_all(processes_a: list[Files], processes_b: list[Files], compare: Compare) -> Outcome:
    outcomes: list[Outcome] = []
    entries: list[missing.Entry] = []
    for number, (a, b) in enumerate(zip(processes_a, processes_b, strict=False), 1):
        if not (a and b):
            entries.append(missing.process_not_compared(number, "its capture is not beside that of the first"))
            continue
        try:
            outcome = compare(a, b)
        except NotComparableError as error:
            if number == 1:
                raise
            entries.append(missing.process_not_compared(number, str(error).rstrip(".")))
            continue
        if outcome.findings and _may_be_other_tasks(a, outcome):
            entries.append(_pool_workers_differ(number))
            outcome = replace(outcome, verdict=Verdict.INCOMPLETE, findings=[])
        elif outcome.findings:
            return _placed(outcome, number, len(processes_a))
        outcomes.append(outcome)
    entries += _in_one_run_only(processes_a, processes_b)
    summed = _summed(outcomes)
    known = {entry["reason"] for entry in summed.missing}
    return with_missing(summed, [entry for entry in entries if entry["reason"] not in known])


def _summed(outcomes: list[Outcome]) -> Outcome:
    worst = min(outcomes, key=lambda outcome: WORST_FIRST.index(outcome.verdict))
    totals = {name: sum(outcome.compared[name] for outcome in outcomes) for name in ("steps", "ops", "layers")}
    return replace(
        worst,
        compared=worst.compared | totals | {"processes": len(outcomes)},
        unobserved=list(dict.fromkeys(note for outcome in outcomes for note in outcome.unobserved)),
        warnings=[warning for outcome in outcomes for warning in outcome.warnings],
    )


def _placed(outcome: Outcome, number: int, count: int) -> Outcome:
    line = f"This is training process {number} of {count}, in the order that they started."
    first, *others = outcome.findings
    findings = [replace(first, evidence=[*first.evidence, line]), *others]
    return replace(outcome, findings=findings, compared=outcome.compared | {"process": number})


def _in_one_run_only(processes_a: list[Files], processes_b: list[Files]) -> list[missing.Entry]:
    """One that only saved tensors may have filled a cache, which the other run found filled."""
    if len(processes_a) == len(processes_b):
        return []
    unpaired = [*processes_a[len(processes_b) :], *processes_b[len(processes_a) :]]
    if all(files and not _has_a_model(files) for files in unpaired):
        return []
    text = (
        f"Run A has {len(processes_a)} training processes and run B has {len(processes_b)}, so the last were not "
        "compared. Find why one command started more."
    )
    return [missing.entry(Missing.PROCESS, text)]


def _has_a_model(files: Files) -> bool:
    with Reader(files[min(files)]) as run:
        return bool(run.last_step or run.sites_of(Kind.LAYER, Kind.RECORD).any())


def _in_order_of(processes_a: list[Files], processes_b: list[Files]) -> list[Files]:
    """A pool hands its tasks to whichever worker is free, so its workers are paired by how their work begins."""
    ordered = list(processes_b)
    starts = [_start_of_pool_worker(files) for files in ordered]
    settled: set[int] = set()
    for place, files in enumerate(processes_a[: len(ordered)]):
        start = _start_of_pool_worker(files)
        matches = [other for other, theirs in enumerate(starts) if theirs == start and other not in settled]
        if start is None or starts[place] is None or not matches:
            continue
        other = place if place in matches else matches[0]
        ordered[place], ordered[other] = ordered[other], ordered[place]
        starts[place], starts[other] = starts[other], starts[place]
        settled.add(place)
    return ordered


def _start_of_pool_worker(files: Files) -> int | None:
    """The digest of its first step. None for a process that is no worker of a pool."""
    if not files:
        return None
    with Reader(files[min(files)]) as run:
        return run.steps[min(run.steps)].digest if run.is_pool_worker and run.steps else None


def _may_be_other_tasks(files: Files, outcome: Outcome) -> bool:
    """A generator with no seed is a fault whichever task it served. Any other difference may be one of tasks."""
    return _start_of_pool_worker(files) is not None and not outcome.findings[0].suspects


def _pool_workers_differ(number: int) -> missing.Entry:
    text = (
        f"Training process {number} differs, but it is a worker of a pool, which may have given it other tasks in "
        "each run. Capture both runs with a pool of one worker."
    )
    return missing.entry(Missing.POOL, text)

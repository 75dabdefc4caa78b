"""The whole comparison of two commands: their events and, if those agree, what they printed and wrote."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bisect_repro.analysis import missing
from bisect_repro.analysis.lining_up import line_up
from bisect_repro.analysis.outcome import Gather, Outcome, Progress, with_missing
from bisect_repro.analysis.output import OutputVerdict, Settled
from bisect_repro.analysis.processes import diagnose_processes
from bisect_repro.analysis.ranks import Request
from bisect_repro.comparison.limits import LIMITS
from bisect_repro.comparison.output.differences import Difference, Limit
from bisect_repro.comparison.output.documents import OutputComparison, terms_of
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.findings import Verdict
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Missing
from bisect_repro.trace.ranks import is_first_of_its_command, rank_files
from bisect_repro.trace.reader import Reader


class OutputDifferences(NamedTuple):
    differences: list[Difference]
    lines: int  # that were compared
    files: int
    unseen: list[str]


CompareOutput = Callable[[Runs, Limit | None, Outcome], OutputDifferences]


def _compare_captured_output(runs: Runs, limit: Limit | None, outcome: Outcome) -> OutputDifferences:
    a, b = runs.a.output(), runs.b.output()
    if a is None or b is None:
        raise NotComparableError("One of these captures was unpacked from a baseline, and has no output of its own.")
    terms = terms_of(runs.a, runs.b, (a, b), runs.offset)
    terms = replace(terms, limit=limit, saves_were_measured=saves_were_measured(outcome))
    comparison = OutputComparison(a, b, terms, runs.offset)
    differences = comparison.differences()
    return OutputDifferences(differences, comparison.lines_paired, comparison.files_paired, [*a.unseen, *b.unseen])


def saves_were_measured(outcome: Outcome) -> bool:
    return bool(outcome.tolerance and outcome.tolerance["first_bit_difference"])


def diagnose_commands(
    a: Path,
    b: Path,
    *,
    offset: int | None = None,
    tolerance: Tolerance | None = None,
    progress: Progress = lambda *_: None,
    gather: Gather | None = None,
    held: ExitStack | None = None,
    settled: Settled | None = None,
    compare_output: CompareOutput = _compare_captured_output,
) -> Outcome:
    """Compare the captures of two commands, with all their ranks and further training processes and threads.

    With `held`, the captures behind each finding stay open until that closes, so that it can be decided again.
    """
    files_a, files_b = rank_files(a), rank_files(b)
    outcome = diagnose_processes(Request(offset, tolerance, progress, gather, held), files_a, files_b)
    # Each machine's launcher gives its output to the first rank there.
    for rank in files_a.keys() & files_b.keys():
        if outcome.findings:
            break
        with ExitStack() as opened:
            run_a, run_b = (opened.enter_context(Reader(files[rank])) for files in (files_a, files_b))
            outcome = _with_output(outcome, run_a, run_b, tolerance, settled or Settled(), compare_output)
            if outcome.findings and held:
                held.enter_context(opened.pop_all())
    return outcome


def _with_output(
    outcome: Outcome, a: Reader, b: Reader, tolerance: Tolerance | None, settled: Settled, compare: CompareOutput
) -> Outcome:
    if not (a.looks_at_output and b.looks_at_output):
        return outcome
    if not (a.has_output and b.has_output):
        return _without_output(outcome, a, b) if a.finished and b.finished else outcome
    if outcome.is_by_name:
        note = "What the runs print and write was not compared, since each does its work in another way."
        return outcome if tolerance and tolerance.only else replace(outcome, unobserved=[*outcome.unobserved, note])
    runs, _ = line_up(a, b, outcome.compared["step_offset"], tolerance)
    if not (runs.same_length and a.status == b.status):
        return outcome
    found = compare(runs, _limit_of(tolerance, outcome), outcome)
    outcome = replace(
        outcome,
        compared=outcome.compared | {"printed_lines": found.lines, "files": found.files},
        unobserved=list(dict.fromkeys([*outcome.unobserved, *found.unseen])),
    )
    outcome = OutputVerdict(runs, settled, is_tolerant=tolerance is not None).added_to(outcome, found.differences)
    has_work = (a.has_work and b.has_work) or outcome.compared["ops"] or outcome.compared["layers"]
    if outcome.findings or has_work or found.lines or found.files:
        return outcome
    text = "The runs share no op, no printed line and no file. They seem to be unrelated programs."
    return with_missing(outcome, [missing.entry(Missing.ONE_RUN, text)])


def _without_output(outcome: Outcome, a: Reader, b: Reader) -> Outcome:
    for run in (a, b):
        is_lost = not run.has_output and not run.rank and is_first_of_its_command(run.path)
        if is_lost and outcome.verdict is not Verdict.INCOMPLETE:
            text = f"{os.fspath(run.path)} lacks what its command printed and wrote, as when the disk was full."
            return with_missing(outcome, [missing.entry(Missing.UNREAD, text)])
    return outcome


def _limit_of(tolerance: Tolerance | None, outcome: Outcome) -> Limit | None:
    """A printed number has no dtype, so it gets the limit of the tensors that it is made from."""
    if tolerance is None:
        return None
    if tolerance.rtol is not None or tolerance.atol is not None:
        return Limit(tolerance.rtol or 0.0, tolerance.atol or 0.0)
    of_tensors = outcome.tolerance and outcome.tolerance["limit"]
    return Limit(max(of_tensors or 0.0, LIMITS["float32"]))

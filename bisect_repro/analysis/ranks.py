"""Compares two runs rank by rank, and reports the rank where a difference began, not those that it spread to."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from bisect_repro.analysis.layouts import diagnose_layouts
from bisect_repro.analysis.lining_up import line_up
from bisect_repro.analysis.missing import missing_results
from bisect_repro.analysis.outcome import Gather, Outcome, Progress, diagnose, verdict_of
from bisect_repro.comparison.replicas import Snapshots, find_drift, last_snapshots
from bisect_repro.comparison.scan import Scanner
from bisect_repro.comparison.survey import Beginning, Sent, beginning, differing_sends
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Finding, Verdict
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.errors import NotComparableError, UsageError
from bisect_repro.trace.ranks import rank_in_name
from bisect_repro.trace.reader import Reader

Files = Mapping[int, Path]
WORST_FIRST = (Verdict.DIVERGED, Verdict.INCOMPLETE, Verdict.EQUIVALENT, Verdict.IDENTICAL)


@dataclass(frozen=True)
class Survey:
    verdict: Verdict
    beginning: Beginning | None
    noticed: float  # the step
    ops: int
    layers: int
    snapshots: tuple[Snapshots, Snapshots]


class Request(NamedTuple):
    """How to compare, as `diagnose_commands` was told."""

    offset: int | None
    tolerance: Tolerance | None
    progress: Progress
    gather: Gather | None
    held: ExitStack | None


def diagnose_ranks(request: Request, a: Files, b: Files) -> Outcome:
    in_pieces = diagnose_layouts(a, b, request.tolerance, request.progress, request.gather)
    return in_pieces or _Ranks(request, a, b).outcome()


class _Ranks:
    def __init__(self, request: Request, a: Files, b: Files) -> None:
        self._files = a, b
        self._offset, self._tolerance, self._progress, self._gather, self._held = request
        self._shared = [rank for rank in a if rank in b]
        if not self._shared:
            raise NotComparableError(f"The runs share no rank: A has {name_ranks(a)}, and B has {name_ranks(b)}.")

    def outcome(self) -> Outcome:
        if len(self._shared) == 1:
            return self._with_missing_ranks(self._diagnose(self._shared[0]))
        surveys = self._survey()
        outcome = self._worst_within_tolerance(surveys) if self._tolerance else self._from_origin(surveys)
        compared = outcome.compared | {"ranks": len(surveys)}
        if not self._tolerance:
            compared["ops"] = sum(survey.ops for survey in surveys.values())
            compared["layers"] = sum(survey.layers for survey in surveys.values())
        drifts = [
            describe_drift(f"In run {side}", files, {rank: each.snapshots[which] for rank, each in surveys.items()})
            for which, (side, files) in enumerate(zip("AB", self._files, strict=True))
        ]
        return self._with_missing_ranks(
            replace(outcome, compared=compared, warnings=[*outcome.warnings, *filter(None, drifts)])
        )

    @contextmanager
    def _open(self, rank: int, progress: Progress = lambda *_: None) -> Iterator[tuple[Reader, Reader]]:
        def read(path: Path) -> Reader:
            return Reader(
                path, progress(f"Reading {path.name}", path.stat().st_size if os.path.isfile(path) else 0, "B")
            )

        with read(self._files[0][rank]) as a, read(self._files[1][rank]) as b:
            if os.path.samefile(a.path, b.path):
                raise UsageError(
                    f"{a.path} and {b.path} are the same file. Capture the run a second time, and compare the two."
                )
            yield a, b

    def _diagnose(self, rank: int, also_counts: int | None = None) -> Outcome:
        with ExitStack() as opened:
            a, b = opened.enter_context(self._open(rank, self._progress))
            outcome = diagnose(
                a,
                b,
                offset=self._offset,
                tolerance=self._tolerance,
                progress=self._progress,
                gather=self._gather,
                also_counts=also_counts,
            )
            if outcome.findings and self._held:
                self._held.enter_context(opened.pop_all())
        return outcome

    def _survey(self) -> dict[int, Survey]:
        """Find where each rank first differs.

        One rank is open at a time, and none is read past the step after the earliest difference so far.
        """
        surveys: dict[int, Survey] = {}
        advance, earliest = self._progress("Comparing", len(self._shared), "rank"), math.inf
        for rank in self._shared:
            with self._open(rank) as (a, b):
                runs = line_up(a, b, self._offset, self._tolerance)[0]
                scan = Scanner(runs).run(until=earliest + 1)
                noticed = math.inf if scan.step is None else scan.step
                snapshots = last_snapshots(a), last_snapshots(b)
                verdict = verdict_of(runs, scan)
                if not scan.roots and earliest == math.inf and missing_results(runs):
                    verdict = Verdict.INCOMPLETE
                surveys[rank] = Survey(verdict, beginning(runs, scan), noticed, scan.ops, scan.layers, snapshots)
            earliest = min(earliest, noticed)
            if advance:
                advance(1)
        return surveys

    def _worst_within_tolerance(self, surveys: Mapping[int, Survey]) -> Outcome:
        def badness(outcome: Outcome) -> tuple[int, int, float]:
            step = outcome.findings[0].step if outcome.findings else 0
            return WORST_FIRST.index(outcome.verdict), step, -_largest_error(outcome)

        by_origin = sorted(surveys, key=lambda rank: (surveys[rank].beginning or (math.inf,))[:4])
        return min(map(self._diagnose, by_origin), key=badness)

    def _from_origin(self, surveys: Mapping[int, Survey]) -> Outcome:
        beginnings = {rank: each.beginning for rank, each in surveys.items() if each.beginning}
        if not beginnings:
            return self._diagnose(min(surveys, key=lambda rank: WORST_FIRST.index(surveys[rank].verdict)))
        rank = min(beginnings, key=lambda rank: beginnings[rank][:4])
        first = beginnings[rank]
        alike = [
            other
            for other, own in beginnings.items()
            if (own.step, own.op, own.stack) == (first.step, first.op, first.stack)
        ]
        sender = self._sender(first) if first.received else None
        if sender:
            rank, alike = sender[0], [sender[0]]
        outcome = self._diagnose(min(alike), sender[1].event if sender else None)
        if not outcome.findings:
            return outcome
        spread = [other for other in beginnings if other not in alike]
        finding = _placed(outcome.findings[0], alike, spread, outcome, complete=not self._missing(outcome))
        return replace(outcome, findings=[finding, *outcome.findings[1:]])

    def _sender(self, first: Beginning) -> tuple[int, Sent] | None:
        """A rank that put other values into the collective, though its own model had not yet differed."""
        for rank in self._shared:
            with self._open(rank) as (a, b):
                for sent in differing_sends(line_up(a, b, self._offset)[0], first.step):
                    if sent.may_have_caused(first):
                        return rank, sent
        return None

    def _missing(self, outcome: Outcome) -> list[int]:
        ranks = min(max(run["ranks"] for run in outcome.runs), 2**20)
        present = set(self._shared) if len(self._shared) > 1 else {outcome.runs[0]["rank"]}
        return [rank for rank in range(ranks) if rank not in present]

    def _with_missing_ranks(self, outcome: Outcome) -> Outcome:
        """Note the ranks that lack a capture, and withdraw an agreement that needs them.

        Naming the file of a later rank asks about that rank alone. Otherwise all ranks must agree.
        """
        missing = self._missing(outcome)
        if not missing:
            return outcome
        one_by_name = outcome.runs[0]["trimmed"] or (
            list(self._files[0]) == [0] and bool(rank_in_name(self._files[0][0]))
        )
        verdict = outcome.verdict if outcome.findings or one_by_name else Verdict.INCOMPLETE
        note = wording.sentence(f"{name_ranks(missing)} could not be compared, for lack of a capture from each run")
        return replace(outcome, verdict=verdict, unobserved=[*outcome.unobserved, note])


def _largest_error(outcome: Outcome) -> float:
    if outcome.tolerance is None or outcome.tolerance["largest"] is None:
        return 0.0
    return outcome.tolerance["largest"]["error"] or 0.0


def _placed(finding: Finding, alike: list[int], spread: list[int], outcome: Outcome, complete: bool) -> Finding:
    if finding.cause is Cause.COLLECTIVE:
        if not complete:
            return finding
        evidence = [*finding.evidence[:1], "On every rank, what goes into it agrees.", *finding.evidence[1:]]
        return replace(finding, confidence=Confidence.LIKELY, evidence=evidence)
    line = f"It begins on {name_ranks(alike)}" + (f", and reaches {name_ranks(spread)} later." if spread else ".")
    if len(alike) > 1 and outcome.compared["level"] != "ops":
        line = f"It first shows on {name_ranks(alike)} alike. Only the ops level can tell whether one passed it on."
    return finding.saying(line)


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"ranks {ordered[0]} to {ordered[-1]}"
    return f"rank{'s' if len(ordered) > 1 else ''} {wording.listing(map(str, ordered), 6)}"


def describe_drift(where: str, files: Files, snapshots: Mapping[int, Snapshots]) -> str | None:
    drift = find_drift(files, snapshots)
    if drift is None:
        return None
    at = f", at {wording.line(drift.stack)}" if drift.stack else ""
    return (
        f"{where}, the replicas drift apart: from step {drift.step}{at}, {wording.listing(drift.parameters, 3)} on "
        f"{name_ranks(drift.ranks)} no longer match rank {drift.reference}. Look for a call that bypasses the DDP "
        "wrapper, gradients that are not averaged, or a weight or learning rate that only some ranks change."
    )

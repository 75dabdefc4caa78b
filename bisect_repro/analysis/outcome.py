"""From two open captures to a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bisect_repro.analysis import coverage, missing, paired_names, pieces
from bisect_repro.analysis.changed_values import changed_value, findings_to_report
from bisect_repro.analysis.drift import finding_beyond_tolerance, tolerance_to_json, with_ranking
from bisect_repro.analysis.explaining import findings_of, for_unlike_runs
from bisect_repro.analysis.fields import (
    CheckSummary,
    Compared,
    DifferingFact,
    Harmless,
    NotCompared,
    RunSummary,
    ToleranceSummary,
)
from bisect_repro.analysis.lining_up import check_something_was_paired, line_up
from bisect_repro.analysis.training import with_effect_on_training
from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.output.differences import Difference
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.ports import PortRuns
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan, Scanner
from bisect_repro.comparison.tolerance import Drift, DriftMeter, Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import open_case
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.findings import Finding, Verdict
from bisect_repro.diagnosis.observe import observe_excess
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Kind, Missing
from bisect_repro.trace.reader import Reader

Progress = Callable[..., Callable[[int], object] | None]  # given a label, a total and perhaps a unit
Gather = Callable[[Runs, Scan, Finding | None], dict[str, Any]]  # collects details while the captures are open


@dataclass(frozen=True, kw_only=True)
class Outcome:
    verdict: Verdict
    findings: list[Finding]
    runs: list[RunSummary]
    compared: Compared
    harmless: list[Harmless] = field(default_factory=list)
    context: list[DifferingFact] = field(default_factory=list)
    unobserved: list[str] = field(default_factory=list)
    missing: list[NotCompared] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # faults within one run, whatever the verdict
    tolerance: ToleranceSummary | None = None
    check: CheckSummary | None = None
    is_by_name: bool = field(default=False, repr=False)  # the runs' events were not paired one by one
    details: dict[str, Any] | None = field(default=None, repr=False)  # what the longer reports draw
    output_doubts: Sequence[Difference] = field(default=(), repr=False)  # for an experiment to settle
    output_results: Sequence[Difference] = field(default=(), repr=False)
    output_aside: Sequence[Difference] = field(default=(), repr=False)


def diagnose(
    a: Reader,
    b: Reader,
    *,
    offset: int | None = None,
    tolerance: Tolerance | None = None,
    progress: Progress = lambda *_: None,
    gather: Gather | None = None,
    also_counts: int | None = None,
) -> Outcome:
    """Compare two open captures. `also_counts` is an event of run A that matters, though no result shows it."""
    runs, inheritance = line_up(a, b, offset, tolerance)
    if tolerance and isinstance(runs, PortRuns | PieceRuns):
        return diagnose_by_name(runs, tolerance, progress, gather)
    scan = Scanner(runs, also_counts).run(progress("Comparing", len(runs.steps)))
    findings = findings_of(runs, scan, inheritance) if scan.roots else []
    if findings and not tolerance and also_counts is None:
        findings = for_unlike_runs(runs, with_effect_on_training(runs, scan, inheritance, findings))
    compared = coverage.amount_compared(runs, scan.steps_compared, scan.ops, scan.layers)
    outcome = _outcome(runs, verdict_of(runs, scan), findings, compared)
    outcome = replace(outcome, harmless=coverage.harmless(runs, scan, findings))
    if tolerance:
        outcome = _within(tolerance, outcome, runs, scan, inheritance, progress)
    if not outcome.findings:
        outcome = with_missing(outcome, missing.missing_results(runs))
        outcome = replace(outcome, warnings=coverage.agreement_by_luck(runs))
    shown = next(iter(outcome.findings or findings), None)
    return replace(outcome, details=gather(runs, scan, shown)) if gather else outcome


def with_missing(outcome: Outcome, entries: list[NotCompared]) -> Outcome:
    """Withdraw an agreement, if there are results that could not be compared."""
    if not entries:
        return outcome
    places = [entry["stack"][-1:] for entry in entries]
    return replace(
        outcome,
        verdict=Verdict.INCOMPLETE,
        harmless=[each for each in outcome.harmless if each["stack"][-1:] not in places],
        missing=[*outcome.missing, *entries],
        unobserved=[*(entry["text"] for entry in entries), *outcome.unobserved],
    )


def root_of(runs: Runs, scan: Scan, finding: Finding) -> Root:
    """The place in the two runs that a finding is about."""
    known = (root for root in scan.roots if (root.pair.a.index, root.pair.b.index) == finding.events)
    return next(known, None) or Root(runs.pair(*finding.events))


def diagnose_by_name(
    runs: PortRuns | PieceRuns, tolerance: Tolerance, progress: Progress, gather: Gather | None
) -> Outcome:
    """Compare runs whose events cannot be paired one by one, and whose bits need not agree."""
    drift = DriftMeter(runs, tolerance).run(progress("Measuring", len(runs.steps)))
    changed = None if tolerance.only else changed_value(runs, None)
    measured = tolerance_to_json(tolerance, drift, None, changed)
    if tolerance.only:
        measured["only"] = list(tolerance.only)
    if isinstance(runs, PortRuns):
        paired_names.check_values_were_kept(runs, drift)
        notes, lacking = paired_names.notes_on_pairs(runs), []
        measured["pairs"] = paired_names.pairs_to_json(runs)
        measured["unpaired"] = {side.lower(): names for side, names in paired_names.unpaired_names(runs).items()}
    else:
        notes, lacking = pieces.notes_on_pieces(runs, drift), pieces.pieces_not_compared(runs)
        if tokens := pieces.tokens_to_json(runs, drift):
            measured["tokens"] = tokens
    beyond = describe(open_case(observe_excess(runs, drift))) if drift.first_too_large else None
    findings = findings_to_report(beyond, changed, drift)
    compared = coverage.amount_compared(runs, runs.steps, 0, drift.paired)
    if isinstance(runs, PieceRuns):
        compared["ranks"] = max(map(len, runs.ranks.values()))
        lacking += pieces.ranks_cut_short(runs)
    outcome = _outcome(runs, _verdict(runs, bool(findings), exact=False), findings, compared)
    if not findings:
        outcome = with_missing(
            outcome, ([] if tolerance.only else missing.missing_results(runs)) + lacking + _undecided(drift)
        )
    return replace(
        outcome,
        unobserved=[*outcome.unobserved, *notes, *_undone(drift), *_unmeasured(drift)],
        tolerance=with_ranking(measured, findings, drift),
        is_by_name=True,
        details=gather(runs, Scan(), next(iter(findings), None)) if gather else None,
    )


def not_lined_up(runs: Runs, why: NotCompared) -> Outcome:
    outcome = _outcome(runs, Verdict.INCOMPLETE, [], coverage.amount_compared(runs, [], 0, 0))
    return with_missing(replace(outcome, unobserved=[], is_by_name=True), [why])


def _undone(drift: Drift) -> list[str]:
    layers = wording.listing(pair.a.site.module or "" for pair in drift.undone)
    return [f"The output of {layers} differs, and layers that are computed from it agree."] if layers else []


def _outcome(runs: Runs, verdict: Verdict, findings: list[Finding], compared: Compared) -> Outcome:
    return Outcome(
        verdict=verdict,
        findings=findings,
        runs=[coverage.describe_run(runs.a), coverage.describe_run(runs.b)],
        compared=compared,
        context=coverage.context(runs, findings),
        unobserved=coverage.unobserved(runs),
    )


def verdict_of(runs: Runs, scan: Scan) -> Verdict:
    if not scan.roots:
        check_something_was_paired(runs)
    exact = not (scan.aside or scan.extra or runs.mixed_digests)
    return _verdict(runs, bool(scan.roots), exact or all(map(runs.agree_at, runs.steps)))


def _within(
    tolerance: Tolerance, outcome: Outcome, runs: Runs, scan: Scan, inheritance: Inheritance | None, progress: Progress
) -> Outcome:
    layers = Runs(runs.a, runs.b, runs.offset, layers_only=True)
    drift = DriftMeter(layers, tolerance).run(progress("Measuring", len(layers.steps)))
    first_bit = outcome.findings[0] if outcome.findings else None
    of_unknown_size = _of_unknown_size(scan, drift)
    changed = changed_value(runs, first_bit) if first_bit and not of_unknown_size else None
    measured = tolerance_to_json(tolerance, drift, first_bit, changed)
    if first_bit is None:
        return replace(outcome, tolerance=measured)
    if not drift.paired:
        raise NotComparableError(
            "A tolerant comparison needs layers or recorded tensors, and these captures share none."
        )
    beyond = None
    if drift.first_too_large:
        beyond = finding_beyond_tolerance(runs, scan, inheritance, layers, drift, first_bit)
    findings = findings_to_report(beyond, changed, drift)
    notes = ["Tolerances apply to layers, gradients and recorded or saved tensors; other ops were not measured."]
    outcome = replace(
        outcome,
        verdict=_verdict(runs, bool(findings), exact=False),
        findings=findings,
        tolerance=with_ranking(measured, findings, drift),
        compared=coverage.amount_compared(layers, layers.steps, 0, drift.layers),
        unobserved=outcome.unobserved + notes + _unmeasured(drift),
    )
    return outcome if findings else with_missing(outcome, of_unknown_size + _undecided(drift))


def _of_unknown_size(scan: Scan, drift: Drift) -> list[NotCompared]:
    """An entry for work that differs and could not be measured, while every layer agrees.

    Rounding would show in the layers too. Work on the model that differs while they all agree is something else.
    """
    noticed = scan.noticed
    if drift.measured or drift.unmeasured or noticed is None or noticed.kind not in (Kind.OP, Kind.CALL):
        return []
    if not any(root.fork or root.pair.differing_arguments() or root.pair.draws_differ for root in scan.roots):
        return []
    text = (
        f"The result of {wording.op_at(noticed.a.site.op, noticed.a.site.stack)} differs, and its values were not "
        "kept. Save it or pass it to run.record, so that the difference can be measured."
    )
    return [missing.entry(Missing.SIZE, text, noticed.a.site.stack)]


def _undecided(drift: Drift) -> list[NotCompared]:
    return _drowned(drift) + _swamped(drift) + _tipped(drift)


def _tipped(drift: Drift) -> list[NotCompared]:
    if drift.tipped is None:
        return []
    pair = drift.tipped.pair
    text = (
        f"At step {pair.a.step}, {wording.layer(pair.a.site.module)} picks otherwise at a few near-ties, and later "
        "tensors are further apart than rounding alone makes them. Compute its scores in a wider dtype."
    )
    return [missing.entry(Missing.PICKS, text, pair.a.site.stack)]


def _swamped(drift: Drift) -> list[NotCompared]:
    if drift.swamped is None:
        return []
    pair = drift.swamped.pair
    text = (
        f"At step {pair.a.step}, {wording.tensor(pair, drift.swamped.operands)} is far apart, and rounding alone moves "
        "it as far. So later steps say nothing of a fault. Compare fewer steps."
    )
    return [missing.entry(Missing.NOISE, text, pair.a.site.stack)]


def _drowned(drift: Drift) -> list[NotCompared]:
    if drift.drowned is None:
        return []
    stack = drift.drowned.a.site.stack
    text = (
        f"A tensor that differs at {wording.line(stack)} has NaNs or infinities in both runs, so its error cannot be "
        "estimated. Record or save only its finite values, or capture with a --budget that keeps it whole."
    )
    return [missing.entry(Missing.SIZE, text, stack)]


def _unmeasured(drift: Drift) -> list[str]:
    note = f"{drift.unmeasured:,} tensors differ and were not measured, because their values were not kept."
    return [note] if drift.unmeasured else []


def _verdict(runs: Runs, diverged: bool, exact: bool) -> Verdict:
    if diverged:
        return Verdict.DIVERGED
    if not (runs.a.finished and runs.b.finished and runs.same_length):
        return Verdict.INCOMPLETE
    same_scope = runs.a.level == runs.b.level and list(runs.a.steps) == list(runs.b.steps)
    return Verdict.IDENTICAL if exact and same_scope and not runs.offset else Verdict.EQUIVALENT

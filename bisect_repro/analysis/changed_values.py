"""Keeps a tolerant comparison from taking a changed argument or hyperparameter for rounding."""

from bisect_repro.comparison.limits import limit_of
from bisect_repro.comparison.ports import are_different_frameworks
from bisect_repro.comparison.refactors import are_only_renamed
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Drift
from bisect_repro.diagnosis.case import open_case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, describe
from bisect_repro.diagnosis.evidence import chosen_values
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.observe import observe_changed_value


def changed_value(runs: Runs, first_bit: Finding | None) -> Finding | None:
    """The first value that the runs choose differently. It fails a comparison however small its error is so far.

    `first_bit` is where the bits of two runs of one program first differ, and None for two programs.
    """
    if are_different_frameworks(runs.a, runs.b):  # one name may mean another thing in each
        return None
    by_place = Runs(runs.a, runs.b, runs.offset)
    changed = _first_changed_value(by_place, first_bit)
    return describe(open_case(observe_changed_value(by_place, changed))) if changed else None


def findings_to_report(beyond: Finding | None, changed: Finding | None, drift: Drift) -> list[Finding]:
    """A changed value stands for a later error beyond the limit, unless that has a sure cause of its own."""
    if beyond is None or changed is None:
        return [finding for finding in (beyond, changed) if finding]
    if _is_explained(beyond, drift):
        return [beyond]
    return [beyond, changed] if beyond.step < changed.step else [changed]


def _is_explained(finding: Finding, drift: Drift) -> bool:
    if finding.cause is Cause.CONFIG:
        return True
    return drift.is_jump and finding.cause is not Cause.UNEXPLAINED


def _first_changed_value(runs: Runs, first_bit: Finding | None) -> ChangedArguments | None:
    rounding = max(map(limit_of, (*runs.a.sites, *runs.b.sites)))
    found = [chosen_values.changed_in_optimizer(runs, rounding)]
    # A refactor may move a constant from one op to the next, and other batches have other counts.
    if first_bit or are_only_renamed(runs.a, runs.b):
        found.append(chosen_values.changed_in_work(runs))
    if first_bit and first_bit.cause is Cause.CONFIG and (arguments := case_of(first_bit).symptom.arguments):
        found.append(chosen_values.far_apart(arguments))
    return min(filter(None, found), key=lambda changed: changed.work.a.index, default=None)

"""Keeps a tolerant comparison from taking a changed argument or hyperparameter for rounding."""

from bisect_repro.comparison.ports import are_different_frameworks
from bisect_repro.comparison.refactors import are_only_renamed
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Drift, limit_of
from bisect_repro.diagnosis.case import open_case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, describe
from bisect_repro.diagnosis.evidence import chosen_values
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.observe import observe_changed_value


def with_changed_value(findings: list[Finding], runs: Runs, drift: Drift, first_bit: Finding | None) -> list[Finding]:
    """Add the first value that the runs choose differently to the findings of a tolerant comparison.

    A changed value fails however small its error is so far. It is not sought if the error has another sure cause.
    """
    if findings and _is_explained(findings[0], drift):
        return findings
    if are_different_frameworks(runs.a, runs.b):  # one name may mean another thing in each
        return findings
    by_place = Runs(runs.a, runs.b, runs.offset)
    changed = _first_changed_value(runs, by_place, first_bit)
    if changed is None:
        return findings
    finding = describe(open_case(observe_changed_value(by_place, changed)))
    return sorted([finding, *findings], key=lambda each: each.step)


def _is_explained(finding: Finding, drift: Drift) -> bool:
    if finding.cause is Cause.CONFIG:
        return True
    return drift.is_jump and finding.cause is not Cause.UNEXPLAINED


def _first_changed_value(runs: Runs, by_place: Runs, first_bit: Finding | None) -> ChangedArguments | None:
    rounding = max(map(limit_of, (*runs.a.sites, *runs.b.sites)))
    found = [chosen_values.changed_in_optimizer(by_place, rounding)]
    # A refactor may move a constant from one op to the next, and other batches have other counts.
    if first_bit or are_only_renamed(runs.a, runs.b):
        found.append(chosen_values.changed_in_work(by_place))
    if first_bit and first_bit.cause is Cause.CONFIG and (arguments := case_of(first_bit).symptom.arguments):
        found.append(chosen_values.far_apart(arguments))
    return min(filter(None, found), key=lambda changed: changed.work.a.index, default=None)

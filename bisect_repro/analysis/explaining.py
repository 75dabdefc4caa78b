"""Chooses which of the places where the runs begin to differ become findings."""

from dataclasses import replace
from itertools import islice

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.layer_matching import first_weights
from bisect_repro.comparison.pieces.recognising import overlap_if_cut_otherwise
from bisect_repro.comparison.refactors import are_only_renamed, are_two_programs
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis.case import Case, open_case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import only_rounds
from bisect_repro.diagnosis.describe import case_of, describe
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Confidence, Support
from bisect_repro.diagnosis.observe import between_unlike_runs, observe
from bisect_repro.diagnosis.symptom import Shape, Unlike
from bisect_repro.diagnosis.table import info_of
from bisect_repro.trace.events import Kind, Role, Seeding

_MAX_ROOTS = 200
_MAX_FINDINGS = 5
_MAX_LOSS_STEPS = 500


def findings_of(runs: Runs, scan: Scan, inheritance: Inheritance | None) -> list[Finding]:
    """The earliest difference, and any other in the same step that cannot have followed from it."""
    candidates = [open_case(observe(runs, scan, root, inheritance)) for root in _one_for_each_place(scan.roots)]
    if _starts_from_old_state(candidates):
        # Such a run is at another epoch, and samplers are seeded with that.
        candidates = [case for case in candidates if not _was_given_another_seed(case)]
    faults: list[Case] = []
    for case in candidates:
        if not faults or _is_another_fault(case, faults):
            faults.append(case)
    # A change in rounding is real, but must not pass for the cause of a larger error in the same step.
    first, *others = sorted(faults, key=lambda case: only_rounds(case.best))[:_MAX_FINDINGS]
    first = replace(first, loss_step=_first_differing_loss(runs, scan.step or 0))
    return [describe(case) for case in (first, *others)]


def for_unlike_runs(runs: Runs, findings: list[Finding]) -> list[Finding]:
    """Keep only the first finding, and doubt it, if the runs are two programs or batch their rows differently."""
    unlike = _how_unlike(runs)
    if unlike is None:
        return findings
    case = case_of(findings[0])
    reopened = open_case(between_unlike_runs(case.symptom, unlike))
    remarks = case.remarks if reopened.symptom.shape is case.symptom.shape else ()
    return [describe(replace(reopened, loss_step=case.loss_step, remarks=remarks))]


def _how_unlike(runs: Runs) -> Unlike | None:
    if are_two_programs(runs.a, runs.b) and not are_only_renamed(runs.a, runs.b):
        weights_a, weights_b = first_weights(runs.a).values(), first_weights(runs.b).values()
        if not set(weights_a).isdisjoint(weights_b):
            return Unlike.PROGRAMS
    overlap = None if runs.offset else overlap_if_cut_otherwise(runs.a, runs.b)
    return Unlike.BATCHES if overlap and overlap.covers_one_run and not overlap.is_cut_alike else None


def _one_for_each_place(roots: list[Root]) -> list[Root]:
    places: dict[object, Root] = {}
    for root in roots:
        site = root.pair.a.site
        tensor = root.fork.operands.name if root.fork else None
        places.setdefault((site.op, site.stack, site.via, tensor), root)
    return list(places.values())[:_MAX_ROOTS]


def _starts_from_old_state(candidates: list[Case]) -> bool:
    """Whether state from earlier work is the first difference, or is seen for certain in a later one."""
    first, *later = (each.best for each in candidates)
    certain = [each for each in later if each.support is Support.OBSERVED]
    return any(each.cause is Cause.STATE_REUSE for each in (first, *certain))


def _was_given_another_seed(candidate: Case) -> bool:
    return any(suspect.seeding == Seeding.SEEDED for suspect in candidate.best.suspects)


def _is_another_fault(candidate: Case, known: list[Case]) -> bool:
    """Whether a later root is a fault of its own, and no effect of those already known.

    After one difference, arguments, data, draws and paths differ as a consequence.
    """
    symptom, best = candidate.symptom, candidate.best
    if candidate.decision.confidence is not Confidence.LIKELY:
        return False
    if symptom.by_hand and symptom.shape is not Shape.FROM_OUTSIDE:
        return False  # the first difference may have come here by a way that was not recorded
    subjects = [each.best.subject for each in known if each.best.cause is best.cause]
    if subjects:  # several generators can lack a seed, and a checkpoint can lack several things
        return best.independent and best.subject not in subjects and bool(best.suspects or symptom.resumed)
    return best.independent or not (info_of(best.cause).may_follow or symptom.resumed)


def _first_differing_loss(runs: Runs, start: int) -> int | None:
    if not runs.a.sites_of(Kind.LOSS).any():
        return None
    differing_steps = (step for step in runs.steps if step >= start and not runs.agree_at(step))
    for step in islice(differing_steps, _MAX_LOSS_STEPS):
        if any(pair.differing(Role.OUTPUT) for pair in runs.pairs(step, Kind.LOSS)):
            return step
    return None

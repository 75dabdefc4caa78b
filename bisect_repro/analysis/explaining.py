"""Chooses which of the places where the runs begin to differ become findings."""

from itertools import islice
from typing import NamedTuple

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import Decision, decide, only_rounds
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.hypothesis import Support
from bisect_repro.diagnosis.observe import observe
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.diagnosis.table import info_of
from bisect_repro.trace.events import Kind, Role, Seeding

_MAX_ROOTS = 200
_MAX_FINDINGS = 5
_MAX_LOSS_STEPS = 500


class Explained(NamedTuple):
    symptom: Symptom
    decision: Decision


def findings_of(runs: Runs, scan: Scan, inheritance: Inheritance | None) -> list[Finding]:
    """The earliest difference, and any other in the same step that cannot have followed from it."""
    symptoms = (observe(runs, scan, root, inheritance) for root in _one_for_each_place(scan.roots))
    candidates = [Explained(symptom, decide(symptom)) for symptom in symptoms]
    if _starts_from_old_state(candidates):
        # Such a run is at another epoch, and samplers are seeded with that.
        candidates = [each for each in candidates if not _was_given_another_seed(each)]
    explained: list[Explained] = []
    for candidate in candidates:
        if not explained or _is_another_fault(candidate, explained):
            explained.append(candidate)
    # A change in rounding is real, but must not pass for the cause of a larger error in the same step.
    first, *others = sorted(explained, key=lambda each: only_rounds(each.decision.best))[:_MAX_FINDINGS]
    loss_step = _first_differing_loss(runs, scan.step or 0)
    return [describe(*first, loss_step), *(describe(*other) for other in others)]


def _one_for_each_place(roots: list[Root]) -> list[Root]:
    places: dict[object, Root] = {}
    for root in roots:
        site = root.pair.a.site
        tensor = root.fork.operands.name if root.fork else None
        places.setdefault((site.op, site.stack, site.via, tensor), root)
    return list(places.values())[:_MAX_ROOTS]


def _starts_from_old_state(candidates: list[Explained]) -> bool:
    """Whether state from earlier work is the first difference, or is seen for certain in a later one."""
    first, *later = (each.decision.best for each in candidates)
    certain = [each for each in later if each.support is Support.OBSERVED]
    return any(each.cause is Cause.STATE_REUSE for each in (first, *certain))


def _was_given_another_seed(candidate: Explained) -> bool:
    return any(suspect.seeding == Seeding.SEEDED for suspect in candidate.decision.best.suspects)


def _is_another_fault(candidate: Explained, known: list[Explained]) -> bool:
    """Whether a later root is a fault of its own, and no effect of those already known.

    After one difference, arguments, data, draws and paths differ as a consequence.
    """
    symptom, best = candidate.symptom, candidate.decision.best
    if candidate.decision.confidence is not Confidence.LIKELY:
        return False
    if symptom.by_hand and symptom.shape is not Shape.FROM_OUTSIDE:
        return False  # the first difference may have come here by a way that was not recorded
    subjects = [each.decision.best.subject for each in known if each.decision.best.cause is best.cause]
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

"""Tells whether a difference that shows in an evaluation or a probe also reaches the training.

It counts either way, but must not pass for a difference in the training, nor hide a later one there.
"""

from bisect_repro.analysis.explaining import findings_of
from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan, Scanner, counted_operands, is_training
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.describe import case_of
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.symptom import Shape
from bisect_repro.trace.events import Kind, Look, Stack


def with_effect_on_training(
    runs: Runs, first: Scan, inheritance: Inheritance | None, findings: list[Finding]
) -> list[Finding]:
    """Say whether the difference that `first` found reaches the training, and add the one that does."""
    step = first.step or 0
    if case_of(findings[0]).symptom.shape is Shape.IN_UNRECORDED_STEP:
        return findings
    if runs.a.trimmed or runs.mixed_digests or _training_differs_at(runs, step):
        return findings
    last_update = _last_update(runs, since=step)
    if last_update is None:
        return findings
    training = Scanner(runs, training_only=True).run()
    if not training.roots:
        if _buffers_differ(runs, last_update):
            return findings
        return _saying(_training_agrees(runs, last_update), findings)
    if not runs.traced or not _places_of_roots(first).isdisjoint(_places_of_roots(training)):
        return findings
    later = findings_of(runs, training, inheritance)[0]
    if _blame(later) in map(_blame, findings):
        return findings
    through = wording.op_at(later.op, later.stack)
    line = f"The training itself first differs at step {training.step}, through {through}."
    return [*_saying(line, findings), later]


def _last_update(runs: Runs, since: int) -> Pair | None:
    for step in reversed(runs.steps):
        if step < since:
            break
        for pair in runs.pairs(step, Kind.STATE):
            if pair.a.site.op == Look.UPDATE and pair.operands:
                return pair
    return None


def _training_agrees(runs: Runs, last_update: Pair) -> str:
    which = "recorded " if runs.a.has_window or runs.b.has_window else ""
    agrees = f"every {which}loss, gradient and update agrees through step {last_update.a.step}"
    return f"It does not reach the {which}training: {agrees}."


def _places_of_roots(scan: Scan) -> set[tuple[str, Stack]]:
    return {(root.pair.a.site.op, root.pair.a.site.stack) for root in scan.roots}


def _training_differs_at(runs: Runs, step: int) -> bool:
    looks = runs.pairs(step, Kind.LOSS, Kind.STATE, differing=True)
    return any(is_training(pair) and counted_operands(pair) for pair in looks)


def _buffers_differ(runs: Runs, update: Pair) -> bool:
    """Whether the model's running statistics differ at an update. They are trained too, though no loss shows them."""
    looks = [pair for pair in runs.pairs(update.a.step, Kind.STATE) if pair.a.site.op == Look.MODEL]
    trained = [look for look in looks if update.a.site.model in (None, look.a.site.model)]
    return bool(trained and counted_operands(trained[-1]))


def _blame(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.subject


def _saying(line: str, findings: list[Finding]) -> list[Finding]:
    return [findings[0].saying(line), *findings[1:]]

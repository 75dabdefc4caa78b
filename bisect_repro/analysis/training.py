"""A difference in an evaluation or a probe counts, but must not pass for one in the training, nor hide one."""

from dataclasses import replace

from bisect_repro.analysis.explaining import findings_of
from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan, Scanner, counted_operands, is_training
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.trace.events import Kind, Look


def with_effect_on_training(
    runs: Runs, first: Scan, inheritance: Inheritance | None, findings: list[Finding]
) -> list[Finding]:
    """Say whether the difference that `first` found reaches the training, and add the one that does."""
    step = first.step or 0
    if runs.a.trimmed or runs.mixed_digests or _training_differs_at(runs, step):
        return findings
    updates = (pair for each in reversed(runs.steps) if each >= step for pair in runs.pairs(each, Kind.STATE))
    last = next((pair for pair in updates if pair.a.site.op == Look.UPDATE and pair.operands), None)
    if last is None:
        return findings
    scan = Scanner(runs, training_only=True).run()
    if not scan.roots:
        which = "recorded " if runs.a.has_window or runs.b.has_window else ""
        line = (
            f"It does not reach the {which}training: "
            f"every {which}loss, gradient and update agrees through step {last.a.step}."
        )
        return findings if _buffers_differ(runs, last) else _saying(line, findings)
    known = {(root.pair.a.site.op, root.pair.a.site.stack) for root in first.roots}
    if not runs.traced or any((root.pair.a.site.op, root.pair.a.site.stack) in known for root in scan.roots):
        return findings
    later = findings_of(runs, scan, inheritance)
    if any(_blame(later[0]) == _blame(finding) for finding in findings):
        return findings
    start = (
        f"the training itself first differs at step {scan.step}, through {wording.op_at(later[0].op, later[0].stack)}"
    )
    return [*_saying(wording.sentence(start), findings), later[0]]


def _training_differs_at(runs: Runs, step: int) -> bool:
    looks = runs.pairs(step, Kind.LOSS, Kind.STATE, differing=True)
    return any(is_training(pair) and counted_operands(pair) for pair in looks)


def _buffers_differ(runs: Runs, update: Pair) -> bool:
    """Running statistics are trained too, though no loss shows them."""
    looks = [pair for pair in runs.pairs(update.a.step, Kind.STATE) if pair.a.site.op == Look.MODEL]
    trained = [look for look in looks if update.a.site.model in (None, look.a.site.model)]
    return bool(trained and counted_operands(trained[-1]))


def _blame(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.subject


def _saying(line: str, findings: list[Finding]) -> list[Finding]:
    return [replace(findings[0], evidence=[*findings[0].evidence, line]), *findings[1:]]

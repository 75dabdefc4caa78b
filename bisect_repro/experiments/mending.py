"""Narrows one finding down, and proves it."""

from itertools import chain, repeat

from bisect_repro.diagnosis.causes.kernel_choice.compiler import COMPILER
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.experiments.inside import is_too_coarse, look_inside, with_kernel_names
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.miscompilation import try_the_compiler
from bisect_repro.experiments.origins import OriginProver
from bisect_repro.experiments.proof import Proof, Prover
from bisect_repro.experiments.replay import replay
from bisect_repro.experiments.statements import Located, locate, needs_statements, origin_in
from bisect_repro.experiments.trials import Trial, Trials

_ABOUT_AS_QUICK = 1.5  # times the seconds


def mend(trials: Trials, ledger: Ledger, trial: Trial, finding: Finding) -> Trial | None:
    """Returns a trial with the finding's remedy in force, or None if none worked.

    Each stage replaces the ledger's last finding, so that Ctrl-C reports what is known by then.
    """
    ledger.add_finding(trial, finding)
    if trial.extent.level != "ops" and not finding.output:
        ledger.notes.append(
            "The difference did not recur under a full recording. It is rare, or recording slows a race away."
        )
        return None
    if needs_statements(finding) and len(trials.commands) == 1:
        located = locate(trials, Located(trial, finding), ledger.remedies)
        if isinstance(located, str):
            ledger.notes.append(located)
        elif origin_in(located.finding):
            return _mend_at_statement(trials, ledger, trial, located)
    if finding.output:
        return _prove(trials, ledger, trial, finding)
    outside = trial.extent
    if is_too_coarse(trial, finding):
        trial, finding = _from_inside(trials, ledger, trial, finding)
        ledger.findings[-1] = finding
    finding = with_kernel_names(trials, trial, finding, ledger.remedies)
    ledger.findings[-1] = finding
    test_kernel = try_the_compiler if finding.subject == COMPILER else replay
    finding, reproducer = test_kernel(trials, trial, finding, ledger.remedies)
    ledger.findings[-1] = finding
    if reproducer:
        ledger.reproducers.append(reproducer)
    mended = _prove(trials, ledger, trial, finding)
    if mended and trial.extent != outside:
        return trials.run(outside, ledger.remedies, "go on without looking inside")
    return mended


def _mend_at_statement(trials: Trials, ledger: Ledger, trial: Trial, located: Located) -> Trial | None:
    ledger.findings[-1] = located.finding
    if ledger.first_diverged is trial:
        ledger.first_diverged = located.trial
    # If a whole run takes little longer than a short one, those that prove a fix look for the next difference too.
    is_about_as_quick = trial.first.seconds < _ABOUT_AS_QUICK * located.trial.first.seconds
    prover = OriginProver(trials, ledger.remedies, located, trial.extent if is_about_as_quick else None)
    mended = _enter(ledger, located.trial, located.finding, prover.prove())
    if mended is None or (mended.extent == trial.extent and not prover.cleared_the_way):
        return mended
    return trials.run(trial.extent, ledger.remedies, "go on to the next difference")


def _prove(trials: Trials, ledger: Ledger, trial: Trial, finding: Finding) -> Trial | None:
    return _enter(ledger, trial, finding, Prover(trials, ledger.remedies, trial, finding).prove())


def _enter(ledger: Ledger, trial: Trial, finding: Finding, proof: Proof) -> Trial | None:
    told = {_gist(earlier) for earlier in ledger.findings[:-1]}  # one origin can show again in another output
    ledger.findings[-1:] = [each for each in proof.findings if _gist(each) not in told]
    ledger.proven += zip(proof.remedies, chain(proof.findings, repeat(proof.findings[-1])), strict=False)
    if proof.trial is None:
        reported = {each.cause for each in (finding, *proof.findings)}
        ledger.findings += [other for other in trial.outcome.findings[1:] if other.cause not in reported]
    return proof.trial


def _gist(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.confidence, finding.summary, finding.origin or finding.stack, finding.subject


def _from_inside(trials: Trials, ledger: Ledger, trial: Trial, finding: Finding) -> tuple[Trial, Finding]:
    """The trial and the finding from inside a compiled call, or those given if a look there shows nothing."""
    closer = look_inside(trials, trial, finding, ledger.remedies)
    if isinstance(closer, str):
        ledger.notes.append(closer)
        return trial, finding
    if closer.finding is None:
        return trial, finding
    if ledger.first_diverged is trial:
        ledger.first_diverged = closer
    return closer, closer.finding

"""Turns the ledger of an investigation into its outcome."""

import time
from collections.abc import Sequence
from dataclasses import replace

from bisect_repro.analysis.fields import CheckSummary
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.diagnosis.findings import Verdict
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.diagnosis.wording import count, listing, sentence
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Bench
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.remedies import lines_to_paste, variables_of
from bisect_repro.experiments.trials import Trial


def conclude(ledger: Ledger, bench: Bench, commands: Sequence[Sequence[str]], stopped: str | None) -> Outcome:
    """`stopped` says why the investigation ended early, if it did."""
    latest, remedies = ledger.latest, [remedy.by_hand for remedy in ledger.remedies]
    if latest is None:
        raise RunError(f"The check ended before two runs could be compared: {stopped}. Its logs are in {bench.folder}.")
    outcome = (ledger.first_diverged or latest).outcome
    verdict = outcome.verdict
    if ledger.findings:
        verdict = Verdict.DIVERGED
    elif stopped or ledger.fell_short:
        verdict = Verdict.INCOMPLETE
    if not ledger.findings and ledger.steps_in_detail and latest.extent.level != "ops":
        earlier = f"Shorter runs, of {count(ledger.steps_in_detail, 'step')}, also agreed in full detail."
        outcome = replace(outcome, unobserved=[*outcome.unobserved, earlier])
    check = CheckSummary(
        command=list(commands[0]),
        against=list(commands[1]) if len(commands) > 1 else None,
        folder=str(bench.folder),
        runs=bench.runs,
        steps=latest.steps,
        longest_run=bench.longest,
        seconds=round(time.monotonic() - bench.started, 1),
        summary=_summary(ledger, latest, verdict),
        experiments=ledger.experiments,
        paste=lines_to_paste(remedies),
        environment=variables_of(remedies),
        edits=[edit for remedy in remedies if (edit := remedy.edit())],
        verified=ledger.verified and bool(remedies) and all(remedy.is_a_fix for remedy in remedies),
        reproducers=ledger.reproducers,
        notes=ledger.notes,
        stopped=stopped,
        patch=None,
    )
    return replace(outcome, verdict=verdict, findings=ledger.findings, check=check)


def _summary(ledger: Ledger, latest: Trial, verdict: Verdict) -> str:
    if not ledger.findings:
        result = sentence(latest.result).removesuffix(".")
        if verdict is Verdict.INCOMPLETE and latest.agrees:
            return f"{result}, but the check is not complete"
        return result
    proven = sum(finding.confidence is Confidence.PROVEN for finding in ledger.findings)
    found = f"{count(len(ledger.findings), 'finding')}, {proven} proven"
    pins = listing(remedy.name for remedy in ledger.remedies if not remedy.is_a_fix)
    return f"{found}; with {pins or 'the fix'}, {latest.result}" if ledger.verified else found

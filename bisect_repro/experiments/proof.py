"""Tests a finding by removing it. Credit goes only to the remedies that turn out to be needed."""

from dataclasses import dataclass, replace

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.wording import count, op_at
from bisect_repro.errors import RunError
from bisect_repro.experiments.remedies import guesses_for
from bisect_repro.experiments.trials import Trial, Trials

_GUESSED = {
    Cause.HASH_ORDER: "the run depends on the string hash seed",
    Cause.RNG: "a generator that was not observed is unseeded",
}


@dataclass(frozen=True)
class Proof:
    findings: list[Finding]
    remedies: list[Remedy]
    trial: Trial | None  # with the remedies applied, or None if nothing removed the finding


class Prover:
    def __init__(self, trials: Trials, applied: list[Remedy], found_in: Trial, finding: Finding) -> None:
        self._trials = trials
        self._applied = applied
        self._found_in = found_in
        self._finding = finding
        self._advice = found_in.advice()
        self._tried: list[Remedy] = list(applied)
        self._failures: list[str] = []

    def prove(self) -> Proof:
        """Causes can meet in one tensor, so a remedy that changes what is blamed is kept while others are tried."""
        kept: dict[Remedy, Finding] = {}
        blamed = self._finding
        while remedy := next((each for each in blamed.remedies if each not in self._tried), None):
            self._tried.append(remedy)
            trial = self._try([*kept, remedy], f"try {remedy.name}")
            if trial and not trial.shows_effect_of(remedy, blamed):
                self._failures.append(f"Trying {remedy.name} showed nothing, because the script overrides it.")
                self._trials.bench.say("  that shows nothing, because the script overrides it")
                continue
            if trial and self._clears(trial):
                return self._credit(kept | {remedy: blamed}, trial, certain=None if kept else remedy)
            if trial and trial.finding and _blame(trial.finding) != _blame(blamed):
                kept[remedy], blamed = blamed, trial.finding
            elif trial:
                self._failures.append(f"It remained with {remedy.name}.")
        guesses = [guess for guess in guesses_for(blamed, self._advice) if guess not in (*self._applied, *kept)]
        trial = self._try([*kept, *guesses], "try fixing the hash seed and every global seed") if guesses else None
        if trial and self._clears(trial):
            return self._credit(kept | dict.fromkeys(guesses, blamed), trial, certain=None)
        if trial:
            self._failures.append("It remained with the hash seed and every global seed fixed.")
        # Only the source spoke for a set, so a difference that outlasts a fixed hash seed refutes it.
        stands = blamed is not self._finding and self._finding.cause is not Cause.HASH_ORDER
        findings = [self._finding, blamed] if stands else [blamed]
        return Proof([*findings[:-1], replace(findings[-1], evidence=findings[-1].evidence + self._failures)], [], None)

    def _try(self, remedies: list[Remedy], why: str) -> Trial | None:
        try:
            return self._trials.run(self._found_in.scope, [*self._applied, *remedies], why)
        except RunError as error:  # deterministic mode, for one, raises for an op that has no such kernel
            self._failures.append(
                f"With {remedies[-1].name if remedies else 'no remedy'} the script failed: "
                f"{str(error).splitlines()[-1][:300]}"
            )
            self._trials.bench.say("  the script failed")
            return None

    def _clears(self, trial: Trial) -> bool:
        return trial.clears(self._finding, self._found_in)

    def _credit(self, candidates: dict[Remedy, Finding], trial: Trial, certain: Remedy | None) -> Proof:
        needed = list(candidates)
        for remedy in candidates if certain is None else ():
            rest = [other for other in needed if other != remedy]
            without = self._try(rest, f"see whether {remedy.name} is needed")
            if without and self._clears(without):
                needed, trial = rest, without
        if not needed:
            note = (
                "It did not recur in later runs, with or without a remedy, "
                "so it is rare or depends on something outside."
            )
            return Proof([replace(self._finding, evidence=[*self._finding.evidence, note])], [], None)
        return Proof([self._proven(candidates[remedy], remedy, trial) for remedy in needed], needed, trial)

    def _proven(self, finding: Finding, remedy: Remedy, trial: Trial) -> Finding:
        shown = f"With {remedy.name}, {op_at(finding.op, finding.stack)} agrees in {count(trial.runs, 'run')}."
        if remedy not in finding.remedies:
            reading = f"The captures alone suggested {finding.cause}."
            finding = replace(
                finding,
                cause=remedy.cause,
                summary=_GUESSED[remedy.cause],
                evidence=[*finding.evidence[:1], reading],
                origin=(),
                subject=remedy.name,
            )
        return replace(
            finding,
            confidence=Confidence.PROVEN,
            alternatives=[],
            evidence=[*finding.evidence, shown],
            fix=remedy.advice(),
        )


def _blame(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.subject, finding.origin, tuple(finding.suspects)

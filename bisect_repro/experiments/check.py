"""The whole investigation: find a difference, prove its cause, remove it, and go on to the next."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bisect_repro.analysis.outcome import Outcome
from bisect_repro.diagnosis.findings import Confidence, Finding, Verdict
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.wording import count, listing, sentence
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Bench, BoundReachedError, Scope
from bisect_repro.experiments.inside import is_too_coarse, look_inside
from bisect_repro.experiments.proof import Prover
from bisect_repro.experiments.remedies import as_the_user_applies, lines_to_paste, variables_of
from bisect_repro.experiments.replay import replay
from bisect_repro.experiments.trials import Trial, Trials

_FIRST_STEPS = 8
_GROWTH = 8
_CHANCES_TO_RACE = 3


class Investigation:
    def __init__(
        self, bench: Bench, command: Sequence[str], *, against: Sequence[str] | None, runs: int, max_steps: int | None
    ) -> None:
        self._bench = bench
        self._command = command
        self._against = against
        self._runs = runs
        self._max_steps = max_steps or math.inf
        self._experiments: list[dict[str, Any]] = []
        self._findings: list[Finding] = []
        self._remedies: list[Remedy] = []
        self._reproducers: list[dict[str, str]] = []
        self._notes: list[str] = []
        self._first_diverged: Trial | None = None
        self._latest: Trial | None = None
        self._fell_short = False  # the time ran out before the script's end and before --max-steps

    def run(self) -> Outcome:
        stopped, verified = None, False
        try:
            verified = self._investigate()
        except KeyboardInterrupt:
            stopped = "it was interrupted"
        except BoundReachedError as bound:
            stopped = str(bound)
        except RunError as error:
            if not self._findings:
                raise
            self._bench.say(str(error))
            stopped = "the script failed in a later run"
        return self._outcome(verified, stopped)

    def _investigate(self) -> bool:
        """Whether the runs agree in the end."""
        if self._against is None:
            trials = self._trials(self._command)
            return self._settle(trials, "look for a difference") and self._confirm(trials)
        for name, command in (("the first command", self._command), ("the second command", self._against)):
            known = len(self._findings)
            agrees = self._settle(self._trials(command), f"check {name} against itself")
            if len(self._findings) > known:
                self._notes.append(
                    sentence(
                        f"{name} does not agree with itself" + ("" if agrees else ", so the two were not compared")
                    )
                )
            if not agrees:
                return False
        return self._settle(self._trials(self._command, self._against), "compare the two commands")

    def _trials(self, *commands: Sequence[str]) -> Trials:
        return Trials(self._bench, commands, self._runs, self._experiments)

    def _settle(self, trials: Trials, why: str) -> bool:
        """Lengthen the runs while they agree, and remove what differs when they do not."""
        steps = int(min(_FIRST_STEPS, self._max_steps))
        trial = self._latest = trials.search(steps, self._remedies, why)
        while True:
            if trial.finding:
                mended = self._mend(trials, trial, trial.finding)
                if mended is None:
                    return False
                trial = self._latest = mended
            elif trial.outcome.verdict is Verdict.INCOMPLETE:
                return False
            elif longer := self._next_length(trial, steps):
                steps = longer
                trial = self._latest = trials.search(steps, self._remedies, "they agree so far, so run longer")
            elif provoked := self._provoke_races(trials, trial):
                trial = self._latest = provoked
            else:
                return True

    def _provoke_races(self, trials: Trials, agreed: Trial) -> Trial | None:
        """Racing threads often finish in the same order, above all on a busy machine. Give them more chances."""
        racing = agreed.racing_ops()
        if not racing or len(trials.commands) > 1:
            return None
        for _ in range(_CHANCES_TO_RACE):
            trial = trials.run(
                agreed.scope, self._remedies, f"{racing[0]} is known to race, so run again", against=agreed.first
            )
            if trial.finding:
                return trial
        self._notes.append(
            f"{listing(racing)} can race, though no difference showed in {agreed.runs + _CHANCES_TO_RACE} runs."
        )
        return None

    def _next_length(self, trial: Trial, searched: int) -> int | None:
        if trial.first.finished and trial.last.finished and not trial.scope.window:
            return None
        if trial.scope.steps < searched or trial.scope.window:  # that was a zoom
            return searched
        wanted = int(min(searched * _GROWTH, self._max_steps))
        # This counts start-up as though it were steps, so it errs towards ending in time.
        affordable = int(searched * self._bench.seconds_left / (trial.last.seconds * (self._runs + 1)))
        if affordable < min(wanted, 2 * searched) and wanted > searched:
            self._notes.append(
                f"The script goes on past step {searched:,}. "
                "Longer runs would not fit in the time limit; raise --timeout."
            )
            self._fell_short = True
            return None
        return min(wanted, affordable) if wanted > searched else None

    def _mend(self, trials: Trials, trial: Trial, finding: Finding) -> Trial | None:
        self._first_diverged = self._first_diverged or trial
        # Each stage replaces the last entry, so that Ctrl-C reports what is known by then.
        self._findings.append(finding)
        if trial.scope.level != "ops":
            self._notes.append(
                "The difference did not recur when every op was recorded. It is rare, or recording slows a race away."
            )
            return None
        outside = trial.scope
        if is_too_coarse(trial, finding):
            closer = look_inside(trials, trial, finding, self._remedies)
            if isinstance(closer, str):
                self._notes.append(closer)
            elif closer.finding:
                self._first_diverged = closer if self._first_diverged is trial else self._first_diverged
                trial, finding = closer, closer.finding
                self._findings[-1] = finding
        finding, reproducer = replay(trials, trial, finding, self._remedies)
        self._findings[-1] = finding
        self._reproducers += filter(None, [reproducer])
        proof = Prover(trials, self._remedies, trial, finding).prove()
        self._findings[-1:] = proof.findings
        self._remedies += proof.remedies
        if proof.trial is None:
            self._findings += [
                other
                for other in trial.outcome.findings[1:]
                if other.cause not in {each.cause for each in proof.findings}
            ]
        elif trial.scope != outside:
            return trials.run(outside, self._remedies, "go on without looking inside")
        return proof.trial

    def _confirm(self, trials: Trials) -> bool:
        """Run once more with only what the user will paste, and no op recorded. That tests the recorder too."""
        agreed = self._latest
        assert agreed is not None
        plain = [as_the_user_applies(remedy) for remedy in self._remedies]
        if agreed.scope.level != "ops" and plain == self._remedies:
            return True
        scope = Scope(agreed.scope.steps, "steps")
        across = trials.run(scope, plain, "check that recording ops leaves the result alone", against=agreed.first)
        if across.finding is None:
            return True
        repeat = trials.run(scope, plain, "check that the script repeats with no op recorded", against=across.last)
        if repeat.finding:
            return self._mend(trials, repeat, repeat.finding) is not None
        self._notes.append(
            "Recording disturbed the run: "
            f"it repeats at the ops level and at the steps level, but the two differ from step {across.finding.step}. "
            "Compare only captures of one level, and please report this."
        )
        return True

    def _outcome(self, verified: bool, stopped: str | None) -> Outcome:
        latest = self._latest
        if latest is None:
            raise RunError(
                f"The check ended before two runs could be compared: {stopped}. Its logs are in {self._bench.folder}."
            )
        outcome = (self._first_diverged or latest).outcome
        verdict = outcome.verdict
        if self._findings:
            verdict = Verdict.DIVERGED
        elif stopped or self._fell_short:
            verdict = Verdict.INCOMPLETE
        proven = sum(finding.confidence is Confidence.PROVEN for finding in self._findings)
        summary = (
            f"{count(len(self._findings), 'finding')}, {proven} proven"
            if self._findings
            else sentence(latest.result)[:-1]
        )
        if self._findings and verified:
            summary += f"; with the fix, {latest.result}"
        details = {
            "command": list(self._command),
            "against": self._against and list(self._against),
            "folder": str(self._bench.folder),
            "runs": self._bench.runs,
            "steps": latest.first.steps,
            "seconds": round(time.monotonic() - self._bench.started, 1),
            "summary": summary,
            "experiments": self._experiments,
            "paste": lines_to_paste(self._remedies),
            "environment": variables_of(self._remedies),
            "edits": [edit for remedy in self._remedies if (edit := remedy.edit())],
            "verified": verified and bool(self._remedies),
            "reproducers": self._reproducers,
            "notes": self._notes,
            "stopped": stopped,
        }
        return replace(outcome, verdict=verdict, findings=self._findings, check=details)

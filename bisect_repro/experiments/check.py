"""The whole investigation: find a difference, prove its cause, remove it, and go on to the next."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bisect_repro.analysis.outcome import Outcome
from bisect_repro.diagnosis.causes.kernel_choice import COMPILER
from bisect_repro.diagnosis.findings import Confidence, Finding, Verdict
from bisect_repro.diagnosis.remedy import Remedy, SeedAt
from bisect_repro.diagnosis.wording import count, listing, sentence
from bisect_repro.errors import NotComparableError, RunError
from bisect_repro.experiments.bench import Bench, BoundReachedError, Extent, NothingRecordedError
from bisect_repro.experiments.inside import is_too_coarse, look_inside, with_kernel_names
from bisect_repro.experiments.leftovers import START_AFRESH, blame_leftovers
from bisect_repro.experiments.lengths import FIRST_SECONDS, longer_extent
from bisect_repro.experiments.miscompilation import try_the_compiler
from bisect_repro.experiments.patch import Patch, make_patch
from bisect_repro.experiments.proof import Prover
from bisect_repro.experiments.remedies import as_the_user_applies, lines_to_paste, variables_of
from bisect_repro.experiments.replay import replay
from bisect_repro.experiments.trials import Trial, Trials

_CHANCES_TO_RACE = 3
_REPEATS_OF_A_LEVEL = 2


class Investigation:
    def __init__(
        self,
        bench: Bench,
        command: Sequence[str],
        *,
        against: Sequence[str] | None,
        runs: int,
        max_steps: int | None,
        wants_patch: bool = False,
    ) -> None:
        self.patch: Patch | None = None
        self._wants_patch = wants_patch
        self._bench = bench
        self._command = command
        self._against = against
        self._runs = runs
        self._max_steps = max_steps
        self._experiments: list[dict[str, Any]] = []
        self._findings: list[Finding] = []
        self._proven: list[tuple[Remedy, Finding]] = []
        self._reproducers: list[dict[str, str]] = []
        self._notes: list[str] = []
        self._first_diverged: Trial | None = None
        self._latest: Trial | None = None
        self._fell_short = False  # the runs agreed, but not all that was asked for could be run
        self._recurred = False  # they differed again, after they had agreed
        self._verified = False

    @property
    def _remedies(self) -> list[Remedy]:
        return [remedy for remedy, _ in self._proven]

    def run(self) -> Outcome:
        stopped = None
        try:
            self._verified = self._investigate()
            self._warn_of_repeated_numbers()
            if self._wants_patch and self._findings:
                self._make_patch()
        except KeyboardInterrupt:
            stopped = "it was interrupted"
        except BoundReachedError as bound:
            stopped = str(bound)
        except RunError as error:
            if not self._findings:
                raise
            self._bench.say(str(error))
            stopped = "the script failed in a later run"
        return self._outcome(stopped)

    def _investigate(self) -> bool:
        """Find and remove every difference. Returns whether the runs agree in the end."""
        if self._against is None:
            trials = self._trials(self._command)
            return self._settle(trials, "look for a difference") and self._confirm(trials)
        for name, command in (("the first command", self._command), ("the second command", self._against)):
            known = len(self._findings)
            agrees = self._settle_alone(command, name)
            if len(self._findings) > known:
                consequence = "" if agrees else ", so the two were not compared"
                self._notes.append(sentence(f"{name} does not agree with itself{consequence}"))
            if not agrees:
                return False
        return self._settle(self._trials(self._command, self._against), "compare the two commands")

    def _settle_alone(self, command: Sequence[str], name: str) -> bool:
        """Settle one of two commands. It starts without the files that the other wrote, which may be why it fails."""
        guard = self._bench.guard
        written = guard.changed_files() if guard else []
        try:
            return self._settle(self._trials(command), f"check {name} against itself")
        except RunError as error:
            if not written:
                raise
            raise RunError(
                f"{error}\nIt started without what the first command wrote ({listing(written)}). "
                "If it needs that, run the first command once by yourself, or add --keep-writes."
            ) from error

    def _trials(self, *commands: Sequence[str]) -> Trials:
        return Trials(self._bench, commands, self._runs, self._experiments)

    def _settle(self, trials: Trials, why: str) -> bool:
        """Search from the start, and go on until the runs agree or nothing helps."""
        trial, searched = self._search(trials, Extent(self._max_steps, seconds=FIRST_SECONDS), why)
        return self._follow(trials, trial, searched)

    def _follow(self, trials: Trials, trial: Trial, searched: Extent) -> bool:
        """Lengthen the runs while they agree, and remove what differs when they do not."""
        while True:
            if trial.finding:
                mended = self._mend(trials, trial, trial.finding)
                if mended is None:
                    return False
                trial = self._latest = mended
            elif not trial.agrees:
                return False
            elif trial.extent != searched:  # that was a zoom
                trial, searched = self._search(trials, searched, "they agree there, so run longer")
            elif longer := self._longer_than(trial):
                trial, searched = self._search(trials, longer, "they agree so far, so run longer")
            elif provoked := self._provoke_races(trials, trial):
                trial = self._latest = provoked
            else:
                return True

    def _search(self, trials: Trials, extent: Extent, why: str) -> tuple[Trial, Extent]:
        """Look for a difference. Returns the trial and the extent searched, which is wider if the trial zoomed in."""
        trial = self._latest = trials.run(extent, self._remedies, why)
        searched = trial.extent
        if trial.finding and extent.level != "ops":
            trial = self._latest = trials.zoom(trial, self._remedies)
        self._doubt_proofs(trial)
        return trial, searched

    def _provoke_races(self, trials: Trials, agreed: Trial) -> Trial | None:
        """Run again if an op is known to race, since threads often finish in the same order by luck."""
        racing = agreed.racing_ops()
        if not racing or len(trials.commands) > 1:
            return None
        for _ in range(_CHANCES_TO_RACE):
            trial = trials.run(
                agreed.extent, self._remedies, f"{racing[0]} is known to race, so run again", against=agreed.first
            )
            if trial.finding:
                self._doubt_proofs(trial)
                return trial
        self._notes.append(
            f"{listing(racing)} can race, though no difference showed in {agreed.runs + _CHANCES_TO_RACE} runs."
        )
        return None

    def _longer_than(self, trial: Trial) -> Extent | None:
        reached_the_limit = self._max_steps is not None and trial.extent.steps == self._max_steps
        if reached_the_limit or (trial.first.finished and trial.last.finished):
            return None
        longer = longer_extent(trial.last, trial.extent.level, self._max_steps, self._bench.seconds_for_a_run)
        if longer is None and not self._fell_short:
            self._leave_incomplete(
                f"The script goes on past step {trial.steps:,}. "
                "Longer runs would not fit in the time limit; raise --timeout, or set --max-steps."
            )
        return longer

    def _mend(self, trials: Trials, trial: Trial, finding: Finding) -> Trial | None:
        """Narrow a finding down and prove it. Returns a trial with its remedy in force, or None if none worked."""
        self._first_diverged = self._first_diverged or trial
        # Each stage replaces the last entry, so that Ctrl-C reports what is known by then.
        self._findings.append(finding)
        if trial.extent.level != "ops":
            self._notes.append(
                "The difference did not recur when every op was recorded. It is rare, or recording slows a race away."
            )
            return None
        outside = trial.extent
        if is_too_coarse(trial, finding):
            trial, finding = self._look_inside(trials, trial, finding)
            self._findings[-1] = finding
        finding = self._findings[-1] = with_kernel_names(trials, trial, finding, self._remedies)
        test_kernel = try_the_compiler if finding.subject == COMPILER else replay
        finding, reproducer = test_kernel(trials, trial, finding, self._remedies)
        self._findings[-1] = finding
        self._reproducers += filter(None, [reproducer])
        proof = Prover(trials, self._remedies, trial, finding).prove()
        self._findings[-1:] = proof.findings
        self._proven += zip(proof.remedies, proof.findings, strict=False)
        if proof.trial is None:
            reported = {each.cause for each in (finding, *proof.findings)}
            self._findings += [other for other in trial.outcome.findings[1:] if other.cause not in reported]
        elif trial.extent != outside:
            return trials.run(outside, self._remedies, "go on without looking inside")
        return proof.trial

    def _look_inside(self, trials: Trials, trial: Trial, finding: Finding) -> tuple[Trial, Finding]:
        """The trial and the finding from inside a compiled call, or those given if a look there shows nothing."""
        closer = look_inside(trials, trial, finding, self._remedies)
        if isinstance(closer, str):
            self._notes.append(closer)
            return trial, finding
        if closer.finding is None:
            return trial, finding
        if self._first_diverged is trial:
            self._first_diverged = closer
        return closer, closer.finding

    def _confirm(self, trials: Trials) -> bool:
        """Run once more with only what the user will paste, with no op recorded, and on the last run's files."""
        agreed, guard = self._latest, self._bench.guard
        assert agreed is not None
        plain = [as_the_user_applies(remedy) for remedy in self._remedies]
        extent = replace(agreed.extent, level="steps")
        on_leftovers = None
        if guard and (written := guard.changed_files()):
            on_leftovers = self._run_on_leftovers(trials, extent, plain, agreed, written)
            if on_leftovers and (on_leftovers.agrees or self._leftovers_explain(trials, on_leftovers, agreed, written)):
                return not self._recurred
        elif agreed.extent == extent and plain == self._remedies:
            return True
        across = trials.run(extent, plain, "check that recording ops leaves the result alone", against=agreed.first)
        if across.finding:
            if provoked := trials.with_other_garbage(agreed, self._remedies):
                self._latest = provoked
                return self._follow(trials, provoked, agreed.extent) and self._confirm(trials)
            return self._recording_explains(trials, across, agreed, plain)
        if on_leftovers:
            self._report_rare(on_leftovers)
        elif not across.agrees:
            self._leave_incomplete(f"The last run was not like those before it: {across.result}.")
        return across.agrees and not self._recurred

    def _recording_explains(self, trials: Trials, across: Trial, agreed: Trial, plain: list[Remedy]) -> bool:
        """Whether runs at two levels differ only because of the recording, as they do if each level repeats itself.

        A fault with few outcomes often repeats by luck, so each level must do so more than once.
        """
        levels = [
            (across.extent, plain, across.last, "check that the script repeats with no op recorded"),
            (agreed.extent, self._remedies, agreed.first, "check that it repeats as it was first recorded"),
        ]
        for extent, remedies, earlier, why in levels * _REPEATS_OF_A_LEVEL:
            repeat = trials.run(extent, remedies, why, against=earlier)
            if repeat.finding:
                self._report_rare(repeat)
            elif not repeat.agrees:
                self._leave_incomplete(f"The last run was not like those before it: {repeat.result}.")
            if not repeat.agrees:
                return False
        assert across.finding is not None
        self._notes.append(
            "Recording disturbed the run: "
            f"it repeats at the ops level and at the steps level, but the two differ from step {across.finding.step}. "
            "Compare only captures of one level, and please report this."
        )
        return True

    def _report_rare(self, trial: Trial) -> None:
        """Report a difference between runs like those that had agreed. Two more that agreed would prove nothing."""
        assert trial.finding is not None
        self._first_diverged = self._first_diverged or trial
        self._doubt_proofs(trial)
        self._findings.append(trial.finding)
        self._recurred = True
        self._notes.append("Some runs agree and others do not. To find such a fault and prove its fix, add --runs 8.")

    def _doubt_proofs(self, trial: Trial) -> None:
        """Withdraw the proof of each finding whose difference is back in a trial, though its remedy was in force."""
        doubt = "A later run with that change differed there again, so those may have agreed by luck."
        for number, finding in enumerate(self._findings):
            if finding.confidence is Confidence.PROVEN and trial.brings_back(finding):
                evidence = [*finding.evidence, doubt]
                self._findings[number] = replace(finding, confidence=Confidence.POSSIBLE, evidence=evidence)

    def _leave_incomplete(self, why: str) -> None:
        self._fell_short = True
        self._notes.append(why)

    def _run_on_leftovers(
        self, trials: Trials, extent: Extent, remedies: list[Remedy], agreed: Trial, written: list[str]
    ) -> Trial | None:
        """Run on the files that the last run left. None if the script does not then train, or cannot be compared."""
        subject = f"A run that starts from what another left ({listing(written)})"
        try:
            why = "start from the files that the last run left"
            trial = trials.run(extent, remedies, why, against=agreed.last, on_leftovers=True)
        except (NothingRecordedError, NotComparableError):
            self._leave_incomplete(f"{subject} does not train, as when it resumes a run that has ended. {START_AFRESH}")
            return None
        except RunError as error:  # it fails aloud, so it gives no other result
            self._notes.append(f"{subject} fails: {str(error).splitlines()[-1][:300]}")
            return None
        if trial.agrees or trial.finding:
            return trial
        self._leave_incomplete(f"{subject} could not be compared: {trial.result}. {START_AFRESH}")
        return None

    def _leftovers_explain(self, trials: Trials, across: Trial, agreed: Trial, written: list[str]) -> bool:
        """Find out why the run on leftover files differed, and report it. Returns whether a cause was found.

        That run changed both the files and the level of recording, so the files are now changed alone.
        """
        assert across.finding is not None
        control = trials.run(agreed.extent, self._remedies, "start from the original files again", against=agreed.first)
        if control.finding:  # it has nothing to do with the files
            self._report_rare(control)
            return True
        if not control.agrees:
            return False
        trial = self._run_on_leftovers(trials, agreed.extent, self._remedies, control, written)
        if trial is None or trial.finding is None:
            return False
        self._first_diverged = self._first_diverged or trial
        finding, remedy = blame_leftovers(trial, written, repeats=trial.finding.step == across.finding.step)
        self._findings.append(finding)
        self._proven.append((remedy, finding))
        return True

    def _warn_of_repeated_numbers(self) -> None:
        """Warn of a fixed seed on a line that runs often. The runs agree, but each sample gets the same noise."""
        for change in (remedy.change for remedy in self._remedies):
            if not isinstance(change, SeedAt) or change.argument_of or change.advice:
                continue
            if self._bench.sources.may_repeat_its_numbers(change.line):
                file, line = change.line
                self._notes.append(
                    f"With a fixed seed, {file}:{line} gives the same numbers each time that it runs. If it runs for "
                    "each sample or step, make the generator once, or seed it with that sample's or step's number."
                )

    def _make_patch(self) -> None:
        if not self._verified or self._latest is None:
            self._notes.append("No patch was written, because no set of changes was seen to make the runs agree.")
            return
        trials = self._trials(self._command, *filter(None, [self._against]))
        patch = make_patch(trials, replace(self._latest.extent, level="steps"), self._proven)
        if isinstance(patch, str):
            self._notes.append(patch)
        else:
            self.patch = patch

    def _outcome(self, stopped: str | None) -> Outcome:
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
        details = self._details(latest, self._summary(latest, verdict), stopped)
        return replace(outcome, verdict=verdict, findings=self._findings, check=details)

    def _summary(self, latest: Trial, verdict: Verdict) -> str:
        if not self._findings:
            result = sentence(latest.result).removesuffix(".")
            if verdict is Verdict.INCOMPLETE and latest.agrees:
                return f"{result}, but the check is not complete"
            return result
        proven = sum(finding.confidence is Confidence.PROVEN for finding in self._findings)
        found = f"{count(len(self._findings), 'finding')}, {proven} proven"
        return f"{found}; with the fix, {latest.result}" if self._verified else found

    def _details(self, latest: Trial, summary: str, stopped: str | None) -> dict[str, Any]:
        """The `check` field of the report."""
        return {
            "command": list(self._command),
            "against": self._against and list(self._against),
            "folder": str(self._bench.folder),
            "runs": self._bench.runs,
            "steps": latest.steps,
            "longest_run": self._bench.longest,
            "seconds": round(time.monotonic() - self._bench.started, 1),
            "summary": summary,
            "experiments": self._experiments,
            "paste": lines_to_paste(self._remedies),
            "environment": variables_of(self._remedies),
            "edits": [edit for remedy in self._remedies if (edit := remedy.edit())],
            "verified": self._verified and bool(self._remedies),
            "reproducers": self._reproducers,
            "notes": self._notes,
            "stopped": stopped,
            "patch": None,
        }

"""The whole investigation: find a difference, prove its cause, remove it, and go on to the next."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_repro.analysis.outcome import Outcome
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.remedy import SeedAt
from bisect_repro.diagnosis.wording import sentence
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Bench, BoundReachedError
from bisect_repro.experiments.conclusion import conclude
from bisect_repro.experiments.confirmation import Agreement, Confirmation
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.patch import Patch, make_patch
from bisect_repro.experiments.resuming import Resuming
from bisect_repro.experiments.search import Search
from bisect_repro.experiments.tolerant import Answer, TolerantCheck
from bisect_repro.experiments.trials import Trials
from bisect_repro.options import GRAFT_BUDGET


class Investigation:
    def __init__(
        self,
        bench: Bench,
        command: Sequence[str],
        *,
        against: Sequence[str] | None,
        runs: int,
        max_steps: int | None,
        resumes: bool = False,
        tolerance: Tolerance | None = None,
        budget: int = GRAFT_BUDGET,
    ) -> None:
        """With `resumes`, the command `against` resumes from a checkpoint of the other.

        With a `tolerance` the two may differ by rounding, and each keeps up to `budget` bytes of tensors for grafts.
        """
        self._tolerance = tolerance
        self._budget = budget
        self._resumes = resumes
        self.patch: Patch | None = None
        self._bench = bench
        self._commands = [command] if against is None else [command, against]
        self._runs = runs
        self._max_steps = max_steps
        self._ledger = Ledger()

    def run(self) -> Outcome:
        """Investigate until all is known or a bound is reached. Ctrl-C gives the outcome so far."""
        stopped = None
        try:
            with self._bench.held:
                self._investigate()
        except KeyboardInterrupt:
            stopped = "it was interrupted"
        except BoundReachedError as bound:
            stopped = str(bound)
        except RunError as error:
            if not self._ledger.findings:
                raise
            self._bench.say(str(error))
            stopped = "the script failed in a later run"
        return conclude(self._ledger, self._bench, self._commands, stopped)

    def _investigate(self) -> None:
        if len(self._commands) == 1:
            self._ledger.verified = self._settle_one_command()
        elif self._resumes:
            self._ledger.verified = self._settle_a_resume()
        elif self._tolerance:
            self._ledger.verified = self._settle_within(self._tolerance)
        else:
            self._ledger.verified = self._settle_two_commands()
        self._warn_of_repeated_numbers()
        if self._bench.wants_patch and self._ledger.findings:
            self._make_patch()

    def _trials(self, commands: Sequence[Sequence[str]]) -> Trials:
        return Trials(self._bench, commands, self._runs, self._ledger.experiments)

    def _search(self, commands: Sequence[Sequence[str]]) -> Search:
        return Search(self._trials(commands), self._ledger, self._max_steps)

    def _settle_one_command(self) -> bool:
        """Find and remove every difference between its runs. Returns whether they agree in the end."""
        search = self._search(self._commands)
        agree = search.from_the_start("look for a difference")
        while agree:
            agreed = self._ledger.latest
            assert agreed is not None
            result = Confirmation(self._trials(self._commands), self._ledger, agreed).run()
            if isinstance(result, Agreement):
                return result is Agreement.HOLDS
            agree = search.go_on_from(result, agreed.extent)
        return False

    def _settle_two_commands(self) -> bool:
        """Make each agree with itself, and then the two with each other. Returns whether they do in the end."""
        return self._settle_each_alone() and self._search(self._commands).from_the_start("compare the two commands")

    def _settle_within(self, tolerance: Tolerance) -> bool:
        """Find what makes the two differ by more than rounding. Returns whether they agree in the end."""
        ledger = self._ledger
        answer = TolerantCheck(self._bench, self._commands, ledger, tolerance, self._budget).run(self._max_steps)
        if answer is Answer.NOT_REPEATABLE:
            ledger.notes.clear()
            if not self._settle_each_alone():
                return False
            answer = TolerantCheck(self._bench, self._commands, ledger, tolerance, self._budget).run(self._max_steps)
        if answer is Answer.NOT_REPEATABLE:
            ledger.notes.append("One command does not always agree with itself, so the limits are the fixed ones.")
        return answer is Answer.AGREE

    def _settle_each_alone(self) -> bool:
        for name, command in zip(("the first command", "the second command"), self._commands, strict=True):
            known = len(self._ledger.findings)
            agrees = self._search([command]).from_the_start(f"check {name} against itself")
            if len(self._ledger.findings) > known:
                consequence = "" if agrees else ", so the two were not compared"
                self._ledger.notes.append(sentence(f"{name} does not agree with itself{consequence}"))
            if not agrees:
                return False
        return True

    def _settle_a_resume(self) -> bool:
        """Make the first agree with itself, and find what the second lacks. Returns whether they then agree."""
        if not self._search(self._commands[:1]).from_the_start("check the first command against itself"):
            self._ledger.notes.append("The first command does not agree with itself, so it was not resumed.")
            return False
        trials = Trials(self._bench, self._commands, self._runs, self._ledger.experiments, resumes=True)
        return Resuming(trials, self._ledger).run()

    def _warn_of_repeated_numbers(self) -> None:
        """Warn of a fixed seed on a line that runs often. The runs agree, but each sample gets the same noise."""
        for change in (remedy.by_hand.change for remedy in self._ledger.remedies):
            if not isinstance(change, SeedAt) or change.argument_of or change.advice:
                continue
            if self._bench.sources.may_repeat_its_numbers(change.line):
                file, line = change.line
                self._ledger.notes.append(
                    f"With a fixed seed, {file}:{line} gives the same numbers each time that it runs. If it runs for "
                    "each sample or step, make the generator once, or seed it with that sample's or step's number."
                )

    def _make_patch(self) -> None:
        ledger = self._ledger
        if not ledger.verified or ledger.latest is None:
            ledger.notes.append("No patch was written, because no set of changes was seen to make the runs agree.")
            return
        patch = make_patch(self._trials(self._commands), replace(ledger.latest.extent, level="steps"), ledger.proven)
        if isinstance(patch, str):
            ledger.notes.append(patch)
        else:
            self.patch = patch

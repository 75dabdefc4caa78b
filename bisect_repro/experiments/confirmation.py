"""Tests an agreement once more: with only what the user will paste, no op recorded, garbage and leftover files."""

from dataclasses import replace
from enum import Enum, auto

from bisect_repro.diagnosis.remedy import PinnedSource, Remedy
from bisect_repro.diagnosis.wording import listing, op_at
from bisect_repro.errors import NotComparableError, RunError
from bisect_repro.experiments.bench import Extent, Made, NothingRecordedError
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.leftovers import START_AFRESH, blame_leftovers
from bisect_repro.experiments.plain_runs import varies_unrecorded
from bisect_repro.experiments.remedies import as_the_user_applies
from bisect_repro.experiments.trials import OTHER_GARBAGE, Trial, Trials

_REPEATS_OF_A_LEVEL = 2
_FURTHER_CONTROLS = 2


class Agreement(Enum):
    HOLDS = auto()
    FAILS = auto()  # the ledger says why


class Confirmation:
    def __init__(self, trials: Trials, ledger: Ledger, agreed: Trial) -> None:
        self._trials = trials
        self._ledger = ledger
        self._agreed = agreed
        self._without_ops = replace(agreed.extent, level="steps")
        self._as_pasted = [as_the_user_applies(remedy) for remedy in ledger.remedies]
        self._garbage = [OTHER_GARBAGE] if trials.bench.can_apply(OTHER_GARBAGE) else []
        guard = trials.bench.guard
        self._written = guard.changed_files() if guard else []

    def run(self) -> Agreement | Trial:
        """Whether the agreement holds, or a trial with a further difference, from which the search must go on."""
        if pins := [each.name for each in self._ledger.remedies if isinstance(each.change, PinnedSource)]:
            # Any change to the run shifts what it takes from such a source, and would get the blame.
            self._ledger.notes.append(f"The runs agree only with {listing(pins)}. Mend that line, and check again.")
            return Agreement.FAILS
        notes = list(self._ledger.notes)
        try:
            return self._confirm()
        except RunError:
            if not self._garbage:
                raise
        # Native code that uses freed memory can crash on garbage, though it never does in the user's runs.
        self._garbage, self._ledger.notes[:] = [], notes
        result = self._run_without_ops(None)
        return self._confirm() if result is Agreement.HOLDS and self._written else result

    def _confirm(self) -> Agreement | Trial:
        if not self._written:
            was_just_so = self._agreed.extent == self._without_ops and self._as_pasted == self._ledger.remedies
            return Agreement.HOLDS if was_just_so else self._run_without_ops(None)
        on_leftovers = self._run_on_leftovers(self._without_ops, [*self._as_pasted, *self._garbage], self._agreed.last)
        if on_leftovers is None:
            return self._run_without_ops(None)
        if on_leftovers.agrees:
            return Agreement.HOLDS
        return self._by_garbage() or self._change_files_alone(on_leftovers) or self._run_without_ops(on_leftovers)

    def _by_garbage(self) -> Agreement | Trial | None:
        """None if other bytes in new memory change nothing. Memory that is fresh from the system always holds zeros."""
        agreed, ledger, bench = self._agreed, self._ledger, self._trials.bench
        provoked = self._trials.with_other_garbage(agreed, ledger.remedies) if self._garbage else None
        finding = provoked and provoked.finding
        if not (finding and finding.output and agreed.first.finished):
            return provoked
        command, runs = self._trials.commands[0], (agreed.first, agreed.last)
        # A plain run would lack the remedies, and differ for that.
        if not ledger.remedies and varies_unrecorded(bench, command, finding.output["file"], runs):
            return provoked
        bench.varies_memory, self._garbage = False, []
        ledger.notes.append(
            f"Memory that is never filled reaches {op_at(finding.op, finding.stack)}. "
            "It held the same in these runs, but other bytes in it change that result."
        )
        return self._run_without_ops(None)

    def _run_without_ops(self, unexplained: Trial | None) -> Agreement | Trial:
        """Run from the original files. `unexplained` is a run on leftover files that differed, and not by them."""
        why = "check that recording in detail leaves the result alone"
        trial = self._trials.run(self._without_ops, [*self._as_pasted, *self._garbage], why, against=self._agreed.first)
        if trial.finding:
            return self._by_garbage() or self._repeat_each_level(trial)
        if unexplained:
            return self._rare(unexplained)
        return Agreement.HOLDS if trial.agrees else self._unlike_the_others(trial)

    def _repeat_each_level(self, across: Trial) -> Agreement:
        """Runs at two levels differ only because of the recording if each level repeats itself.

        A fault with few outcomes often repeats by luck, so each level must do so more than once.
        """
        agreed = self._agreed
        levels = [
            (across.extent, self._as_pasted, across.last, "check that the script repeats with less recorded"),
            (agreed.extent, self._ledger.remedies, agreed.first, "check that it repeats as it was first recorded"),
        ]
        for extent, remedies, earlier, why in levels * _REPEATS_OF_A_LEVEL:
            repeat = self._trials.run(extent, remedies, why, against=earlier)
            if repeat.finding:
                return self._rare(repeat)
            if not repeat.agrees:
                return self._unlike_the_others(repeat)
        assert across.finding is not None
        self._ledger.notes.append(
            "Recording disturbed the run: "
            f"it repeats at the ops level and at the steps level, but the two differ from step {across.finding.step}. "
            "Compare only captures of one level, and please report this."
        )
        return Agreement.HOLDS

    def _run_on_leftovers(self, extent: Extent, remedies: list[Remedy], earlier: Made) -> Trial | None:
        """Run on the files that the last run left. None if the script does not then train, or cannot be compared."""
        subject = f"A run that starts from what another left ({listing(self._written)})"
        try:
            why = "start from the files that the last run left"
            trial = self._trials.run(extent, remedies, why, against=earlier, on_leftovers=True)
        except (NothingRecordedError, NotComparableError):
            self._ledger.leave_incomplete(
                f"{subject} does not train, as when it resumes a run that has ended. {START_AFRESH}"
            )
            return None
        except RunError as error:  # it fails aloud, so it gives no other result
            self._ledger.notes.append(f"{subject} fails: {error.last_line}")
            return None
        if trial.agrees or trial.finding:
            return trial
        self._ledger.leave_incomplete(f"{subject} could not be compared: {trial.result}. {START_AFRESH}")
        return None

    def _change_files_alone(self, across: Trial) -> Agreement | None:
        """Find out why a run differed that had both other files and another level. None if that stays unknown."""
        assert across.finding is not None
        ledger, extent = self._ledger, self._agreed.extent
        why = "start from the original files again"
        control = self._trials.run(extent, ledger.remedies, why, against=self._agreed.first)
        if control.finding:  # it has nothing to do with the files
            return self._rare(control)
        if not control.agrees:
            return None
        trial = self._run_on_leftovers(extent, ledger.remedies, control.last)
        if trial is None or trial.finding is None:
            return None
        for _ in range(_FURTHER_CONTROLS):  # a fault that shows in some runs may have struck just those two
            control = self._trials.run(extent, ledger.remedies, why, against=self._agreed.first)
            if control.finding:
                return self._rare(control)
        finding, remedy = blame_leftovers(trial, self._written, repeats=trial.finding.step == across.finding.step)
        ledger.add_finding(trial, finding)
        ledger.proven.append((remedy, finding))
        return Agreement.HOLDS

    def _rare(self, trial: Trial) -> Agreement:
        """Report a difference between runs like those that had agreed. Two more that agreed would prove nothing."""
        assert trial.finding is not None
        self._ledger.doubt_proofs(trial)
        self._ledger.add_finding(trial, trial.finding)
        self._ledger.notes.append(
            "Some runs agree and others do not. To find such a fault and prove its fix, add --runs 8."
        )
        return Agreement.FAILS

    def _unlike_the_others(self, trial: Trial) -> Agreement:
        self._ledger.leave_incomplete(f"The last run was not like those before it: {trial.result}.")
        return Agreement.FAILS

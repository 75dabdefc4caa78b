"""Runs a command, ever longer, until a difference shows. Each one is removed, so that the next can show."""

from bisect_repro.diagnosis.wording import listing
from bisect_repro.experiments.bench import Bench, Extent
from bisect_repro.experiments.chance import vary_chance
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.lengths import FIRST_SECONDS, longer_extent
from bisect_repro.experiments.mending import mend
from bisect_repro.experiments.trials import Trial, Trials

_CHANCES_TO_RACE = 3


class Search:
    def __init__(self, trials: Trials, ledger: Ledger, max_steps: int | None) -> None:
        self._trials = trials
        self._ledger = ledger
        self._max_steps = max_steps

    def from_the_start(self, why: str) -> bool:
        """Go on until the runs agree or nothing helps. Returns whether they agree."""
        trial, searched = self._search(Extent(self._max_steps, seconds=FIRST_SECONDS), why)
        return self.go_on_from(trial, searched)

    def go_on_from(self, trial: Trial, searched: Extent) -> bool:
        """Lengthen the runs while they agree, and remove what differs when they do not. Returns whether they agree."""
        while True:
            self._ledger.latest = trial
            if trial.finding:
                mended = mend(self._trials, self._ledger, trial, trial.finding)
                if mended is None:
                    return False
                trial = mended
            elif not trial.agrees:
                return False
            elif trial.extent != searched:  # that was a zoom
                trial, searched = self._search(searched, "they agree there, so run longer")
            elif longer := longer_than(trial, self._max_steps, self._trials.bench, self._ledger):
                if trial.extent.level == "ops":
                    self._ledger.steps_in_detail = trial.steps
                trial, searched = self._search(longer, "they agree so far, so run longer")
            elif provoked := self._provoke_races(trial) or vary_chance(self._trials, self._ledger, trial):
                trial = provoked
            else:
                return True

    def _search(self, extent: Extent, why: str) -> tuple[Trial, Extent]:
        """Look for a difference. Returns the trial and the extent searched, which is wider if the trial zoomed in."""
        ledger = self._ledger
        trial = ledger.latest = self._trials.run(extent, ledger.remedies, why)
        searched = trial.extent
        if trial.finding and extent.level != "ops" and not trial.finding.output:
            trial = self._trials.zoom(trial, ledger.remedies)
        ledger.doubt_proofs(trial)
        return trial, searched

    def _provoke_races(self, agreed: Trial) -> Trial | None:
        """Run again if an op is known to race, since threads often finish in the same order by luck."""
        racing = agreed.racing_ops()
        if not racing or len(self._trials.commands) > 1:
            return None
        why = f"{racing[0]} is known to race, so run again"
        for _ in range(_CHANCES_TO_RACE):
            trial = self._trials.run(agreed.extent, self._ledger.remedies, why, against=agreed.first)
            if trial.finding:
                self._ledger.doubt_proofs(trial)
                return trial
        runs = agreed.runs + _CHANCES_TO_RACE
        self._ledger.notes.append(f"{listing(racing)} can race, though no difference showed in {runs} runs.")
        return None


def longer_than(trial: Trial, max_steps: int | None, bench: Bench, ledger: Ledger) -> Extent | None:
    """The extent of a trial that gets further. None if there is no further to get, or no time for it."""
    reached_the_limit = max_steps is not None and trial.extent.steps == max_steps
    if reached_the_limit or (trial.first.finished and trial.last.finished):
        return None
    longer = longer_extent(trial.last, trial.extent.level, max_steps, bench.seconds_for_a_run)
    if longer is None and not ledger.fell_short:
        ledger.leave_incomplete(
            f"The script goes on past step {trial.steps:,}. "
            "Longer runs would not fit in the time limit; raise --timeout, or set --max-steps."
        )
    return longer

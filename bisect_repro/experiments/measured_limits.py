"""Gives each tensor of a whole run the limit that rounding alone reaches there, step by step."""

import time
from collections.abc import Sequence
from dataclasses import replace

from bisect_repro.analysis.hosting import Hosting, choose_host
from bisect_repro.comparison.grafts.donations import choices
from bisect_repro.comparison.grafts.rounding import measure_noise
from bisect_repro.comparison.noise import Noise
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.remedy import Remedy, with_fewer_bits
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Made
from bisect_repro.experiments.graft_files import GraftFiles
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.trace.events import Missing
from bisect_repro.trace.reader import Reader


class MeasuredLimits:
    def __init__(self, trials: Trials, hosting: Hosting, ledger: Ledger) -> None:
        self._trials = trials
        self._bench = trials.bench
        self._hosting = hosting
        self._ledger = ledger
        self._host = hosting.host
        self._command = trials.commands["AB".index(hosting.host)]

    def _trials_with(self, commands: Sequence[Sequence[str]], tolerance: Tolerance) -> Trials:
        return Trials(self._bench, commands, 2, self._ledger.experiments, tolerance=tolerance)

    def _hosts_run(self, trial: Trial) -> Made:
        return trial.first if self._host == "A" else trial.last

    def host_repeats(self, trial: Trial) -> bool:
        """If it does not, chance would be measured as rounding."""
        extent, why = replace(trial.extent, graft_step=None), f"check run {self._host} against itself"
        alone = self._trials_with([self._command], self._hosting.tolerance)
        return alone.run(extent, self._ledger.remedies, why, against=self._hosts_run(trial)).finding is None

    def applied_to(self, trial: Trial) -> Trial:
        """The trial as it reads with those limits."""
        began, why = time.monotonic(), f"give run {self._host} one bit less, to see how far rounding moves it"
        try:
            trial = self._measured(trial, self._ledger.remedies, why)
            if any(entry["reason"] == Missing.PICKS for entry in trial.outcome.missing):
                trial = self._with_the_same_picks(trial, why)
        except (RunError, OSError):
            self._trials.note(why, "the script failed", began)
            return trial
        self._trials.note(why, f"with those limits, {trial.result}", began)
        return trial

    def _measured(self, trial: Trial, remedies: Sequence[Remedy], why: str) -> Trial:
        extent = replace(trial.extent, level="layers", inside=False, graft_step=None)
        coarse = self._bench.run(self._command, extent, [*remedies, with_fewer_bits(self._hosting.most_bits)], why)
        with Reader(self._hosts_run(trial).capture) as plain, Reader(coarse.capture) as rounded:
            noise = Noise(measure_noise(plain, rounded), self._host)
        tolerance = replace(self._hosting.tolerance, noise=noise)
        return self._trials_with(self._trials.commands, tolerance).compared_again(trial)

    def _with_the_same_picks(self, trial: Trial, why: str) -> Trial:
        """A tipped router sends a token elsewhere. That is rare and large, so no second run shows its size."""
        hosting = choose_host(trial.first.capture, trial.last.capture, None, self._hosting.tolerance, self._bench.held)
        if hosting is None or not hosting.is_of_one_program:
            return trial
        with GraftFiles(self._bench) as files:
            for roles in hosting.by_rank:
                files.add(roles.hosts_run.rank, choices(roles))
            remedies = [*self._ledger.remedies, files.remedy(files.points)]
            pinned = self._bench.run(self._command, trial.extent, remedies, f"give run {self._host} the other's picks")
            trial = replace(trial, first=pinned) if self._host == "A" else replace(trial, last=pinned)
            trial = self._measured(trial, remedies, why)
        self._ledger.notes.append(
            f"At a few near-ties the runs pick otherwise, so run {self._host} got the other's picks."
        )
        return trial

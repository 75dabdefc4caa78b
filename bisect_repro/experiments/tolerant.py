"""Whether two commands differ by more than rounding, with the limits measured and each layer judged by itself."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from bisect_repro.analysis.fields import AddedError
from bisect_repro.analysis.hosting import Hosting, choose_host
from bisect_repro.analysis.updates import at_the_update
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.kernel_choice.compiler import COMPILER
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.diagnosis.symptom import Shape
from bisect_repro.errors import NotComparableError, RunError
from bisect_repro.experiments.bench import Bench, Extent
from bisect_repro.experiments.grafting import Grafting, Shown
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.lengths import FIRST_SECONDS
from bisect_repro.experiments.measured_limits import MeasuredLimits
from bisect_repro.experiments.miscompilation import replay_kernels
from bisect_repro.experiments.search import longer_than
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.options import GraftStep
from bisect_repro.trace.events import Kind

_NO_HOST = (
    "No layer was grafted, and the limits are the fixed ones. "
    "That takes one run whose PyTorch layers are not compiled, and that is not cut into other pieces over ranks."
)


class Answer(Enum):
    AGREE = auto()
    DO_NOT_AGREE = auto()  # or that is not known
    NOT_REPEATABLE = auto()  # chance would pass for rounding


class TolerantCheck:
    def __init__(
        self, bench: Bench, commands: Sequence[Sequence[str]], ledger: Ledger, tolerance: Tolerance, budget: int
    ) -> None:
        self._bench = bench
        self._ledger = ledger
        self._tolerance = tolerance
        self._budget = budget
        self._trials = Trials(bench, commands, 2, ledger.experiments, tolerance=tolerance)
        self._ranking: list[AddedError] = []

    def run(self, max_steps: int | None) -> Answer:
        extent = Extent(max_steps, inside=True, seconds=FIRST_SECONDS, graft_step=GraftStep(0, self._budget))
        trial = self._enter(self._trials.run(extent, self._ledger.remedies, "compare the two commands"))
        hosting = self._choose_host(trial, None)
        if hosting is None and _bits_differ(trial):
            self._ledger.notes.append(_NO_HOST)
        first = self._graft(trial, hosting) if hosting and _bits_differ(trial) else Shown()
        if hosting and (findings := first.findings):
            is_proven = findings[0].confidence is Confidence.PROVEN  # which takes a host that repeats
            if not (is_proven or MeasuredLimits(self._trials, hosting, self._ledger).host_repeats(trial)):
                return Answer.NOT_REPEATABLE
            return self._report(trial, [*findings, *filter(_is_the_optimizers, trial.outcome.findings)])
        while True:
            if hosting and self._may_be_rounding(trial):
                limits = MeasuredLimits(self._trials, hosting, self._ledger)
                if not limits.host_repeats(trial):
                    return Answer.NOT_REPEATABLE
                trial = self._enter(limits.applied_to(trial))
            if trial.finding:
                later = (
                    self._at_a_later_step(trial, hosting, trial.finding) if hosting and first.layers_are_cleared else []
                )
                return self._report(trial, later or trial.outcome.findings)
            longer = longer_than(trial, max_steps, self._bench, self._ledger) if trial.agrees else None
            if longer is None:
                return Answer.AGREE if trial.agrees else Answer.DO_NOT_AGREE
            why = "they agree so far, so run longer"
            trial = self._enter(self._trials.run(replace(longer, level="layers"), self._ledger.remedies, why))

    def _enter(self, trial: Trial) -> Trial:
        """Make it the ledger's latest, with what the grafts have measured."""
        summary = trial.outcome.tolerance
        if summary and self._ranking:
            summary = summary | {"layers": self._ranking, "layers_are_estimates": False}
        self._ledger.latest = replace(trial, outcome=replace(trial.outcome, tolerance=summary))
        return self._ledger.latest

    def _report(self, trial: Trial, findings: list[Finding]) -> Answer:
        ledger, trial = self._ledger, self._enter(trial)
        ledger.first_diverged = trial
        known = len(ledger.findings)
        ledger.findings += findings
        if findings[0].subject == COMPILER:
            ledger.findings[known], reproducer = replay_kernels(self._trials, trial, findings[0], ledger.remedies)
            ledger.reproducers += filter(None, [reproducer])
        return Answer.DO_NOT_AGREE

    def _choose_host(self, trial: Trial, step: int | None) -> Hosting | None:
        try:
            return choose_host(trial.first.capture, trial.last.capture, step, self._tolerance, self._bench.held)
        except NotComparableError:
            return None

    def _graft(self, trial: Trial, hosting: Hosting) -> Shown:
        """Both commands run again first, unless they have kept the tensors of this step."""
        wanted = GraftStep(hosting.step, self._budget, hosting.depth_that_fits(self._budget))
        if wanted.depth is not None:
            self._ledger.notes.append(
                f"The tensors of step {hosting.step} do not fit in --budget, so only the layers down to depth "
                f"{wanted.depth} kept them all. Raise it, or use a smaller batch."
            )
        fitting: Hosting | None = hosting
        if wanted != trial.extent.graft_step:
            extent = replace(trial.extent, level="ops", inside=True, graft_step=wanted)
            extent = extent.up_to(hosting.steps_to_run) if hosting.steps_to_run else extent
            trial = self._trials.run(extent, self._ledger.remedies, f"keep the tensors of step {hosting.step}")
            fitting = self._choose_host(trial, hosting.step)
        shown = self._try_grafts(trial, fitting) if fitting else Shown(notes=[_NO_HOST])
        self._ledger.notes += shown.notes
        self._ranking = shown.ranking or self._ranking
        self._enter(self._ledger.latest or trial)
        return shown

    def _try_grafts(self, trial: Trial, hosting: Hosting) -> Shown:
        try:
            return Grafting(self._trials, hosting, trial.extent, self._ledger.remedies, self._tolerance).run()
        except OSError as error:
            return Shown(notes=[f"No layer was grafted, since the tensors could not be written: {error.strerror}."])
        except (RunError, NotComparableError) as error:
            self._bench.say(str(error))
            return Shown(
                notes=[f"Run {hosting.host} failed with the other's tensors, so no layer was judged by itself."]
            )

    def _may_be_rounding(self, trial: Trial) -> bool:
        finding = trial.finding
        is_measured = self._tolerance.rtol is None and finding is not None
        return is_measured and not any(map(_is_a_changed_value, trial.outcome.findings))

    def _at_a_later_step(self, trial: Trial, first: Hosting, finding: Finding) -> list[Finding]:
        """Only between runs of one program can it be seen whether the weights are still close."""
        summary = trial.outcome.tolerance
        beyond = summary["first_too_large"] if summary else None
        if not (summary and beyond) or beyond["step"] == first.step:
            return []
        if any(map(_is_a_changed_value, trial.outcome.findings)):
            return []
        if not first.is_of_one_program:
            follows_the_update = beyond["step"] == first.step + 1 and finding.cause is Cause.UNEXPLAINED
            return [at_the_update(finding, first.step, weights_were_measured=False)] if follows_the_update else []
        hosting = self._choose_host(trial, beyond["step"])
        shown = self._graft(trial, hosting) if hosting else Shown()
        if shown.weights_are_apart:
            return [at_the_update(finding, first.step, weights_were_measured=True)]
        return shown.findings


def _bits_differ(trial: Trial) -> bool:
    return bool(trial.outcome.tolerance and trial.outcome.tolerance["largest"])


def _is_a_changed_value(finding: Finding) -> bool:
    return finding.case is not None and finding.case.symptom.shape is Shape.CHANGED_VALUE


def _is_the_optimizers(finding: Finding) -> bool:
    """Grafts end before the update, so they cannot show another setting of it."""
    return _is_a_changed_value(finding) and finding.case is not None and finding.case.symptom.kind is Kind.STATE

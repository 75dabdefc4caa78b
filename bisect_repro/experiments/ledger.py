"""What an investigation has found so far. It can be reported at any moment, as after Ctrl-C."""

from dataclasses import dataclass, field, replace

from bisect_repro.analysis.fields import Experiment, Reproducer
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.experiments.trials import Trial

_MAY_BE_LUCK = "A later run with that change differed there again, so those may have agreed by luck."


@dataclass
class Ledger:
    findings: list[Finding] = field(default_factory=list)
    proven: list[tuple[Remedy, Finding]] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    reproducers: list[Reproducer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_diverged: Trial | None = None  # the report draws this one
    latest: Trial | None = None  # of the search
    steps_in_detail: int = 0  # that agreed before the search went on with longer runs
    fell_short: bool = False  # the runs agreed, but not all that was asked for could be run
    verified: bool = False  # with all the remedies in force, the runs agreed in the end

    @property
    def remedies(self) -> list[Remedy]:
        """Those that every further run has in force."""
        return [remedy for remedy, _ in self.proven]

    def add_finding(self, trial: Trial, finding: Finding) -> None:
        self.first_diverged = self.first_diverged or trial
        self.findings.append(finding)

    def leave_incomplete(self, why: str) -> None:
        self.fell_short = True
        self.notes.append(why)

    def doubt_proofs(self, trial: Trial) -> None:
        """Withdraw the proof of each finding whose difference is back in a trial, though its remedy was in force."""
        for number, finding in enumerate(self.findings):
            if finding.confidence is Confidence.PROVEN and trial.brings_back(finding):
                self.findings[number] = replace(finding.saying(_MAY_BE_LUCK), confidence=Confidence.POSSIBLE)

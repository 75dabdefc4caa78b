"""All the evidence about one symptom. Experiments add to it, and its decision always follows from all that it holds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.decide import Decision, decide, strength
from bisect_repro.diagnosis.hypothesis import Hypothesis, Support
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.rule import Rule
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.table import all_rules


@dataclass(frozen=True, eq=False)
class Case:
    """It can be decided at any time, and put into words while its captures are open."""

    symptom: Symptom
    hypotheses: tuple[Hypothesis, ...]
    ruled_out: Collection[Cause] = ()
    failed: frozenset[Remedy] = frozenset()
    loss_step: int | None = None  # the first step at which the losses differ
    remarks: tuple[str, ...] = ()  # sentences that hold whatever the cause

    @cached_property
    def decision(self) -> Decision:
        return decide(self.symptom, self.hypotheses, self.ruled_out, self.failed)

    @property
    def best(self) -> Hypothesis:
        return self.decision.best

    def with_hypothesis(self, hypothesis: Hypothesis) -> "Case":
        """The case with a hypothesis that no rule proposed. One that was tested replaces any earlier proof."""
        others = self.hypotheses
        if hypothesis.support is Support.TESTED:
            others = tuple(each for each in others if each.support is not Support.TESTED)
        return replace(self, hypotheses=(hypothesis, *others))

    def with_failed(self, remedies: Iterable[Remedy]) -> "Case":
        """The case after the difference stayed with each of these remedies in force."""
        return replace(self, failed=self.failed.union(remedies))

    def with_proof_of(self, hypothesis: Hypothesis) -> "Case":
        """The case after an experiment has borne out one of its hypotheses."""
        proven = replace(hypothesis, support=Support.TESTED, partial=False, also_fits=())
        return replace(self.with_hypothesis(proven), failed=self.failed.difference(proven.remedies))

    def behind(self, remedy: Remedy) -> Hypothesis:
        """The strongest hypothesis that proposed a remedy, and that still stands."""
        decision = self.decision
        standing = (decision.best, *decision.kin, *decision.rivals)
        return max((each for each in standing if remedy in each.remedies), key=strength)


def open_case(symptom: Symptom, rules: Iterable[Rule] | None = None) -> Case:
    """Ask each rule what it makes of a symptom."""
    hypotheses: list[Hypothesis] = []
    for rule in rules or all_rules():
        if symptom.shape in rule.shapes:
            hypotheses += rule.propose(symptom)
    return Case(symptom, tuple(hypotheses))

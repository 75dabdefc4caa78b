"""The one place where hypotheses meet."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Confidence
from bisect_repro.diagnosis.hypothesis import Hypothesis, Support
from bisect_repro.diagnosis.remedy import Tested
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.table import Rule, all_rules, info_of

_TABLE = list(Cause)
_UNTESTED = Tested()


class Decision(NamedTuple):
    best: Hypothesis
    confidence: Confidence = Confidence.POSSIBLE
    rivals: Sequence[Hypothesis] = ()  # the others that still stand
    kin: Sequence[Hypothesis] = ()  # others of the same cause, whose remedies are worth trying too
    too_small: Sequence[Hypothesis] = ()  # dropped because they only round

    @property
    def alternatives(self) -> list[Cause]:
        causes = [*self.best.also_fits, *(rival.cause for rival in self.rivals)]
        return [cause for cause in dict.fromkeys(causes) if cause is not self.best.cause]


def decide(
    symptom: Symptom, refuted: Collection[Cause] = (), rules: Iterable[Rule] | None = None, tested: Tested = _UNTESTED
) -> Decision:
    """Run every rule, drop what cannot be the cause, and weigh the rest.

    `refuted` are the causes that a measurement has ruled out.
    """
    standing, too_small = [], []
    for hypothesis in _strongest_first(symptom, rules or all_rules(), tested):
        if hypothesis.cause in refuted or _is_refuted(hypothesis, tested):
            continue
        if _can_be_large_enough(hypothesis, symptom):
            standing.append(hypothesis)
        else:
            too_small.append(hypothesis)
    best, *others = standing
    rivals = [other for other in others if _still_stands(other, best)]
    kin = [other for other in others if other.cause is best.cause and other.support >= Support.GUESSED]
    confidence = Confidence.POSSIBLE if rivals or _is_in_doubt(best, symptom) else Confidence.LIKELY
    return Decision(best, confidence, rivals, kin, too_small)


def _strongest_first(symptom: Symptom, rules: Iterable[Rule], tested: Tested) -> list[Hypothesis]:
    """Every rule's hypotheses. One whose remedy has worked goes before all others."""
    proposed = [hypothesis for rule in rules for hypothesis in rule(symptom)]
    proposed.sort(key=_strength, reverse=True)
    proposed.sort(key=lambda hypothesis: tested.worked not in hypothesis.remedies)
    return proposed


def _is_refuted(hypothesis: Hypothesis, tested: Tested) -> bool:
    """Whether its remedies all failed. What the recording shows stands even so, unless it can only round."""
    if not hypothesis.remedies or not tested.failed.issuperset(hypothesis.remedies):
        return False
    return hypothesis.support is not Support.OBSERVED or only_rounds(hypothesis)


def _strength(hypothesis: Hypothesis) -> tuple[object, ...]:
    """The key by which hypotheses are ranked, which owes nothing to the order of the rules."""
    explains = hypothesis.cause is not Cause.UNEXPLAINED
    place_in_table = _TABLE.index(hypothesis.cause)
    return hypothesis.support, explains, hypothesis.closeness, -place_in_table, type(hypothesis.facts).__name__


def only_rounds(hypothesis: Hypothesis) -> bool:
    """Whether all that this hypothesis can explain is a difference in rounding."""
    return info_of(hypothesis.cause).only_rounds and not hypothesis.any_size


def _can_be_large_enough(hypothesis: Hypothesis, symptom: Symptom) -> bool:
    if symptom.size is None or not only_rounds(hypothesis):
        return True
    return symptom.size.is_rounding(like=info_of(hypothesis.cause).rounds_like)


def _still_stands(other: Hypothesis, best: Hypothesis) -> bool:
    """Whether the evidence for the best hypothesis leaves room for another."""
    if other.cause is Cause.UNEXPLAINED:
        return False
    if other.cause is best.cause:  # as with two unseeded generators
        as_good = (other.support, other.closeness) == (best.support, best.closeness)
        return as_good and bool(other.suspects) and other.suspects != best.suspects
    # What the recording shows at the symptom explains a weaker sign away. A guess explains nothing away.
    if best.support >= Support.CONSISTENT:
        return other.support is best.support
    return other.support >= best.support - 1


def _is_in_doubt(best: Hypothesis, symptom: Symptom) -> bool:
    """Whether a hypothesis falls short of `likely` even with no rival."""
    if best.cause is Cause.UNEXPLAINED or best.partial or best.also_fits:
        return True
    if best.support is Support.GUESSED or symptom.found_by_name:
        return True
    size_unknown = symptom.size is None and only_rounds(best)
    return size_unknown and best.support is not Support.OBSERVED

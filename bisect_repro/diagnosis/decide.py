"""The one place where hypotheses meet."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Confidence, Hypothesis, Support
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.table import info_of

_CAUSES = list(Cause)


class Decision(NamedTuple):
    best: Hypothesis
    confidence: Confidence
    rivals: Sequence[Hypothesis]  # the others that still stand
    kin: Sequence[Hypothesis]  # others of the same cause, whose remedies are worth trying too
    too_small: Sequence[Hypothesis]  # dropped because they only round

    @property
    def alternatives(self) -> list[Cause]:
        causes = [*self.best.also_fits, *(rival.cause for rival in self.rivals)]
        return [cause for cause in dict.fromkeys(causes) if cause is not self.best.cause]


def decide(
    symptom: Symptom,
    hypotheses: Iterable[Hypothesis],
    ruled_out: Collection[Cause] = (),
    failed: Collection[Remedy] = (),
) -> Decision:
    """Drop the hypotheses that cannot be right, and weigh the rest.

    `ruled_out` are causes that a measurement excludes. Each remedy in `failed` was in force, and the difference stayed.
    """
    standing, too_small = [], []
    for hypothesis in sorted(hypotheses, key=strength, reverse=True):
        if hypothesis.cause in ruled_out or _is_refuted(hypothesis, failed):
            continue
        if _can_be_large_enough(hypothesis, symptom):
            standing.append(hypothesis)
        else:
            too_small.append(hypothesis)
    best, *others = standing
    rivals = [other for other in others if _still_stands(other, best)]
    kin = [other for other in others if other.cause is best.cause and other.support >= Support.GUESSED]
    return Decision(best, _confidence(best, rivals, symptom), rivals, kin, too_small)


def strength(hypothesis: Hypothesis) -> tuple[object, ...]:
    """The key by which hypotheses are ranked, which owes nothing to the order of the rules."""
    explains = hypothesis.cause is not Cause.UNEXPLAINED
    place = _CAUSES.index(hypothesis.cause)
    return hypothesis.support, explains, hypothesis.link, hypothesis.sign, -place, type(hypothesis.facts).__name__


def only_rounds(hypothesis: Hypothesis) -> bool:
    """Whether all that this hypothesis can explain is a difference in rounding."""
    return info_of(hypothesis.cause).only_rounds and not hypothesis.any_size


def _is_refuted(hypothesis: Hypothesis, failed: Collection[Remedy]) -> bool:
    """Whether its remedies all failed. What was seen stands even so, unless it can only round."""
    if not hypothesis.remedies or not all(remedy in failed for remedy in hypothesis.remedies):
        return False
    return hypothesis.support < Support.OBSERVED or only_rounds(hypothesis)


def _can_be_large_enough(hypothesis: Hypothesis, symptom: Symptom) -> bool:
    if symptom.size is None or not only_rounds(hypothesis):
        return True
    return symptom.size.is_rounding(like=info_of(hypothesis.cause).rounds_like)


def _still_stands(other: Hypothesis, best: Hypothesis) -> bool:
    """Whether the evidence for the best hypothesis leaves room for another."""
    if other.cause is Cause.UNEXPLAINED or best.support is Support.TESTED:
        return False
    if other.cause is best.cause:  # as with two unseeded generators
        is_as_good = (other.support, other.link, other.sign) == (best.support, best.link, best.sign)
        return is_as_good and bool(other.suspects) and other.suspects != best.suspects
    # What the recording shows at the symptom explains a weaker sign away. A guess explains nothing away.
    if best.support >= Support.CONSISTENT:
        return other.support is best.support
    return other.support >= best.support - 1


def _confidence(best: Hypothesis, rivals: Sequence[Hypothesis], symptom: Symptom) -> Confidence:
    if rivals or best.partial or best.also_fits:
        return Confidence.POSSIBLE
    if best.support is Support.TESTED:
        return Confidence.PROVEN
    return Confidence.POSSIBLE if _is_in_doubt(best, symptom) else Confidence.LIKELY


def _is_in_doubt(best: Hypothesis, symptom: Symptom) -> bool:
    """Whether a hypothesis falls short of `likely` even with no rival."""
    if best.cause is Cause.UNEXPLAINED or best.support is Support.GUESSED:
        return True
    if symptom.found_by_name or symptom.unlike:
        return True
    is_of_unknown_size = symptom.size is None and only_rounds(best)
    return is_of_unknown_size and best.support is not Support.OBSERVED

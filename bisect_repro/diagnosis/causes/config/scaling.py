"""The gradients of a run in pieces are the other run's, but for a factor or for how much each piece counts."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import arithmetic
from bisect_repro.diagnosis.evidence.pieces import Beyond, beyond_the_limit, line_of_the_loss
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.excess_openings import excess_opening
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Look

_TELLING = 4  # of the largest gradients


class AllScaled(NamedTuple):
    side: str
    factor: float
    number: str  # that the factor is, or whose inverse it is. Empty if it is none

    def tell(self, symptom: Symptom) -> Story:
        seen = f"Every gradient in run {self.side} is {self.factor:.4g} times run {OTHER[self.side]}'s"
        hidden = "An optimizer such as Adam hides that in the weights, but clipping and its epsilon do not."
        if not self.number:
            fix = "Give the loss the same scale in both runs, and clip by the norm of the whole gradient."
            return Story("all gradients are off by one factor", [*excess_opening(symptom), f"{seen}.", hidden], [fix])
        how = "multiplied" if self.factor > 1 else "divided"
        fix = f"Divide by {self.number} just once. DDP and FSDP already average the gradients over the ranks."
        evidence = [*excess_opening(symptom), f"{seen}: it is {how} by {self.number} once too often.", hidden]
        return Story(f"the gradients are off by {self.number}", evidence, [fix])


class ScaledByRank(NamedTuple):
    side: str
    factors: list[float]

    def tell(self, symptom: Symptom) -> Story:
        seen = (
            f"Each rank's gradients in run {self.side} are run {OTHER[self.side]}'s times a factor of that rank's own, "
            f"from {min(self.factors):.4g} to {max(self.factors):.4g}."
        )
        fix = "Add up the squared norms over all ranks before clipping, and count each replicated weight once."
        return Story("each rank clips by the norm of its own shards", [*excess_opening(symptom), seen], [fix])


class PartsWeighedOtherwise(NamedTuple):
    side: str
    weights: arithmetic.Weights | None

    def tell(self, symptom: Symptom) -> Story:
        seen = "The model's outputs agree, so the runs differ in the loss, or in what is done to the gradients."
        if self.weights:
            seen = (
                f"The model's outputs agree. But in run {self.side} the rows of one part count "
                f"{self.weights.least:.3g} times as much as they should, and those of another "
                f"{self.weights.most:.3g} times, as when each rank or part takes the mean over its own tokens."
            )
        fix = (
            "Weigh every row or token alike in both runs: sum the losses of each part, "
            "and divide by the count in the whole batch, not in the part."
        )
        return Story("the parts' gradients do not add up to the batch's", [*excess_opening(symptom), seen], [fix])


@rule(Shape.ERROR_JUMPS)
def gradients_are_scaled(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond = beyond_the_limit(symptom)
    if beyond is None or not beyond.is_a_gradient:
        return
    weights = arithmetic.weights_of_calls(beyond)
    facts: Facts | None = PartsWeighedOtherwise(beyond.side, weights) if weights else _scaled(symptom, beyond)
    origin = () if isinstance(facts, ScaledByRank) else line_of_the_loss(symptom)
    if facts:
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, facts, origin)
    else:
        yield Hypothesis(Cause.CONFIG, Support.BARE, PartsWeighedOtherwise(beyond.side, None), origin, partial=True)


def _scaled(symptom: Symptom, beyond: Beyond) -> Facts | None:
    gradients = beyond.step.results.by_look[Look.GRADIENTS]
    if any(each.fit.error <= beyond.limit and each.fit.a.whole.data.any() for each in gradients):
        return None
    # A gradient that is pure rounding is no multiple of anything.
    by_size = sorted(gradients, key=lambda each: -float(abs(each.fit.a.whole.data).max(initial=0)))
    by_stage = _factors_by_stage(beyond, by_size)
    if by_stage and not arithmetic.are_alike(by_stage, beyond.limit):
        return ScaledByRank(beyond.side, by_stage)
    telling = by_size[:_TELLING]
    factors = [arithmetic.common_factor(beyond, each) for each in telling]
    if factors[0] and all(each and arithmetic.are_alike([each, factors[0]], beyond.limit) for each in factors):
        return AllScaled(beyond.side, factors[0], _count_of(symptom, beyond, factors[0]))
    by_rank = next(filter(None, (arithmetic.factors_by_rank(beyond, each) for each in telling)), None)
    return ScaledByRank(beyond.side, by_rank) if by_rank and not arithmetic.are_alike(by_rank, beyond.limit) else None


def _count_of(symptom: Symptom, beyond: Beyond, factor: float) -> str:
    assert symptom.rebatched is not None
    calls = Counter(call.rank for call in beyond.overlap.shared_calls(beyond.side)) if beyond.overlap else Counter()
    counts = {"ranks": len(symptom.rebatched.ranks[beyond.side]), "accumulated parts": max(calls.values(), default=1)}
    fitting = [name for name, count in counts.items() if arithmetic.as_a_count(factor, count, beyond.limit)]
    if fitting:
        return f"the number of {' or of '.join(fitting)}"
    return "the number of parts" if arithmetic.as_a_count(factor, calls.total(), beyond.limit) else ""


def _factors_by_stage(beyond: Beyond, gradients: list[Tensor]) -> list[float] | None:
    """Where each weight is on one rank: the factor of each rank's largest gradient."""
    largest = {tuple(each.ranks(beyond.side)): each for each in reversed(gradients)}
    factors = [arithmetic.common_factor(beyond, each) for each in largest.values()]
    return list(filter(None, factors)) if all(factors) and all(len(ranks) == 1 for ranks in largest) else None


RULES = (gradients_are_scaled,)

"""A parallel run does not compute what one process does, because it leaves a reduction out or makes one too many."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.pieces.assembly import Joined
from bisect_repro.comparison.pieces.runs import trains
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import arithmetic
from bisect_repro.diagnosis.evidence.pieces import Beyond, beyond_the_limit
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening, tensor_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Kind, Look


class NotReduced(NamedTuple):
    side: str
    what: str
    way: Joined
    is_a_gradient: bool

    def tell(self, symptom: Symptom) -> Story:
        noun, verb = ("sum", "added up") if self.way is Joined.SUM else ("mean", "averaged")
        other = OTHER[self.side]
        seen = f"In run {self.side} each rank has another value for {self.what}, and their {noun} is run {other}'s."
        fix = f"All-reduce {self.what} over the ranks, before anything else uses it."
        if self.is_a_gradient and self.way is Joined.SUM:
            fix = "All-reduce the gradient where it leaves the layer that is cut over the ranks, or else this weight's."
        elif self.is_a_gradient:
            fix = "Average the gradients over the ranks: call the model through its DDP wrapper, outside no_sync()."
        return Story(f"{self.what} is never {verb} over the ranks", [*excess_opening(symptom), seen], [fix])


class ReducedWrongly(NamedTuple):
    side: str
    what: str
    ranks: int | None  # if it is just that many times too large

    def tell(self, symptom: Symptom) -> Story:
        seen = (
            f"In run {self.side}, the ranks' parts of {self.what} add up to run {OTHER[self.side]}'s. "
            "What is made of them is alike on all ranks, and wrong."
        )
        fix = "Add the parts up just once, and add any bias or residual only after that."
        if self.ranks:
            seen = f"In run {self.side}, {self.what} is {self.ranks} times too large, which is the number of ranks."
            fix = (
                "Drop the reduction of a tensor that every rank already has whole. "
                "The sum of a layer's partial outputs needs no reduction in the backward pass."
            )
        summary = f"{self.what} is added up over the ranks {'once too often' if self.ranks else 'wrongly'}"
        return Story(summary, [*excess_opening(symptom), seen], [fix])


def _beyond_on_ranks(symptom: Symptom) -> Beyond | None:
    return beyond_the_limit(symptom) if symptom.rebatched and symptom.rebatched.has_ranks else None


@rule(Shape.ERROR_JUMPS)
def reduction_is_missing(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond = _beyond_on_ranks(symptom)
    if beyond is None or not arithmetic.copies_differ(beyond):
        return
    if way := arithmetic.reduction_that_would_mend(beyond):
        facts = NotReduced(beyond.side, tensor_of(excess_of(symptom).measured), way, beyond.is_a_gradient)
        yield Hypothesis(Cause.COLLECTIVE, Support.OBSERVED, facts)
    elif (partial := arithmetic.last_partial_sum(beyond)) and symptom.rebatched:
        what = f"the output of {wording.layer(symptom.rebatched.layer_of(partial))}"
        origin = partial.pieces[beyond.side][0].event.site.stack
        yield Hypothesis(Cause.COLLECTIVE, Support.CONSISTENT, NotReduced(beyond.side, what, Joined.SUM, False), origin)


@rule(Shape.ERROR_JUMPS)
def reduction_is_doubled(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond, runs = _beyond_on_ranks(symptom), symptom.rebatched
    if beyond is None or runs is None or arithmetic.copies_differ(beyond):
        return
    factor = arithmetic.common_factor(beyond)
    ranks = arithmetic.as_a_count(factor, len(runs.ranks[beyond.side]), beyond.limit) if factor and factor > 1 else None
    gradients = beyond.step.results.by_look[Look.GRADIENTS]
    is_only_some = not beyond.is_a_gradient or any(each.fit.error <= beyond.limit for each in gradients)
    if ranks and is_only_some:
        what = tensor_of(excess_of(symptom).measured)
        yield Hypothesis(Cause.COLLECTIVE, Support.OBSERVED, ReducedWrongly(beyond.side, what, ranks))
    elif partial := arithmetic.last_partial_sum(beyond):
        what = f"the output of {wording.layer(runs.layer_of(partial))}"
        origin = partial.pieces[beyond.side][0].event.site.stack
        yield Hypothesis(
            Cause.COLLECTIVE, Support.CONSISTENT, ReducedWrongly(beyond.side, what, None), origin, partial=True
        )


class ReplicasDrift(NamedTuple):
    side: str
    step: int
    weight: str
    rank: int

    def tell(self, symptom: Symptom) -> Story:
        seen = (
            f"In run {self.side}, after the update of step {self.step}, {self.weight} on rank {self.rank} is no longer "
            "what the other ranks have, though the gradients agreed."
        )
        fix = "Give every rank the same optimizer, learning rate and schedule, and change weights on all ranks or none."
        return Story("the replicas drift apart", [*excess_opening(symptom), seen], [fix])


@rule(Shape.ERROR_JUMPS, Shape.ERROR_GROWS)
def replicas_drift(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond, runs = _beyond_on_ranks(symptom), symptom.rebatched
    if beyond is None or runs is None or not runs.trains:
        return
    gradients = runs.step(runs.steps[0]).results.by_look[Look.GRADIENTS]
    replicated = {each.name for each in gradients if not each.fit.side(beyond.side).layout.cuts}
    if drift := arithmetic.replicas_that_drifted(runs.ranks[beyond.side], symptom.step, replicated):
        updates = runs.side(beyond.side).looks(drift[0], Look.UPDATE)
        origin = next((update.site.stack for update in updates), ())
        # Ranks that only round differently drift too, and their error then grows slowly.
        support = Support.OBSERVED if symptom.shape is Shape.ERROR_JUMPS else Support.CONSISTENT
        yield Hypothesis(
            Cause.COLLECTIVE, support, ReplicasDrift(beyond.side, *drift), origin, sign=Sign.SOURCE_OF_STATE
        )


class NeverUpdates(NamedTuple):
    side: str
    rank: int

    def tell(self, symptom: Symptom) -> Story:
        seen = f"In run {self.side}, rank {self.rank} has a backward pass and no update, where other ranks have both."
        summary = f"rank {self.rank} never updates its weights"
        return Story(summary, [*excess_opening(symptom), seen], ["Step the optimizer on every rank."])


@rule(Shape.ERROR_JUMPS, Shape.ERROR_GROWS)
def rank_never_updates(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond, runs = _beyond_on_ranks(symptom), symptom.rebatched
    if beyond and runs and symptom.step > runs.steps[0] and any(map(trains, runs.ranks[beyond.side])):
        idle = [run for run in runs.ranks[beyond.side] if not trains(run) and run.sites_of(Kind.LOSS).any()]
        for run in idle[:1]:
            yield Hypothesis(Cause.COLLECTIVE, Support.OBSERVED, NeverUpdates(beyond.side, run.rank))


RULES = (reduction_is_missing, reduction_is_doubled, replicas_drift, rank_never_updates)

"""An error is beyond the limit because a layer draws other numbers, as in another batch or in compiled code."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import pieces
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event
from bisect_repro.trace.facts import Fact


class DrawnForBatch(NamedTuple):
    draw: Event

    def tell(self, symptom: Symptom) -> Story:
        draw = wording.op_at(self.draw.site.op, self.draw.site.stack)
        evidence = [*excess_opening(symptom), f"{draw} gives a row other numbers in another batch."]
        return Story("random numbers depend on the batch", evidence, ["Compare in eval mode, or with no dropout."])


@rule(Shape.ERROR_JUMPS)
def draw_depends_on_batch(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.rebatched and (draw := pieces.draw_in_layer(symptom)):
        yield Hypothesis(Cause.RNG, Support.CONSISTENT, DrawnForBatch(draw), partial=True)


class DrawnByCompiler(NamedTuple):
    compiled_side: str
    eager_draw: Event

    def tell(self, symptom: Symptom) -> Story:
        side, site = self.compiled_side, self.eager_draw.site
        seen = (
            f"Run {OTHER[side]} draws in {wording.op_at(site.op, site.stack)}. "
            f"Run {side} is compiled, and its kernels make other numbers from the same seed."
        )
        fix = symptom.run(side).advice.fix(Topic.COMPILERS_DRAWS)
        return Story("the compiler draws its own random numbers", [*excess_opening(symptom), seen], fix)


@rule(Shape.ERROR_JUMPS)
def compiler_draws_otherwise(symptom: Symptom) -> Iterator[Hypothesis]:
    jump = excess_of(symptom).compiled
    if jump and jump.draw:
        facts = DrawnByCompiler(jump.side, jump.draw)
        yield Hypothesis(
            Cause.RNG, Support.OBSERVED, facts, subject=Fact.OWN_DRAWS, shown_at=jump.draw, side=OTHER[jump.side]
        )


class OtherState(NamedTuple):
    draw: Event

    def tell(self, symptom: Symptom) -> Story:
        draw = wording.op_at(self.draw.site.op, self.draw.site.stack)
        evidence = [f"{draw} finds its generator in another state in each run.", *excess_opening(symptom)]
        fix = "Seed both runs just before the model is called, or compare in eval mode."
        return Story("the runs draw other random numbers", evidence, [fix])


@rule(Shape.ERROR_JUMPS)
def layer_draws_other_numbers(symptom: Symptom) -> Iterator[Hypothesis]:
    own = excess_of(symptom).own
    if own and (draw := own.departure.draw):
        yield Hypothesis(Cause.RNG, Support.OBSERVED, OtherState(draw.a), subject="generator", shown_at=draw.a)


RULES = (layer_draws_other_numbers, draw_depends_on_batch, compiler_draws_otherwise)

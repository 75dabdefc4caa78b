"""An error is beyond the limit because one seed gives other numbers in another batch, or in compiled code."""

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


RULES = (draw_depends_on_batch, compiler_draws_otherwise)

"""Draws that go wrong though every generator is seeded: in a recomputed forward pass, or in a pipeline's threads."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.draws import has_traced_draw
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import from_recipe
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Kind, Phase, Role, Stack
from bisect_repro.trace.facts import Fact


class DrawnAnew(NamedTuple):
    side: str
    again: Event
    first: Event

    def tell(self, symptom: Symptom) -> Story:
        generator = self.again.of_role(Role.GENERATOR)[0].slot.name
        draw = f"{wording.work(self.again)} of {wording.line(self.first.site.stack)}"
        evidence = [
            f"Run {self.side} runs {draw} again in the backward pass, and finds {generator} in another state than the "
            "forward pass did. So its gradients belong to other random numbers."
        ]
        summary = f"run {self.side} draws anew when it recomputes the forward pass"
        return Story(summary, evidence, symptom.advice.fix(Topic.RECOMPUTATION))


@rule(*AT_A_ROOT)
def redrawn_in_backward(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame a draw that the backward pass repeats from another state than the forward pass had.

    Activation checkpointing runs a forward pass again, and must give its draws the state that they first had.
    """
    for side, event in symptom.unpaired_work:
        states = event.of_role(Role.GENERATOR)
        if event.site.phase is not Phase.BACKWARD or not states:
            continue
        originals = work.forward_ops_repeated_by(symptom.run(side), event)
        original_states = {state.digest for draw in originals for state in draw.of_role(Role.GENERATOR)}
        if originals and states[0].digest not in original_states:
            facts = DrawnAnew(side, event, originals[0])
            yield Hypothesis(Cause.RNG, Support.OBSERVED, facts, originals[0].site.stack, states[0].slot.name)
            return


class SharedByPipeline(NamedTuple):
    op: str
    written_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            "The batch differs.",
            f"A parallel stage of its dataset runs {self.op} at {wording.line(self.written_at)} from several threads, "
            "so which element gets which random numbers varies, even with a seed.",
        ]
        by_hand = "Or drop num_parallel_calls there, or use a stateless random op with a seed for each element."
        fix = [*symptom.advice.fix(Topic.PARALLEL_STAGE), by_hand]
        return Story("threads of the data pipeline share one generator", evidence, fix)


@rule(*AT_A_ROOT)
def drawn_by_parallel_stage(symptom: Symptom) -> Iterator[Hypothesis]:
    op = symptom.setting(Fact.PARALLEL_DRAW)
    if symptom.kind is not Kind.BATCH or op is None or has_traced_draw(symptom):
        return
    stack = symptom.noted.inner_op(str(op))
    yield Hypothesis(
        Cause.RNG,
        Support.CONSISTENT,
        SharedByPipeline(str(op), stack),
        origin=stack,
        subject=Topic.PARALLEL_STAGE,
        remedies=tuple(from_recipe(Cause.RNG, recipe) for recipe in symptom.advice.recipes(Topic.PARALLEL_STAGE)),
        also_fits=(Cause.DATA,),
    )


RULES = (redrawn_in_backward, drawn_by_parallel_stage)

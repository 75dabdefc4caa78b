"""An error is beyond the limit because of what the model is given, such as the other rows in a batch."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.pieces.runs import OwnCalls
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import pieces
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Kind


class OtherRows(NamedTuple):
    first_step: int

    def tell(self, symptom: Symptom) -> Story:
        evidence = [*excess_opening(symptom), f"In step {self.first_step}, one run has rows that the other lacks."]
        return Story("the runs train on different rows", evidence, ["Give each step the same rows."])


@rule(Shape.ERROR_GROWS, Shape.ERROR_JUMPS)
def trained_on_other_rows(symptom: Symptom) -> Iterator[Hypothesis]:
    runs = symptom.rebatched
    if runs is None or not runs.trains or isinstance(runs, OwnCalls):
        return
    unshared = (step for step, each in runs.coverage.items() if each.sequences is not None and not each.is_whole)
    first_step = min(unshared, default=None)
    beyond = pieces.beyond_the_limit(symptom)
    if first_step is not None and beyond and first_step < symptom.step + beyond.is_a_gradient:
        origin = pieces.line_of_the_loss(symptom)
        yield Hypothesis(Cause.DATA, Support.CONSISTENT, OtherRows(first_step), origin, partial=True)


class DependsOnBatch:
    def tell(self, symptom: Symptom) -> Story:
        layer, evidence = wording.layer(symptom.layer), excess_opening(symptom)
        overlap = symptom.rebatched and symptom.rebatched.step(symptom.step).overlap
        if side := overlap and pieces.run_with_unmasked_padding(overlap):
            evidence.append(f"Run {side} gives the model padding, and no mask among its arguments.")
        fix = (
            f"See what reaches {layer} from other rows or from the padding: "
            "positions that count the padding, a missing mask, or statistics over the batch."
        )
        return Story(f"{layer} is the first to depend on the rest of the batch or on its padding", evidence, [fix])


@rule(Shape.ERROR_JUMPS)
def layer_depends_on_batch(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond = pieces.beyond_the_limit(symptom)
    has_other_batches = beyond and beyond.overlap and not beyond.overlap.is_cut_alike
    if has_other_batches and symptom.kind is Kind.LAYER:
        yield Hypothesis(
            Cause.DATA, Support.BARE, DependsOnBatch(), symptom.pair.b.site.stack, also_fits=(Cause.CONFIG,)
        )


class OtherArguments:
    def tell(self, symptom: Symptom) -> Story:
        fix = "Give both runs the same batches, and compare how each prepares them."
        return Story("the model is given other values", excess_opening(symptom), [fix])


@rule(Shape.ERROR_JUMPS)
def model_is_given_other_values(symptom: Symptom) -> Iterator[Hypothesis]:
    own = excess_of(symptom).own
    if own and own.is_given and not own.departure.exists:
        yield Hypothesis(Cause.DATA, Support.CONSISTENT, OtherArguments(), subject="input")


RULES = (model_is_given_other_values, trained_on_other_rows, layer_depends_on_batch)

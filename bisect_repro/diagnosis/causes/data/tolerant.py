"""An error is beyond the limit because of the other rows in a batch."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import shared_rows
from bisect_repro.diagnosis.excess_openings import excess_opening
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
    if runs is None or not runs.trains or not runs.unshared_steps:
        return
    first_step = min(runs.unshared_steps)
    if first_step <= symptom.step:
        origin = shared_rows.line_of_backward_pass(symptom)
        yield Hypothesis(Cause.DATA, Support.OBSERVED, OtherRows(first_step), origin, partial=True)


class DependsOnBatch:
    def tell(self, symptom: Symptom) -> Story:
        layer, evidence = wording.layer(symptom.layer), excess_opening(symptom)
        if side := shared_rows.run_with_unmasked_padding(symptom):
            evidence.append(f"Run {side} gives the model padding, and no mask among its arguments.")
        fix = (
            f"See what reaches {layer} from other rows or from the padding: "
            "positions that count the padding, a missing mask, or statistics over the batch."
        )
        return Story(f"{layer} is the first to depend on the rest of the batch or on its padding", evidence, [fix])


@rule(Shape.ERROR_JUMPS)
def layer_depends_on_batch(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.rebatched and symptom.kind is Kind.LAYER:
        yield Hypothesis(Cause.DATA, Support.BARE, DependsOnBatch(), also_fits=(Cause.CONFIG,))


RULES = (trained_on_other_rows, layer_depends_on_batch)

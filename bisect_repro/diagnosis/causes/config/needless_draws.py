"""A draw differs that should not be made: dropout in a prediction, or weights that a load was meant to replace."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import CallEval
from bisect_repro.diagnosis.evidence.needless import is_dropout_in_prediction, load_that_left_the_draw
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import rewrite
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import Restoration

_A_SEED_HIDES_IT = "A seed would make the runs agree, and leave the result wrong."


class PredictsWithDropout:
    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            wording.sentence(f"{wording.layer(symptom.layer)} drops values at random, in a run that never trains"),
            _A_SEED_HIDES_IT,
        ]
        fix = "Call eval() on the model before it predicts, and let any functional dropout follow self.training."
        if _is_in_eval_mode(symptom):
            fix = (
                f"The model is in eval mode, so have the dropout at {wording.line(symptom.stack)} follow self.training."
            )
        fix += " If you sample with dropout on purpose, set a seed instead."
        return Story("the model predicts with dropout on", evidence, [fix])


def _is_in_eval_mode(symptom: Symptom) -> bool:
    return {dict(site.settings).get(Fact.MODE) for site in symptom.run().sites} - {None} == {"eval"}


@rule(Shape.OTHER_DRAW)
def dropout_in_prediction(symptom: Symptom) -> Iterator[Hypothesis]:
    if not is_dropout_in_prediction(symptom):
        return
    remedies = []
    callers = [frame for frame in symptom.stack if frame.function != "forward"]
    for frame in [] if _is_in_eval_mode(symptom) else callers:
        line = wording.line((frame,))
        advice = f"Call eval() on the model before {line}."
        remedies.append(rewrite(Cause.CONFIG, f"eval() before {line}", CallEval(frame[:2]), advice))
    yield Hypothesis(Cause.CONFIG, Support.OBSERVED, PredictsWithDropout(), subject="mode", remedies=tuple(remedies))


class LeftUnloaded(NamedTuple):
    load: Restoration

    def tell(self, symptom: Symptom) -> Story:
        line, missing = wording.line(self.load.stack), wording.listing(self.load.missing)
        evidence = [f"The checkpoint that {line} loads lacks {missing}, which keep their random first values."]
        fix = f"Load a checkpoint that has {missing}."
        if unexpected := wording.listing(self.load.unexpected):
            evidence.append(f"It has {unexpected}, for which the model has no place.")
            fix = f"Give the model's {missing} and the checkpoint's {unexpected} the same names."
        fixes = [fix, "Then drop strict=False, so that a missing weight is an error."]
        return Story("a load leaves some weights as they were initialised", [*evidence, _A_SEED_HIDES_IT], fixes)


@rule(Shape.OTHER_DRAW)
def weights_left_unloaded(symptom: Symptom) -> Iterator[Hypothesis]:
    if load := load_that_left_the_draw(symptom):
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, LeftUnloaded(load), load.stack, "missing keys")


RULES = (dropout_in_prediction, weights_left_unloaded)

"""A draw differs that should not be made: dropout in a prediction, or weights that a load was meant to replace."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import CallEval
from bisect_repro.diagnosis.evidence.needless import is_dropout_in_prediction
from bisect_repro.diagnosis.evidence.unloaded import Unloaded, unloaded_weights
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import rewrite
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Holds, Look, Phase
from bisect_repro.trace.facts import Fact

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
    unloaded: Unloaded

    def tell(self, symptom: Symptom) -> Story:
        unloaded = self.unloaded
        line, missing = wording.line(unloaded.stack), wording.listing(unloaded.missing)
        evidence = [f"What {line} loads leaves {missing} with their first values."]
        fixes = [f"Load a checkpoint that has {missing}, under those names."]
        if unexpected := wording.listing(unloaded.unexpected):
            evidence += [f"Missing: {missing}.", f"Unexpected: {unexpected}."]
            fixes = [f"Give the model's {missing} and the checkpoint's {unexpected} the same names."]
        if symptom.shape is Shape.OTHER_DRAW:
            evidence.append(_A_SEED_HIDES_IT)
        if unloaded.is_lenient:
            fixes.append("Then drop strict=False, so that a missing weight is an error.")
        return Story("a load leaves some weights as they were initialised", evidence, fixes)


@rule(*AT_A_ROOT, Shape.OTHER_MODEL)
def weights_left_unloaded(symptom: Symptom) -> Iterator[Hypothesis]:
    is_in_weights = symptom.state is not None and symptom.state.holds in (Holds.PARAMETER, Holds.BUFFER)
    if not (is_in_weights or symptom.phase is Phase.SETUP or symptom.op == Look.MODEL):
        return
    if unloaded := unloaded_weights(symptom):
        facts = LeftUnloaded(unloaded)
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, facts, unloaded.stack, "missing keys", sign=Sign.NAMED_SETTING)


RULES = (dropout_in_prediction, weights_left_unloaded)

"""Bits differ, and nothing in the recordings leads back from them."""

from collections.abc import Iterator

from bisect_repro.diagnosis import output_words, wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.size import nearest_measurement
from bisect_repro.diagnosis.evidence.through_python import origin_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom


class BeganUnrecorded:
    def tell(self, symptom: Symptom) -> Story:
        measured = nearest_measurement(symptom.runs, symptom.scan, symptom.root)
        what = wording.tensor(measured.pair, measured.operands) if measured else "a result"
        evidence = [f"The recorded steps before it agree, but at step {symptom.step} {what} differs."]
        fix = "Capture both runs with --level steps and without --steps, to find the step at which they part."
        return Story("the difference began in a step that was not recorded", evidence, [fix])


@rule(Shape.IN_UNRECORDED_STEP)
def outside_the_chosen_steps(symptom: Symptom) -> Iterator[Hypothesis]:
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, BeganUnrecorded())


class OtherModels:
    def tell(self, symptom: Symptom) -> Story:
        return Story("the runs build different models", [])


@rule(Shape.OTHER_MODEL)
def programs_build_other_models(symptom: Symptom) -> Iterator[Hypothesis]:
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, OtherModels())


class OutputDiffers:
    def tell(self, symptom: Symptom) -> Story:
        assert symptom.output is not None
        evidence = opening(symptom)
        if symptom.run().has_work:
            evidence.append("The models agree, so it comes from other code.")
        origin = origin_of(symptom)
        line = wording.line(origin.stack if origin else symptom.stack)
        fix = f"Find what {line} reads." if symptom.stack else "Find the native code or the program that makes it."
        return Story(f"{output_words.what(symptom.output)} differs", evidence, [fix])


@rule(Shape.OTHER_OUTPUT)
def nothing_leads_to_the_output(symptom: Symptom) -> Iterator[Hypothesis]:
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, OutputDiffers())


RULES = (outside_the_chosen_steps, programs_build_other_models, nothing_leads_to_the_output)

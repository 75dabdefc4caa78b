"""A difference reaches this rank as the result of a collective. Only the other ranks can show where it began."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.collectives import differing_result
from bisect_repro.diagnosis.evidence.settings import DifferingSetting, differing_settings
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.advice import Advice, Topic
from bisect_repro.trace.events import Event, Role, Tag


class OtherResult(NamedTuple):
    result: Event
    repacked: bool  # its buffers have other sizes
    settings: list[DifferingSetting]

    def tell(self, symptom: Symptom) -> Story:
        op = self.result.site.op
        if self.repacked:
            summary = "the values are packed into collectives differently"
            first = f"{op} gets buffers of other sizes in each run, which changes the order of the sum."
        else:
            summary = "a collective gives different results"
            first = wording.sentence(f"{op} gave this rank different values, and nothing that the rank put in differs")
        evidence = [first, *(setting.sentence() for setting in self.settings)]
        return Story(summary, evidence, self._fix(symptom.advice))

    def _fix(self, advice: Advice) -> list[str]:
        if self.settings:
            return [setting.fix() for setting in self.settings]
        if Tag.RECEIVES in self.result.site.tags:
            return ["Receive from each rank by its number, in a fixed order."]
        return advice.fix(Topic.BUCKETS if self.repacked else Topic.COLLECTIVE)


@rule(*AT_A_ROOT)
def result_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    runs, pair = symptom.runs, symptom.pair
    result = differing_result(symptom.root)
    if result is None or runs.a.ranks != runs.b.ranks:
        return
    other_shapes = any(out.a.slot.shape != out.b.slot.shape for out in pair.of_role(Role.OUTPUT))
    settings = [each for each in differing_settings(runs, [result], [pair.b]) if each.cause is Cause.COLLECTIVE]
    yield Hypothesis(
        Cause.COLLECTIVE,
        Support.OBSERVED,
        OtherResult(result, symptom.fork is not None or other_shapes, settings),
        settings=tuple(setting.fact for setting in settings),
        partial=True,  # until the other ranks are seen to have put in the same
    )


RULES = (result_differs,)

"""XLA or TensorFlow timed several GPU kernels and kept the fastest, so each process may have kept another.

This is no cause of its own: it gives `cudnn-algorithm` for a convolution, and `kernel-choice` for a matrix product.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.settings import device_of, may_lie_in_kernel, settings_at
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.remedy import from_recipe
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Role, Setting, Tag
from bisect_repro.trace.facts import Fact, Tuned

_CAUSES: dict[Setting, Cause] = {Tuned.CONVOLUTIONS: Cause.CUDNN_ALGORITHM, Tuned.MATRIX_PRODUCTS: Cause.KERNEL_CHOICE}


class Timed(NamedTuple):
    tuner: str
    tuned: str

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            same_inputs(symptom),
            f"Autotuning is on, so in each process {self.tuner} times GPU kernels for the {self.tuned} "
            "and keeps the fastest.",
            "The capture does not show which ones it kept.",
        ]
        fix = symptom.advice.fix(Topic.AUTOTUNING, self.tuner)
        return Story(f"{self.tuner} was free to choose its kernels by timing", evidence, fix)


@rule(*AT_A_ROOT)
def chosen_by_timing(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect autotuning where it was on. The choices are never seen, so only an experiment makes this sure."""
    events = symptom.events
    timed = [event for event in events if event.setting(Fact.AUTOTUNED) in _CAUSES]
    if not timed or not may_lie_in_kernel(symptom) or any(device_of(event) != "cuda" for event in events):
        return
    tuned, tuner = timed[0].setting(Fact.AUTOTUNED), str(timed[0].setting(Fact.AUTOTUNER))
    cause = _CAUSES[tuned]
    recipes = symptom.advice.recipes(Topic.AUTOTUNING.about(tuner))
    yield Hypothesis(
        cause,
        Support.REMOTE if _agreed_a_step_earlier(symptom) else Support.CONSISTENT,
        Timed(tuner, str(tuned)),
        subject="autotuning",
        remedies=tuple(from_recipe(cause, recipe) for recipe in recipes),
        sign=Sign.TIMING_BESIDE_A_RACE if _only_a_race_competes(symptom) else Sign.USUAL,
        partial=True,
    )


def _agreed_a_step_earlier(symptom: Symptom) -> bool:
    """Whether the same call gave equal outputs in the step before.

    A kernel is chosen once for each process, so another choice would have shown the first time.
    """
    call = symptom.event
    if call.step - 1 not in symptom.runs.steps:
        return False
    earlier = [pair for pair in symptom.runs.pairs(call.step - 1, call.site.kind) if pair.a.site == call.site]
    return bool(earlier) and not any(pair.differing(Role.OUTPUT) for pair in earlier)


def _only_a_race_competes(symptom: Symptom) -> bool:
    return symptom.has_tag(Tag.RACING) and not settings_at(symptom)


RULES = (chosen_by_timing,)

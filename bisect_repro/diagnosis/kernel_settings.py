"""What the causes that lie in a setting of the kernels share: one form of hypothesis, its words and its remedies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.settings import (
    DifferingSetting,
    device_of,
    draws_inside,
    has_unrecorded_inside,
    may_lie_in_kernel,
    settings_at,
)
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.remedy import Paste, Remedy, RunsShare, SettingIs, Variable, from_recipe
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.plan import Snippet
from bisect_repro.trace.events import Kind, Phase, Setting, Tag
from bisect_repro.trace.facts import Fact


class SettingsDiffer(NamedTuple):
    summary: str
    settings: list[DifferingSetting]
    backends: tuple[Setting, Setting] | None = None

    def tell(self, symptom: Symptom) -> Story:
        evidence = []
        if symptom.shape is Shape.SAME_INPUTS or not symptom.by_hand:
            evidence.append(same_inputs(symptom))
        if self.backends:
            evidence.append(f"Its back end is {wording.both(*self.backends)}.")
        evidence += [setting.sentence() for setting in self.settings]
        fixes = dict.fromkeys(setting.fix() for setting in self.settings)
        return Story(self.summary, evidence, list(fixes))


def blame_settings(symptom: Symptom, cause: Cause, summary: str) -> Iterator[Hypothesis]:
    """Propose a cause if one of its settings differs, and the work at the symptom was given the same inputs."""
    settings = settings_at(symptom, cause) if may_lie_in_kernel(symptom) else []
    if settings:
        yield Hypothesis(
            cause,
            Support.CONSISTENT,
            SettingsDiffer(summary, settings),
            subject=settings[0].fact,
            remedies=remedies_for(symptom, cause, settings),
            settings=tuple(name for setting in settings for name in setting.names),
            partial=has_unrecorded_inside(symptom),
            any_size=cause is not Cause.THREADS and draws_inside(symptom),
        )


def remedies_for(symptom: Symptom, cause: Cause, settings: Sequence[DifferingSetting] = ()) -> tuple[Remedy, ...]:
    """The adapter's own recipes against a cause or, if it has none, the first run's value of each setting."""
    remedies = [from_recipe(cause, recipe) for recipe in symptom.advice.recipes(cause)]
    if not remedies:
        remedies = [_first_runs_value(setting) for setting in settings if _can_be_set(setting)]
    return tuple(dict.fromkeys(remedies))


def _can_be_set(setting: DifferingSetting) -> bool:
    return bool(setting.influence.module or setting.influence.variable)


def _first_runs_value(setting: DifferingSetting) -> Remedy:
    if name := setting.influence.variable:
        return Remedy(setting.cause, f"{name}={setting.a}", Variable(name, str(setting.a)), RunsShare(setting.fact))
    snippet = Snippet(setting.influence.module, f"{setting.influence.imports}\n{setting.fix()}")
    return Remedy(setting.cause, setting.fix(), Paste(snippet), SettingIs(setting.fact, setting.a))


def cudnn_not_involved(symptom: Symptom) -> list[str]:
    """A sentence that rules cuDNN out, where the capture does. Users suspect it first."""
    pair = symptom.pair
    if pair.kind is not Kind.OP:
        return []
    if any(device_of(event) != "cuda" or Tag.CUDNN in event.site.tags for event in (pair.a, pair.b)):
        return []
    # In inference mode an op can arrive whole, and choose cuDNN where we do not see it.
    may_be_whole = pair.a.site.phase is Phase.FORWARD and pair.a.setting(Fact.GRAD_MODE) is False
    if may_be_whole and not pair.a.setting(Fact.BACKEND):
        return []
    return ["cuDNN did not run this op."]

"""An optimizer's hyperparameter differs, or one that the script recorded itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import records
from bisect_repro.diagnosis.evidence.arguments import Change, real_changes
from bisect_repro.diagnosis.evidence.hyperparameters import changed_hyperparameters
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Look

_SPELLED_OUT = {"lr": "the learning rate (lr)"}
_MAX_SHOWN = 6


def names_of(changes: Sequence[Change]) -> str:
    return wording.listing(_SPELLED_OUT.get(change.name, change.name) for change in changes)


def values_of(changes: Sequence[Change]) -> list[str]:
    return [
        f"The optimizer's {names_of([change]).removeprefix('the ')} is {wording.both(change.a, change.b)}."
        for change in changes[:_MAX_SHOWN]
    ]


class OtherHyperparameters(NamedTuple):
    changes: Sequence[Change]

    def tell(self, symptom: Symptom) -> Story:
        names, evidence = names_of(self.changes), values_of(self.changes)
        if symptom.step:
            evidence.append("The earlier updates agreed, so look at the schedule or whatever else changes it.")
        fix = f"Use the same {names.removeprefix('the ')} in both runs."
        return Story(f"the runs differ in {names}", evidence, [fix])


@rule(*AT_A_ROOT)
def optimizer_is_set_differently(symptom: Symptom) -> Iterator[Hypothesis]:
    changes = changed_hyperparameters(symptom).real
    if changes and not symptom.resumed:
        facts = OtherHyperparameters(changes)
        yield Hypothesis(
            Cause.CONFIG, Support.OBSERVED, facts, subject=names_of(changes), changes=changes, sign=Sign.NAMED_SETTING
        )


class RecordedConfig(NamedTuple):
    configs: list[Pair]

    @property
    def names(self) -> str:
        return wording.listing(change.name for config in self.configs for change in real_changes(config))

    def tell(self, symptom: Symptom) -> Story:
        evidence = []
        for config in self.configs:
            line = wording.line(config.a.site.stack)
            evidence += [f"At {line}, {name} is {wording.both(a, b)}." for name, a, b in real_changes(config)]
        evidence = evidence[:_MAX_SHOWN]
        if symptom.operands:
            first = wording.tensor(symptom.pair, symptom.operands)
            evidence.append(wording.sentence(f"{first} is the first recorded value to differ"))
        return Story(f"the runs differ in {self.names}", evidence, [f"Use the same {self.names} in both runs."])


@rule(*AT_A_ROOT)
def recorded_config_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a value that the script passed to `run.config`, and that differs.

    The script does not say what its values feed. One that differed before, to no effect, may be a bystander.
    """
    configs = records.differing_configs(symptom) if symptom.by_hand else []
    if not configs:
        return
    root = symptom.event
    if root.site.op == Look.UPDATE and configs[0].a.step == root.step:
        support = Support.CONSISTENT
    elif symptom.shape is Shape.FROM_OUTSIDE or symptom.arguments:
        support = Support.REMOTE
    else:
        support = Support.GUESSED
    facts = RecordedConfig(configs)
    changes = [change for config in configs for change in real_changes(config)]
    yield Hypothesis(Cause.CONFIG, support, facts, configs[0].a.site.stack, facts.names, changes=changes)


RULES = (optimizer_is_set_differently, recorded_config_differs)

"""Which of an optimizer's settings differ, at a symptom in its update."""

from collections.abc import Sequence
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis.evidence.arguments import Change, changes_of
from bisect_repro.diagnosis.evidence.work import has_same_inputs
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Role
from bisect_repro.trace.facts import Fact


class ChangedHyperparameters(NamedTuple):
    real: Sequence[Change] = ()  # these change what the update computes
    implementation: Sequence[Change] = ()  # these change only how


def changed_hyperparameters(symptom: Symptom) -> ChangedHyperparameters:
    """The optimizer's settings that differ, if they can have made this symptom."""
    look = symptom.look(Look.OPTIMIZER) if _may_depend_on_hyperparameters(symptom) else None
    if look is None:
        return ChangedHyperparameters()
    return changes_in_look(look, symptom.advice)


def changes_in_look(look: Pair, advice: Advice) -> ChangedHyperparameters:
    """The settings that differ between two looks at an optimizer, less the labels that no update reads."""
    labels = {name for event in (look.a, look.b) for name in str(event.setting(Fact.LABELS) or "").splitlines()}
    changes = [change for change in _all_changes(look) if labels.isdisjoint(change.name.split("."))]
    options = advice.implementation_options
    implementation = [change for change in changes if change.name.rpartition(".")[2] in options]
    return ChangedHyperparameters([change for change in changes if change not in implementation], implementation)


def _may_depend_on_hyperparameters(symptom: Symptom) -> bool:
    pair, state = symptom.pair, symptom.state
    if symptom.by_hand or symptom.shape is Shape.OTHER_DRAW:
        return False
    if pair.kind is Kind.CALL:  # the update may be somewhere inside it
        return has_same_inputs(symptom.root) and (pair.a.site.phase is Phase.OPTIMIZER or _updates_weights(pair))
    if pair.kind is Kind.OP and symptom.shape is Shape.SAME_INPUTS:
        return False  # a hyperparameter reaches an op as an argument
    if pair.kind is Kind.STATE and state and state.holds in (Holds.GRADIENT, Holds.OPTIMIZER):
        return False  # these go into the update
    return pair.a.site.phase is Phase.OPTIMIZER


def _updates_weights(call: Pair) -> bool:
    return any(out.a.slot.holds in (Holds.PARAMETER, Holds.OPTIMIZER) for out in call.differing(Role.OUTPUT))


def _all_changes(look: Pair) -> list[Change]:
    tensors = [held for held in look.differing(Role.OUTPUT) if held.a.slot.holds is Holds.HYPERPARAMETER]
    return [*changes_of(look), *(Change(held.name, "one value", "another") for held in tensors)]

"""A tolerant comparison fails because the runs choose other values."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.config.hyperparameters import names_of, values_of
from bisect_repro.diagnosis.evidence.arguments import Change, ChangedArguments
from bisect_repro.diagnosis.evidence.hyperparameters import changes_in_look
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening, tensor_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import argument_lines
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Event, Kind, Look, Tag

# A schedule that is computed in another type or order differs by less.
_SAME_NUMBER = 1e-4


class SetApartSlightly(NamedTuple):
    changes: list[Change]

    def tell(self, symptom: Symptom) -> Story:
        names, beyond = names_of(self.changes), excess_of(symptom).measured
        growth = [
            f"The error grows slowly, and first passes the limit of {beyond.limit:.0e} in {tensor_of(beyond)}.",
            "The runs also round differently, which alone can make an error grow in this way.",
        ]
        evidence = [
            *values_of(self.changes),
            *(growth if symptom.shape is Shape.ERROR_GROWS else excess_opening(symptom)),
        ]
        fix = f"Use the same {names.removeprefix('the ')} in both runs, and compare again."
        return Story(f"the runs differ in {names}", evidence, [fix])


@rule(Shape.ERROR_GROWS, Shape.ERROR_JUMPS)
def optimizers_drift_apart(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect the settings of the last update before an error that grew slowly.

    Another weight decay or momentum changes each update so little that its error looks just like amplified rounding.
    Between runs that are cut differently no ops are paired, so nothing else looks at the settings.
    """
    if symptom.shape is Shape.ERROR_JUMPS and not (symptom.rebatched and symptom.step > symptom.runs.steps[0]):
        return
    for look in _last_looks_at_optimizers(symptom):
        if changes := list(filter(_is_far_apart, changes_in_look(look, symptom.advice).real)):
            facts = SetApartSlightly(changes)
            yield Hypothesis(
                Cause.CONFIG, Support.GUESSED, facts, look.a.site.stack, names_of(changes), changes=changes
            )
            return


def _last_looks_at_optimizers(symptom: Symptom) -> list[Pair]:
    """The optimizers' settings in the last step that has any, up to the symptom."""
    for steps_back in (0, 1):
        looks_a, looks_b = _looks_before(symptom, "A", steps_back), _looks_before(symptom, "B", steps_back)
        if looks_a and len(looks_a) == len(looks_b):
            return list(map(Pair, looks_a, looks_b))
    return []


def _looks_before(symptom: Symptom, side: str, steps_back: int) -> list[Event]:
    event = symptom.event_in(side)
    states = symptom.run(side).events(event.step - steps_back, Kind.STATE)
    looks = [look for look in states if look.site.op == Look.OPTIMIZER and look.index < event.index]
    # What a script passes to `run.config` may be a label that no update reads.
    return [look for look in looks if Tag.BY_HAND not in look.site.tags]


def _is_far_apart(change: Change) -> bool:
    """Whether a number differs by more than rounding. Two programs may spell their other options differently."""
    if not (isinstance(change.a, float) and isinstance(change.b, float)):
        return False
    return not math.isclose(change.a, change.b, rel_tol=_SAME_NUMBER)


class ChangedValue(NamedTuple):
    changed: ChangedArguments

    def tell(self, symptom: Symptom) -> Story:
        not_rounding = "That is no rounding, so it fails under any tolerance, however small the error is so far."
        if symptom.kind is not Kind.STATE:
            line = wording.line(symptom.stack)
            fix = f"Find where the value used at {line} comes from, and make it the same in both runs."
            return Story(f"an argument of {symptom.op} differs", [*argument_lines(self.changed), not_rounding], [fix])
        names = names_of(self.changed.changes)
        fix = f"Use the same {names.removeprefix('the ')} in both runs."
        return Story(f"the runs differ in {names}", [*values_of(self.changed.changes), not_rounding], [fix])


@rule(Shape.CHANGED_VALUE)
def value_was_changed(symptom: Symptom) -> Iterator[Hypothesis]:
    if changed := symptom.arguments:
        subject = names_of(changed.changes)
        yield Hypothesis(
            Cause.CONFIG, Support.OBSERVED, ChangedValue(changed), subject=subject, changes=changed.changes
        )


RULES = (optimizers_drift_apart, value_was_changed)

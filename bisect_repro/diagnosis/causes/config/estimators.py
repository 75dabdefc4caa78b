"""An estimator, a splitter or a function has other parameters in each run, or is of another class."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.estimators import is_estimator_call, owner_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.facts import Argument

_MAX_SHOWN = 6
_MAX_TEXT = 90


def _both_values(change: Change) -> str:
    """Put two values into words. Of long ones, only the part where they first differ is shown."""
    a, b = str(change.a), str(change.b)
    if max(len(a), len(b)) <= _MAX_TEXT:
        return wording.both(change.a, change.b)
    differing = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    first = next(differing, min(len(a), len(b)))
    start = max(first - _MAX_TEXT // 3, 0)
    return wording.both(_excerpt(a, start), _excerpt(b, start))


def _excerpt(text: str, start: int) -> str:
    before = "..." if start else ""
    after = "..." if len(text) > start + _MAX_TEXT else ""
    return before + text[start : start + _MAX_TEXT] + after


class OtherClass(NamedTuple):
    change: Change

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"The estimator is {wording.both(self.change.a, self.change.b)}."]
        return Story("the runs use different estimators", evidence, ["Use the same estimator in both runs."])


class OtherParameters(NamedTuple):
    changes: list[Change]

    def tell(self, symptom: Symptom) -> Story:
        evidence = []
        fixes: dict[str, list[str]] = {}
        for change in self.changes[:_MAX_SHOWN]:
            owner = owner_of(symptom.run(), symptom.event, change.name)
            name = change.name.rpartition("__")[2] if owner else change.name
            whose = owner.name if owner else symptom.op
            evidence.append(f"The parameter {name} of {whose} is {_both_values(change)}.")
            where = f" at {wording.line(owner.made_at)}" if owner and owner.made_at else ""
            fixes.setdefault(whose + where, []).append(name)
        fix = [f"Give {owner} the same {wording.listing(names)} in both runs." for owner, names in fixes.items()]
        return Story(f"the runs differ in {wording.listing(change.name for change in self.changes)}", evidence, fix)


@rule(Shape.OTHER_ARGUMENT)
def other_parameters(symptom: Symptom) -> Iterator[Hypothesis]:
    call = symptom.event
    if symptom.arguments is None or not is_estimator_call(call):
        return
    changes = symptom.arguments.changes
    # Where a step is replaced, its parameters are in one run only, and are no news.
    changes = [change for change in changes if None not in (change.a, change.b)] or changes
    first = changes[0]
    owner = owner_of(symptom.run(), call, first.name)
    facts = OtherClass(first) if first.name == Argument.CLASS else OtherParameters(changes)
    yield Hypothesis(Cause.CONFIG, Support.BARE, facts, owner.made_at if owner else (), first.name, changes=changes)


RULES = (other_parameters,)

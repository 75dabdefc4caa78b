"""A rule: what it proposes, and for which shapes of symptom."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from bisect_repro.diagnosis.hypothesis import Hypothesis
from bisect_repro.diagnosis.symptom import Shape, Symptom

Propose = Callable[[Symptom], Iterable[Hypothesis]]


class Rule(NamedTuple):
    shapes: frozenset[Shape]
    propose: Propose


def rule(*shapes: Shape) -> Callable[[Propose], Rule]:
    """Make a rule of a function, which is then asked only about symptoms of these shapes."""
    return lambda propose: Rule(frozenset(shapes), propose)

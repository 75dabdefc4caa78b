"""Which of the settings that differ between the runs can change the work at a symptom."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Event, Holds, Kind, Phase, Role, Setting, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import Influence
from bisect_repro.trace.reader import Reader

# Below this many values, no framework splits an op over threads unless it sums or multiplies matrices.
_SMALLEST_SPLIT = 2048
_SUMS = (Tag.REDUCTION, Tag.MATMUL, Tag.CONVOLUTION, Tag.RNN, Tag.ATTENTION)
_NAMES = {"threads": "The thread count", "cpu": "The CPU", "torch": "The version of torch"}


class DifferingSetting(NamedTuple):
    influence: Influence
    a: Setting
    b: Setting

    @property
    def fact(self) -> str:
        return self.influence.fact

    @property
    def cause(self) -> Cause:
        return Cause(self.influence.cause)

    @property
    def names(self) -> tuple[str, ...]:
        """The setting, and any variable that decides it."""
        return tuple(filter(None, (self.fact, self.influence.chosen_by)))

    def sentence(self) -> str:
        return f"{_NAMES.get(self.fact, self.fact)} is {wording.both(self.a, self.b)}."

    def fix(self) -> str:
        # Only the two placeholders are filled in: a format string from a file could read attributes.
        value = self.influence.values.get(str(self.a), self.a)
        filled = self.influence.fix.replace("{!r}", repr(value)).replace("{}", str(value))
        return filled or f"Give {self.fact} the same value in both runs."


def device_of(event: Event) -> str:
    devices = {slot.device.partition(":")[0] for slot in event.site.slots if slot.device}
    return min(devices - {"cpu"}, default="cpu")


def differing_settings(runs: Runs, work_a: Sequence[Event], work_b: Sequence[Event]) -> list[DifferingSetting]:
    """The adapter that wrote the capture declared what each setting can reach."""
    rounding = [event for event in (*work_a, *work_b) if Tag.EXACT not in event.site.tags]
    found = []
    for influence in runs.a.advice.influences:
        a, b = _value(runs.a, work_a, influence.fact), _value(runs.b, work_b, influence.fact)
        if a == b or influence.cause not in set(Cause):
            continue
        # A variable may be unset in one run. Any other setting that one run lacks was just not recorded there.
        is_variable = influence.fact in runs.a.environment or influence.fact in runs.b.environment
        if (is_variable or None not in (a, b)) and any(_can_change(influence, event) for event in rounding):
            found.append(DifferingSetting(influence, a, b))
    return found


def _value(run: Reader, work: Sequence[Event], fact: str) -> Setting:
    for event in work:
        if event.setting(fact) is not None:
            return event.setting(fact)
    value: Setting = run.environment.get(fact)
    return value


def _can_change(influence: Influence, event: Event) -> bool:
    site = event.site
    if influence.device and influence.device != device_of(event):
        return False
    if influence.cause == Cause.THREADS and site.kind is Kind.OP and not _may_be_split(event):
        return False
    may_hold_any_op = site.kind is not Kind.OP and site.tags <= {Tag.OPENED}
    return influence.tags is None or may_hold_any_op or not site.tags.isdisjoint(influence.tags)


def _may_be_split(op: Event) -> bool:
    if Tag.RANDOM in op.site.tags:
        return False
    largest = max((math.prod(slot.shape) for slot in op.site.slots), default=0)
    return largest >= _SMALLEST_SPLIT or not op.site.tags.isdisjoint(_SUMS)


def may_lie_in_kernel(symptom: Symptom) -> bool:
    """Whether, as far as the recording shows, the work was given the same in both runs."""
    if symptom.by_hand:  # its inputs are seldom all named, so only the error's size can tell
        return symptom.size is not None and not symptom.arguments
    return symptom.shape is Shape.SAME_INPUTS or _is_somewhere_in_backward(symptom)


def _is_somewhere_in_backward(symptom: Symptom) -> bool:
    """Whether the symptom is a gradient in a capture with no ops, which any backward kernel may have made."""
    is_gradient = symptom.state is not None and symptom.state.holds is Holds.GRADIENT
    return not symptom.has_ops and (is_gradient or symptom.phase is Phase.BACKWARD)


def has_unrecorded_inside(symptom: Symptom) -> bool:
    """Whether the work could have been given other constants or tensors without the recording showing it."""
    event = symptom.event
    if symptom.shape is not Shape.SAME_INPUTS:
        return True
    if symptom.by_hand or event.site.kind is Kind.OP or Tag.COMPILED in event.site.tags:
        return False
    if Tag.OPENED in event.site.tags:  # no kernel accounts for it, so it lies in what ran between the graphs
        return True
    if Tag.ESTIMATOR in event.site.tags:  # a library's estimator is given nothing but its data and its parameters
        return event.setting(Fact.PACKAGE) is None
    if event.site.kind is Kind.LAYER:
        return event.site.tags.isdisjoint(_SUMS)
    return event.setting(Fact.PROGRAM) is None and event.setting(Fact.GRAPH_CONSTANTS) is None


def draws_inside(symptom: Symptom) -> bool:
    """Whether the work at the symptom draws random numbers.

    Another machine or back end can turn one generator state into wholly other numbers.
    """
    return any(slot.role is Role.GENERATOR for slot in symptom.event.site.slots)


def settings_at(symptom: Symptom, cause: Cause | None = None) -> list[DifferingSetting]:
    """The differing settings that can change the work at a symptom: all, or those of one cause."""
    found = differing_settings(symptom.runs, [symptom.pair.a], [symptom.pair.b])
    return [setting for setting in found if cause in (None, setting.cause)]


def backend_switches(symptom: Symptom) -> list[DifferingSetting]:
    """The differing settings that can select another back end. A thread count is one."""
    return settings_at(symptom, Cause.KERNEL_CHOICE) + settings_at(symptom, Cause.THREADS)


class KernelNames(NamedTuple):
    """The kernels that ran beneath one op in each run."""

    a: list[str]
    b: list[str]

    def sentence(self) -> str:
        only_a = wording.listing((name for name in self.a if name not in self.b), 2)
        only_b = wording.listing((name for name in self.b if name not in self.a), 2)
        if not (only_a or only_b):
            return "The same kernels ran, but in another order or number."
        return f"Only run A ran {only_a or 'nothing more'}, and only run B ran {only_b or 'nothing more'}."


def kernel_names(symptom: Symptom) -> KernelNames | None:
    """The names of the kernels that each run launched at the symptom. None unless both had --kernels."""
    a, b = symptom.run("A").kernels(symptom.event), symptom.run("B").kernels(symptom.pair.b)
    return None if a is None or b is None else KernelNames(a, b)

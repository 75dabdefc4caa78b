"""The same computation is done by other kernels: another back end, layout or optimizer implementation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Fork
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.hyperparameters import changed_hyperparameters
from bisect_repro.diagnosis.evidence.settings import (
    DifferingSetting,
    KernelNames,
    device_of,
    differing_settings,
    draws_inside,
    has_unrecorded_inside,
    kernel_names,
    settings_at,
)
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import SettingsDiffer, blame_settings, remedies_for
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Kind, Operand, Role, Setting, Stack, Tag
from bisect_repro.trace.facts import Fact

_SUMMARY = "another back end runs the op"
_HAVE_BACKENDS = (Tag.ATTENTION, Tag.RNN, Tag.CONVOLUTION)


@rule(*AT_A_ROOT)
def other_switch(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a differing switch between back ends, where the recording does not say which back end ran."""
    if symptom.kind is not Kind.OP or not symptom.setting(Fact.BACKEND):
        yield from blame_settings(symptom, Cause.KERNEL_CHOICE, _SUMMARY)


class OtherBackend(NamedTuple):
    backends: tuple[Setting, Setting]
    switches: list[DifferingSetting]

    def tell(self, symptom: Symptom) -> Story:
        story = SettingsDiffer(_SUMMARY, self.switches, self.backends).tell(symptom)
        # With no switch to account for it, the layout of the input is what selects a back end.
        return story._replace(fix=story.fix or symptom.advice.fix(Topic.LAYOUT))


@rule(Shape.SAME_INPUTS)
def other_backend(symptom: Symptom) -> Iterator[Hypothesis]:
    pair = symptom.pair
    backends = pair.differing_setting(Fact.BACKEND)
    if not backends or device_of(pair.a) != device_of(pair.b):
        return
    switches = settings_at(symptom, Cause.KERNEL_CHOICE)
    if not switches and settings_at(symptom, Cause.THREADS):
        return  # the thread count chose it
    yield Hypothesis(
        Cause.KERNEL_CHOICE,
        Support.OBSERVED,
        OtherBackend(backends, switches),
        subject=switches[0].fact if switches else Fact.BACKEND,
        remedies=remedies_for(symptom, Cause.KERNEL_CHOICE, switches),
        settings=tuple(switch.fact for switch in switches),
    )


class OtherLayout(NamedTuple):
    read: Operands

    def tell(self, symptom: Symptom) -> Story:
        strides = wording.both(str(self.read.a.slot.strides), str(self.read.b.slot.strides))
        layout = f"Its input {self.read.name} has the same values in another layout: strides {strides}."
        summary = "another memory layout leads to another kernel"
        return Story(summary, [same_inputs(symptom), layout], symptom.advice.fix(Topic.LAYOUT))


@rule(Shape.SAME_INPUTS)
def other_layout(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.has_tag(Tag.EXACT):
        return
    for read in symptom.pair.of_role(Role.INPUT):
        if _strides_that_matter(read.a) != _strides_that_matter(read.b):
            partial = has_unrecorded_inside(symptom)
            yield Hypothesis(
                Cause.KERNEL_CHOICE,
                Support.CONSISTENT,
                OtherLayout(read),
                subject="layout",
                sign=Sign.OTHER_LAYOUT,
                partial=partial,
                any_size=draws_inside(symptom),  # the same numbers then land on other elements
            )
            return


def _strides_that_matter(operand: Operand) -> list[int]:
    slot = operand.slot
    return [stride for stride, size in zip(slot.strides, slot.shape, strict=False) if size > 1]


class OtherKernels(NamedTuple):
    kernels: KernelNames

    def tell(self, symptom: Symptom) -> Story:
        return Story("other kernels run the op", [same_inputs(symptom), self.kernels.sentence()])


@rule(Shape.SAME_INPUTS)
def other_kernel_names(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect kernels whose recorded names differ."""
    if symptom.has_tag_in_both(Tag.CUDNN):
        return
    kernels = kernel_names(symptom)
    if kernels and set(kernels.a) != set(kernels.b):
        yield Hypothesis(
            Cause.KERNEL_CHOICE, Support.CONSISTENT, OtherKernels(kernels), subject="kernels", sign=Sign.KERNEL_NAMES
        )


class OtherOpsForOneLine(NamedTuple):
    ops_a: list[Event]
    ops_b: list[Event]
    switches: list[DifferingSetting]

    def tell(self, symptom: Symptom) -> Story:
        ran = f"The same line ran {wording.ops(self.ops_a)} in run A, and {wording.ops(self.ops_b)} in run B."
        evidence = [ran, *(switch.sentence() for switch in self.switches)]
        fixes = list(dict.fromkeys(switch.fix() for switch in self.switches))
        general = "Select the same back end in both runs, or compare with --tolerant."
        return Story("another back end runs this line", evidence, fixes or [general])


@rule(Shape.OTHER_WORK)
def one_line_runs_other_ops(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect another back end when one line runs other ops in each run, as attention does, fused or not."""
    fork = symptom.fork
    if fork is None:
        return
    ops_a, ops_b = _ops_of(fork, "A"), _ops_of(fork, "B")
    if _lines_of(ops_a).isdisjoint(_lines_of(ops_b)):
        return
    all_ops = [*ops_a, *ops_b]
    settings = differing_settings(symptom.runs, ops_a, ops_b)
    switches = [setting for setting in settings if setting.cause is Cause.KERNEL_CHOICE]
    fused = [op for op in all_ops if not op.site.tags.isdisjoint(_HAVE_BACKENDS)]
    strictness = Pair(*fork.writers.values()).differing_setting(Fact.DETERMINISTIC_ALGORITHMS)
    if not (switches or fused or strictness):
        return
    yield Hypothesis(
        Cause.KERNEL_CHOICE,
        Support.CONSISTENT,
        OtherOpsForOneLine(ops_a, ops_b, switches),
        origin=ops_a[0].site.stack,
        subject=Fact.BACKEND,
        remedies=remedies_for(symptom, Cause.KERNEL_CHOICE, switches),
        settings=tuple(switch.fact for switch in switches),
        any_size=any(Tag.RANDOM in op.site.tags for op in all_ops),
        shown_at=fused[-1] if fused else work.where_paths_part(fork),
    )


def _lines_of(ops: list[Event]) -> set[Stack]:
    return {op.site.stack[:1] for op in ops}


def _ops_of(fork: Fork, side: str) -> list[Event]:
    return [event for event in fork.unpaired[side] if event.site.kind in (Kind.OP, Kind.CALL)]


class OtherImplementation(NamedTuple):
    options: Sequence[Change]

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"The optimizer's {name} is {wording.both(a, b)}." for name, a, b in self.options]
        fix = f"Give the optimizer the same {_names(self.options)} option in both runs."
        return Story("the optimizer uses another implementation", evidence, [fix])


@rule(*AT_A_ROOT)
def other_optimizer_implementation(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame an option such as `fused` or `foreach`, which computes the same update and rounds differently."""
    changed = changed_hyperparameters(symptom)
    if changed.implementation and not changed.real:
        facts = OtherImplementation(changed.implementation)
        yield Hypothesis(Cause.KERNEL_CHOICE, Support.OBSERVED, facts, subject=_names(changed.implementation))


def _names(options: Sequence[Change]) -> str:
    return wording.listing(option.name for option in options)


RULES = (
    other_switch,
    other_backend,
    other_layout,
    other_kernel_names,
    one_line_runs_other_ops,
    other_optimizer_implementation,
)

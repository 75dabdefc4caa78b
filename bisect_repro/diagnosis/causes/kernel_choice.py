"""The same computation is done by other kernels: another back end, layout, optimizer implementation or compiler."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Fork
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.autotuning import chosen_by_timing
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
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Kind, Operand, Role, Setting, Stack, Tag
from bisect_repro.trace.facts import Fact

INFO = CauseInfo(Cause.KERNEL_CHOICE, "another back end", only_rounds=True)
COMPILER = "compiler"  # the subject of a finding that only one run is compiled
_SUMMARY = "another back end runs the op"
_HAVE_BACKENDS = (Tag.ATTENTION, Tag.RNN, Tag.CONVOLUTION)


def other_switch(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a differing switch between back ends, where the recording does not say which back end ran."""
    if symptom.pair.kind is not Kind.OP or not symptom.pair.a.setting(Fact.BACKEND):
        yield from blame_settings(symptom, Cause.KERNEL_CHOICE, _SUMMARY)


class OtherBackend(NamedTuple):
    backends: tuple[Setting, Setting]
    switches: list[DifferingSetting]

    def tell(self, symptom: Symptom) -> Story:
        story = SettingsDiffer(_SUMMARY, self.switches, self.backends).tell(symptom)
        # With no switch to account for it, the layout of the input is what selects a back end.
        return story._replace(fix=story.fix or symptom.advice.fix(Topic.LAYOUT))


def other_backend(symptom: Symptom) -> Iterator[Hypothesis]:
    pair = symptom.pair
    backends = pair.differing_setting(Fact.BACKEND)
    if not backends or symptom.shape is not Shape.SAME_INPUTS or device_of(pair.a) != device_of(pair.b):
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


def other_layout(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.shape is not Shape.SAME_INPUTS or Tag.EXACT in symptom.pair.a.site.tags:
        return
    for read in symptom.pair.of_role(Role.INPUT):
        if _strides_that_matter(read.a) != _strides_that_matter(read.b):
            partial = has_unrecorded_inside(symptom)
            yield Hypothesis(
                Cause.KERNEL_CHOICE,
                Support.CONSISTENT,
                OtherLayout(read),
                subject="layout",
                closeness=1,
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


def other_kernel_names(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect kernels whose recorded names differ. That does not say why, so any differing setting fits closer."""
    pair = symptom.pair
    if symptom.shape is not Shape.SAME_INPUTS or all(Tag.CUDNN in event.site.tags for event in (pair.a, pair.b)):
        return
    kernels = kernel_names(symptom)
    if kernels and set(kernels.a) != set(kernels.b):
        yield Hypothesis(
            Cause.KERNEL_CHOICE, Support.CONSISTENT, OtherKernels(kernels), subject="kernels", closeness=-1
        )


class OtherGeneratedCode:
    def tell(self, symptom: Symptom) -> Story:
        evidence = [same_inputs(symptom), "Both runs compile the same ops, and the compiler wrote other code for them."]
        fix = "Give the compiler the same options in both runs, such as mode and dynamic, or compare with --tolerant."
        return Story("the compiler generated another kernel", evidence, [fix])


def other_generated_code(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect the compiler when it wrote other code, unless a setting such as the thread count says why it did."""
    pair = symptom.pair
    if pair.differing_setting(Fact.GENERATED_CODE) and not differing_settings(symptom.runs, [pair.a], [pair.b]):
        facts = OtherGeneratedCode()
        yield Hypothesis(Cause.KERNEL_CHOICE, Support.CONSISTENT, facts, subject=Fact.GENERATED_CODE, any_size=True)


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


def one_line_runs_other_ops(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect another back end when one line runs other ops in each run, as attention does, fused or not."""
    fork = symptom.fork
    if fork is None or symptom.shape is not Shape.OTHER_WORK:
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


class OneRunCompiled(NamedTuple):
    side: str

    def tell(self, symptom: Symptom) -> Story:
        fused = "Fused kernels round differently, and draw other random numbers."
        evidence = [f"Only run {self.side} is compiled here. {fused}"]
        fix = "Compare them with --tolerant, which pairs their layers and passes if only rounding separates them."
        return Story("one run is compiled and the other is not", evidence, [fix])


def compiled_against_eager(symptom: Symptom) -> Iterator[Hypothesis]:
    compiled = _compiled_sides(symptom)
    if len(compiled) != 1:
        return
    # The compiled call hides what it computes, so a large error may be its random numbers or another change.
    too_large = symptom.size is not None and not symptom.size.is_rounding()
    yield Hypothesis(
        Cause.KERNEL_CHOICE,
        Support.OBSERVED,
        OneRunCompiled(compiled.pop()),
        subject=COMPILER,
        partial=too_large,
        any_size=True,
        shown_at=work.where_paths_part(symptom.fork) if symptom.fork else None,
    )


def _compiled_sides(symptom: Symptom) -> set[str]:
    runs, fork = symptom.runs, symptom.fork
    if fork:
        if not all(fork.unpaired.values()):  # an extra compiled call, with no eager work in its place
            return set()
        return {side for side, event in fork.events() if event.site.kind is Kind.CALL}
    if runs.traced or symptom.pair.kind is not Kind.LAYER:
        return set()
    return {side for side in "AB" if any(runs.side(side).events(work.event_of(symptom.pair, side).step, Kind.CALL))}


class OtherImplementation(NamedTuple):
    options: Sequence[Change]

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"The optimizer's {name} is {wording.both(a, b)}." for name, a, b in self.options]
        fix = f"Give the optimizer the same {_names(self.options)} option in both runs."
        return Story("the optimizer uses another implementation", evidence, [fix])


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
    other_generated_code,
    one_line_runs_other_ops,
    compiled_against_eager,
    other_optimizer_implementation,
    chosen_by_timing,
)

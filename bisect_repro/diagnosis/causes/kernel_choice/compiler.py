"""Only one run is compiled, or the compiler wrote other code for each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.compiled_jumps import CompiledJump
from bisect_repro.diagnosis.evidence.settings import (
    settings_at,
)
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.events import Event, Kind, Tag
from bisect_repro.trace.facts import Fact

COMPILER = "compiler"  # the subject of a finding that only one run is compiled


class OtherGeneratedCode:
    def tell(self, symptom: Symptom) -> Story:
        evidence = [same_inputs(symptom), "Both runs compile the same ops, and the compiler wrote other code for them."]
        fix = "Give the compiler the same options in both runs, such as mode and dynamic, or compare with --tolerant."
        return Story("the compiler generated another kernel", evidence, [fix])


@rule(*AT_A_ROOT)
def other_generated_code(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect the compiler when it wrote other code, unless a setting such as the thread count says why it did."""
    if symptom.differing_setting(Fact.GENERATED_CODE) and not settings_at(symptom):
        facts = OtherGeneratedCode()
        yield Hypothesis(Cause.KERNEL_CHOICE, Support.CONSISTENT, facts, subject=Fact.GENERATED_CODE, any_size=True)


class OneRunCompiled(NamedTuple):
    side: str

    def tell(self, symptom: Symptom) -> Story:
        fused = "Fused kernels round differently, and draw other random numbers."
        evidence = [f"Only run {self.side} is compiled here. {fused}"]
        fix = "Compare them with --tolerant, which pairs their layers and passes if only rounding separates them."
        return Story("one run is compiled and the other is not", evidence, [fix])


@rule(*AT_A_ROOT)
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
        if symptom.resumed and symptom.in_first_step:  # one run computed what the other loaded
            return set()
        return {side for side, event in fork.events() if event.site.kind is Kind.CALL}
    if runs.traced or symptom.kind is not Kind.LAYER:
        return set()
    return {side for side in "AB" if any(runs.side(side).events(symptom.event_in(side).step, Kind.CALL))}


class CompiledOtherwise(NamedTuple):
    jump: CompiledJump

    def tell(self, symptom: Symptom) -> Story:
        jump = self.jump
        evidence = [*excess_opening(symptom), f"Only run {jump.side} is compiled."]
        fix = "If both runs have the same code and constants here, the compiler is at fault."
        if jump.kernels:
            evidence += wording.about_kernel(jump.kernels[0])
            fix += " `bisect-repro check --against` tests the kernel against float64."
        if unseen := [layer.site.module for layer in jump.eager_layers if layer.site.module]:
            layers = wording.listing(unseen, 6)
            evidence.append(f"The error may also begin in {layers}, whose tensors no kernel stores.")
        return Story("the compiled code computes something else here", evidence, [fix])


@rule(Shape.ERROR_JUMPS)
def error_jumps_in_compiled_code(symptom: Symptom) -> Iterator[Hypothesis]:
    if jump := excess_of(symptom).compiled:
        yield Hypothesis(
            Cause.KERNEL_CHOICE,
            Support.BARE,
            CompiledOtherwise(jump),
            subject=COMPILER,
            also_fits=(Cause.CONFIG,),
            any_size=True,
            shown_at=_last_kernel(jump),
            side=jump.side,
        )


def _last_kernel(jump: CompiledJump) -> Event | None:
    """The kernel that wrote the tensor which is beyond the limit, at the line of that tensor's layer."""
    if Tag.COMPILED not in jump.look.site.tags or not jump.kernels:
        return None
    kernel = jump.kernels[0]
    if jump.look.site.kind is not Kind.LAYER:  # a layer's gradient comes from the backward pass of the layer after it
        return kernel
    return replace(jump.look, site=jump.look.site._replace(op=kernel.site.op))


RULES = (other_generated_code, compiled_against_eager, error_jumps_in_compiled_code)

"""Reads a jump in the error between an eager run and a compiled one."""

from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.kernel_choice import COMPILER
from bisect_repro.diagnosis.evidence.libraries import in_library
from bisect_repro.diagnosis.evidence.work import OTHER, event_of
from bisect_repro.diagnosis.findings import Confidence, Finding
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Kind, Phase, Role, Tag
from bisect_repro.trace.facts import Fact


class CompiledJump(NamedTuple):
    side: str  # the compiled run
    look: Event  # its tensor that is beyond the limit
    kernels: list[Event]  # since the last tensor that agrees, the latest first
    eager_layers: list[Event]  # between that tensor and this one, whose outputs the compiled run never stores
    draw: Event | None  # an eager op before the jump, for which the compiler draws other numbers


def compiled_jump(runs: Runs, beyond: Measurement) -> CompiledJump | None:
    """Gather the work that lies between the last tensor that agrees and the one whose error jumps.

    Returns None unless just one of the runs is compiled in that step.
    """
    calls = {side: _compiled_calls(runs, side, beyond) for side in "AB"}
    if bool(calls["A"]) == bool(calls["B"]):
        return None
    side = "A" if calls["A"] else "B"
    is_from_one_rerun = Tag.SHADOW in beyond.pair.a.site.tags ^ beyond.pair.b.site.tags
    if is_from_one_rerun and not any(map(_is_opened, calls[side])):
        return None  # a rerun op by op has shown this error, so it is not the compiler's
    last_agreeing = _pair_before(runs, beyond.pair)
    look = event_of(beyond.pair, side)
    calls_between = _between_pairs(runs, side, last_agreeing, beyond.pair, Kind.CALL)
    kernels = [call for call in reversed(calls_between) if Tag.COMPILED in call.site.tags]
    eager_layers = []
    if look.site.kind is not Kind.STATE:
        eager_layers = _between_pairs(runs, OTHER[side], last_agreeing, beyond.pair, look.site.kind)
    draw = None
    if any(call.setting(Fact.OWN_DRAWS) for call in calls[side]):
        eager_ops = _between_pairs(runs, OTHER[side], None, beyond.pair, Kind.OP)
        draw = next(filter(_draws_in_model, eager_ops), None)
    return CompiledJump(side, look, kernels, eager_layers, draw)


def _pair_before(runs: Runs, later: Pair) -> Pair | None:
    """The last input, layer or gradient that both runs have before another pair, in its step."""
    pairs = runs.pairs(later.a.step, Kind.LAYER, Kind.GRADIENT, Kind.INPUT)
    earlier = [pair for pair in pairs if pair.operands and pair.a.index < later.a.index]
    return max(earlier, key=lambda pair: pair.a.index, default=None)


def _between_pairs(runs: Runs, side: str, first: Pair | None, last: Pair, kind: Kind) -> list[Event]:
    """One run's events of a kind between two pairs. With no first pair, they are taken from the start of the step."""
    start = event_of(first, side).index if first else -1
    end = event_of(last, side)
    return [event for event in runs.side(side).events(end.step, kind) if start < event.index < end.index]


def _compiled_calls(runs: Runs, side: str, beyond: Measurement) -> list[Event]:
    calls = runs.side(side).events(event_of(beyond.pair, side).step, Kind.CALL)
    return [call for call in calls if call.site.phase is Phase.FORWARD and call.site.tags <= {Tag.OPENED}]


def _is_opened(call: Event) -> bool:
    return Tag.OPENED in call.site.tags


def _draws_in_model(op: Event) -> bool:
    return op.site.phase is Phase.FORWARD and bool(op.of_role(Role.GENERATOR))


def blame_compiler(runs: Runs, jump: CompiledJump, finding: Finding) -> Finding:
    """Give a finding that has no cause yet one of the compiler's: its own random numbers, or a wrong kernel."""
    if jump.draw:
        evidence = (
            f"Run {OTHER[jump.side]} draws in {wording.op_at(jump.draw.site.op, jump.draw.site.stack)}. "
            f"Run {jump.side} is compiled, and its kernels make other numbers from the same seed."
        )
        return replace(
            _shown_at(runs, OTHER[jump.side], jump.draw, finding),
            cause=Cause.RNG,
            confidence=Confidence.LIKELY,
            summary="the compiler draws its own random numbers",
            subject=Fact.OWN_DRAWS,
            evidence=[*finding.evidence, evidence],
            fix=list(runs.side(jump.side).advice.fix(Topic.COMPILERS_DRAWS)),
        )
    evidence = f"Only run {jump.side} is compiled."
    how_to_tell = " `bisect-repro check --against` tests the kernel against float64." if jump.kernels else ""
    if Tag.COMPILED in jump.look.site.tags and jump.kernels:
        # A layer's gradient comes from the backward pass of the layer after it.
        place = jump.look if jump.look.site.kind is Kind.LAYER else jump.kernels[0]
        finding = replace(_shown_at(runs, jump.side, place, finding), op=jump.kernels[0].site.op)
    return replace(
        finding,
        cause=Cause.KERNEL_CHOICE,
        confidence=Confidence.POSSIBLE,
        alternatives=[Cause.CONFIG],
        summary="the compiled code computes something else here",
        subject=COMPILER,
        evidence=[*finding.evidence, evidence, *_between(jump)],
        fix=[f"If both runs have the same code and constants here, the compiler is at fault.{how_to_tell}"],
    )


def _shown_at(runs: Runs, side: str, event: Event, finding: Finding) -> Finding:
    site = event.site
    library = in_library(runs.side(side), site.library)
    return replace(
        finding, op=str(site.op), module=site.module, phase=str(site.phase), stack=site.stack, library=library
    )


def _between(jump: CompiledJump) -> list[str]:
    lines = wording.about_kernel(jump.kernels[0]) if jump.kernels else []
    if unseen := [layer.site.module for layer in jump.eager_layers if layer.site.module]:
        lines.append(f"The error may also begin in {wording.listing(unseen, 6)}, whose tensors no kernel stores.")
    return lines

"""The work at which the error jumps between an eager run and a compiled one."""

from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Measurement
from bisect_repro.diagnosis.evidence.work import OTHER, event_of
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

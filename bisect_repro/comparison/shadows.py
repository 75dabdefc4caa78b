"""Finds the shadow run of a compiled call: the same work done again op by op, which can show where it differs."""

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Event, Kind, Role, Tag
from bisect_repro.trace.reader import Reader

_MAX_EVENTS_BETWEEN = 64


def shadow_of(runs: Runs, call: Pair) -> Pair | None:
    """The events that list the results of both shadow runs, if both captures have one."""
    if call.kind is not Kind.CALL or not runs.traced or not call.a.site.tags.isdisjoint((Tag.OPENED, Tag.COMPILED)):
        return None
    a, b = _last_event_of_shadow(runs.a, call.a), _last_event_of_shadow(runs.b, call.b)
    return Pair(a, b) if a and b else None


def _last_event_of_shadow(run: Reader, call: Event) -> Event | None:
    """The last event of a call's shadow run. Only draws and seeds may lie between it and the call."""
    start = max(call.index - _MAX_EVENTS_BETWEEN, run.steps[call.step].start)
    for index in reversed(range(start, call.index)):
        site = run.sites[run.rows(index, index + 1).sites[0]]
        if Tag.SHADOW in site.tags:
            return None if Tag.COMPILED in site.tags else run.event(index)  # an op at a graph break is no rerun
        if site.kind not in (Kind.DRAW, Kind.SEED):
            break
    return None


def differing_in_both(call: Pair, shadow: Pair) -> list[Operands]:
    """The shadow's results that differ, less those on which the real calls agree."""
    agreed = {operands.name for operands in call.of_role(Role.OUTPUT) if not operands.differ}
    return [operands for operands in shadow.differing(Role.INPUT) if operands.name not in agreed]

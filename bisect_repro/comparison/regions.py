"""The ops that lie between paired tensors, in one run."""

from collections.abc import Iterable

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import LOOKS
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Role, Tag
from bisect_repro.trace.reader import Reader

_MAX_REGION = 2_000


def writers_of(look: Event) -> set[int]:
    return {output.source for output in look.of_role(Role.OUTPUT)} - {NO_EVENT}


def leads_to_any(runs: Runs, start: Pair, others: list[Pair]) -> bool:
    """Whether a layer's output, which only locates, goes into any of some later layers."""
    if not start.only_locates or start.kind is not Kind.LAYER:
        return False
    in_a = Tag.COMPILED not in start.a.site.tags
    run, layer = (runs.a, start.a) if in_a else (runs.b, start.b)
    reached = writers_of(layer)
    for op in run.events(layer.step, Kind.OP):
        if any(read.source in reached for read in op.of_role(Role.INPUT)):
            reached.add(op.index)
    reached -= writers_of(layer)
    return any(not reached.isdisjoint(writers_of(pair.a if in_a else pair.b)) for pair in others)


def reaches_a_look(run: Reader, op: Event) -> bool:
    """Whether an op's result goes into a layer, a loss, a weight or a recorded tensor, in its step or the next."""
    reached = {op.index}
    for step in (op.step, op.step + 1):
        for event in run.events(step):
            if any(operand.source in reached for operand in event.operands):
                if event.site.kind in (*LOOKS, Kind.STATE):
                    return True
                reached.add(event.index)
    return False


def work_behind(run: Reader, writer: int, agreeing: Iterable[Event]) -> list[Event]:
    """The ops of one pass that lead to a tensor, back to the tensors that agree, in the order in which they ran."""
    if writer == NO_EVENT:
        return []
    seen = {NO_EVENT}.union(*map(writers_of, agreeing))
    last, waiting = run.event(writer), [writer]
    region: list[Event] = []
    while waiting and len(region) < _MAX_REGION:
        index = waiting.pop()
        if index in seen:
            continue
        seen.add(index)
        event = run.event(index)
        if event.site.kind in (Kind.OP, Kind.CALL) and (event.step, event.site.phase) == (last.step, last.site.phase):
            region.append(event)
            waiting += [read.source for read in event.of_role(Role.INPUT)]
    return sorted((event for event in region if Tag.VIEW not in event.site.tags), key=lambda event: event.index)

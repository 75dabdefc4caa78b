"""In a model and its port: the work between the tensors that agree and the first that does not."""

from bisect_repro.comparison.regions import work_behind
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Measurement
from bisect_repro.trace.events import Event, Kind, Stack, Tag

Regions = dict[str, list[Event]]  # the ops of each run


def regions_before(runs: Runs, beyond: Measurement) -> Regions:
    pairs = runs.pairs(beyond.pair.a.step, Kind.LAYER, Kind.GRADIENT, Kind.RECORD)
    agreeing = [pair for pair in pairs if pair.operands and pair.a.index < beyond.pair.a.index]
    return {
        "A": work_behind(runs.a, beyond.operands.a.source, (pair.a for pair in agreeing)),
        "B": work_behind(runs.b, beyond.operands.b.source, (pair.b for pair in agreeing)),
    }


def line_of(op: Event) -> Stack:
    """A library's line if there is one, since the user's only calls the model."""
    return (op.site.library,) if op.site.library else op.site.stack


def first_new_work(regions: Regions) -> Event | None:
    """Run B's first op that computes something on a line that run A does not have."""
    known = {frame.source for op in regions["A"] for frame in line_of(op)[:1]}
    for op in regions["B"]:
        line = line_of(op)
        if Tag.EXACT not in op.site.tags and line and line[0].source not in known:
            return op
    return None

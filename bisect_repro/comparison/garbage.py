"""Follows what unfilled memory leads to, since programs compute with it on purpose and then throw the result away."""

from enum import Enum, auto

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import NO_EVENT, Kind, Note, Role, Tag

_NEVER_SPARED = (Kind.STATE, Kind.RECORD)


class Source(Enum):
    WARM_UP = auto()  # a whole buffer that nothing has filled, before the real work
    PADDING = auto()  # the rows that a kernel leaves out


def reads_unfilled_memory(pair: Pair) -> bool:
    return any(read.a.slot.note is read.b.slot.note is Note.UNWRITTEN for read in pair.of_role(Role.INPUT))


class Garbage:
    """Give it the pairs that differ, in their order. Once garbage reaches a result, it counts like any difference."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._sources: dict[int, Source] = {}  # by event of run A

    def accounts_for(self, pair: Pair) -> bool:
        source = self._source_of(pair) if self._runs.traced else None
        if source is None or pair.kind in _NEVER_SPARED or Tag.LEAVES in pair.a.site.tags:
            return False
        is_output = pair.kind is Kind.LOSS or (pair.kind is Kind.LAYER and not pair.a.site.module)
        if source is Source.PADDING and is_output:
            return False
        self._sources[pair.a.index] = source
        return True

    def _source_of(self, pair: Pair) -> Source | None:
        is_work = pair.kind in (Kind.OP, Kind.CALL)
        if pair.differing(Role.GENERATOR) or pair.differing(Role.SCALAR) or pair.differing_arguments():
            return None
        reads = pair.differing(Role.INPUT) + ([] if is_work else pair.differing(Role.OUTPUT))
        if reads:
            sources = {self._sources.get(read.a.source) for read in reads}
            return sources.pop() if len(sources) == 1 else None
        if is_work and Tag.PADDED in pair.a.site.tags:
            return Source.PADDING
        if is_work and any(map(self._is_untouched, pair.of_role(Role.INPUT))) and self._may_be_warm_up(pair):
            return Source.WARM_UP
        return None

    def _is_untouched(self, read: Operands) -> bool:
        if read.a.slot.note is not Note.UNWRITTEN or read.a.source == NO_EVENT:
            return False
        writer = self._runs.a.event(read.a.source).site
        return Tag.PARTIAL not in writer.tags and not writer.tags.isdisjoint((Tag.ALLOCATION, Tag.VIEW, Tag.COPY))

    def _may_be_warm_up(self, pair: Pair) -> bool:
        """Whether real work follows a pair: an update of the weights or, with no optimizer, a last call that agrees."""
        runs = self._runs
        last = min(runs.a.last_step, runs.b.last_step + runs.offset) - 1
        if runs.a.counts_updates:
            return pair.a.step == 0 and last >= 0
        return pair.a.step < last and last in runs.steps and runs.agree_at(last)

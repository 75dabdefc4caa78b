"""The ops that lead to a tensor from the grafted ones before it. An error of its own arose in one of them."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from bisect_repro.trace.events import NO_EVENT, Event, Kind, Operand, Phase, Role
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader

_AFTER_THE_FORWARD_PASS = (Phase.BACKWARD, Phase.OPTIMIZER)


class Segment(NamedTuple):
    ops: list[Event]  # in the order in which they ran
    follows: set[int]  # the writers of the grafted tensors that it starts from

    @property
    def indices(self) -> set[int]:
        return {op.index for op in self.ops}


class Segments:
    """Those of one run."""

    def __init__(self, run: Reader, grafted: Iterable[Operand]) -> None:
        self._event = cache(run.event)
        self._written: dict[int, list[Operand]] = defaultdict(list)
        for tensor in grafted:
            self._written[tensor.source].append(tensor)

    def behind(self, tensor: Operand) -> Segment:
        """It lies within one step and one pass, save that a weight's gradient may be clipped after that."""
        if tensor.source == NO_EVENT or self._was_grafted_before(tensor):
            return Segment([], {tensor.source})
        last = self._event(tensor.source)
        ops: dict[int, Event] = {}
        follows: set[int] = set()
        waiting = [tensor.source]
        while waiting:
            op = self._event(waiting.pop())
            if op.index not in ops and _is_in_the_pass_of(last, op):
                ops[op.index] = op
                reads = [read for read in op.of_role(Role.INPUT) if read.source != NO_EVENT]
                follows.update(read.source for read in reads if self._is_grafted(read))
                waiting += [read.source for read in reads if not self._is_grafted(read)]
        return Segment([ops[index] for index in sorted(ops)], follows)

    def _is_grafted(self, read: Operand) -> bool:
        """One op may give several tensors, as attention's backward does, of which only some are grafted."""
        if read.source not in self._written:
            return False
        has_one_result = len(self._event(read.source).of_role(Role.OUTPUT)) == 1
        return has_one_result or any(each.digest == read.digest for each in self._written[read.source])

    def _was_grafted_before(self, tensor: Operand) -> bool:
        """A layer's inputs are in the event that ends its call, so any output comes before them."""
        outputs = (each for each in self._written.get(tensor.source, ()) if each.slot.role is Role.OUTPUT)
        is_an_input = tensor.slot.role is Role.INPUT
        return any(each.digest == tensor.digest and (is_an_input or each.event < tensor.event) for each in outputs)


def is_recomputed(op: Event) -> bool:
    """Whether it is a forward op that activation checkpointing runs again. A backward op tracks no gradient."""
    return op.site.phase is Phase.BACKWARD and op.setting(Fact.GRAD_MODE) is True


def _is_in_the_pass_of(last: Event, op: Event) -> bool:
    if op.site.kind not in (Kind.OP, Kind.CALL) or op.step != last.step or op.site.phase is Phase.SETUP:
        return False
    return (op.site.phase in _AFTER_THE_FORWARD_PASS) == (last.site.phase in _AFTER_THE_FORWARD_PASS)

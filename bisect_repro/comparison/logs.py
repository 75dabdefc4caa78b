"""Tells a log from a result. Work on a model's values counts when it differs, unless this finds it to be a log.

A log is a few numbers that mix in a time or a counter, or a collection of such numbers. One that is written into a
weight or saved is a result after all, and the looks at those find it.
"""

import math
from functools import lru_cache

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Look, Note, Operand, Role, Tag

_FEW_NUMBERS = 8


class Logs:
    def __init__(self, runs: Runs) -> None:
        self._run = runs.a
        self._model_values = lru_cache(maxsize=4)(self._find_model_values)

    def could_be_logging(self, pair: Pair) -> bool:
        """Whether work whose output differs handles nothing but a log, as opposed to weights or predictions."""
        if pair.kind is Kind.CALL:
            return self._only_a_log_differs(pair)
        if _gathers_a_few_numbers_each(pair):
            return True
        return not any(self._is_model_tensor(pair, given) for given in pair.of_role(Role.INPUT))

    def _only_a_log_differs(self, call: Pair) -> bool:
        """Whether the differing results of a compiled call are all logs, which only their small size can show."""
        weights = {given.a.slot.shape for given in call.of_role(Role.INPUT) if self._is_named_value(call, given)}
        results = [result.a for result in call.differing(Role.OUTPUT)]
        return all(is_few(result) and result.slot.shape not in weights for result in results)

    def _is_model_tensor(self, pair: Pair, given: Operands) -> bool:
        if given.differ or given.a.slot.note in (Note.IGNORED, Note.UNWRITTEN):
            return False  # what differs is judged where the difference began
        if self._is_named_value(pair, given):
            return True
        if is_few(given.a):
            return False
        # An array that has nothing to do with the model, and into which a number is put, is a log's buffer.
        unrelated = given.a.source != NO_EVENT and not self._run.event(given.a.source).site.derived
        return not (unrelated and Tag.EXACT in pair.a.site.tags)

    def _is_named_value(self, pair: Pair, given: Operands) -> bool:
        return given.a.digest in self._model_values(pair.a.step)

    def _find_model_values(self, step: int) -> set[int]:
        """The digests of the weights and predictions at hand in a step, however few numbers they have."""
        digests = set()
        for look in (*self._run.events(step - 1, Kind.STATE), *self._run.events(step, Kind.STATE, Kind.LAYER)):
            for held in look.of_role(Role.OUTPUT):
                is_weight = held.slot.holds is Holds.PARAMETER
                # A single number that no update has changed may be a 0 or a 1, like any counter.
                if _size(held) > 1:
                    is_value = is_weight or look.site.kind is Kind.LAYER
                else:
                    is_value = is_weight and look.site.op == Look.UPDATE
                if is_value and not held.slot.note:
                    digests.add(held.digest)
        return digests


def begins_a_log(root: Root) -> bool:
    """Whether a difference begins as a time or a counter does: in a plain number, or in how often something is done."""
    pair = root.pair
    if pair.differing(Role.GENERATOR):
        return False
    if root.fork:
        return is_few(root.fork.operands.a) and is_few(root.fork.operands.b)
    if pair.differing_arguments() or any(operand.slot.note is Note.UNWRITTEN for operand in pair.a.operands):
        return True
    if pair.kind is Kind.ENTRY:
        return all(map(is_few, pair.a.operands))
    if root.untraced:
        is_between_ops = pair.kind is Kind.OP and root.untraced.a.source != NO_EVENT  # where no time can come in
        return is_few(root.untraced.a) and not is_between_ops
    return bool(pair.unmatched(Role.INPUT)) and _gathers_a_few_numbers_each(pair)


def is_few(operand: Operand) -> bool:
    return _size(operand) <= _FEW_NUMBERS


def _size(operand: Operand) -> int:
    return math.prod(operand.slot.shape)


def _gathers_a_few_numbers_each(pair: Pair) -> bool:
    """As `stack` and `cat` do: the output is as large as all the inputs together."""
    inputs, outputs = pair.a.of_role(Role.INPUT), pair.a.of_role(Role.OUTPUT)
    if len(inputs) < 2 or len(outputs) != 1 or Tag.EXACT not in pair.a.site.tags:
        return False
    return all(map(is_few, inputs)) and sum(map(_size, inputs)) == _size(outputs[0])

"""Questions about a compiled call: its shadow run, and the program that was traced for it."""

from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.comparison.outlines import ProgramChange, first_change
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.shadows import shadow_of
from bisect_repro.diagnosis.evidence.work import has_same_inputs
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Kind, Note, Role, Setting, Stack, Tag
from bisect_repro.trace.facts import Argument, Fact


class Traced(Enum):
    """What differs between two programs that were traced from one function."""

    TYPES = auto()
    OPS = auto()
    CONSTANT = auto()
    KEY = auto()  # a constant from which a random key is made
    SOMETHING = auto()


class ProgramDifference(NamedTuple):
    call: Pair
    what: Traced
    stack: Stack
    change: ProgramChange | None = None  # None if the captures hold no outlines, only digests
    types: tuple[Setting, Setting] | None = None


def is_whole_call(root: Root) -> bool:
    """Whether the root is a call with an outline, which got the same tensors in both runs."""
    pair = root.pair
    if pair.kind is not Kind.CALL or pair.a.setting(Fact.PROGRAM) is None:
        return False
    return not (root.fork or root.untraced or pair.differing(Role.INPUT))


def enclosing_call(runs: Runs, pair: Pair) -> Pair | None:
    """The real call, for an event of its shadow run."""
    if Tag.SHADOW not in pair.a.site.tags or Tag.COMPILED in pair.a.site.tags:
        return None
    later = (call for call in runs.pairs(pair.a.step, Kind.CALL) if call.a.index > pair.a.index)
    return next(later, None)


def unseen_inputs(pair: Pair) -> list[str]:
    """The names of what the work read and the recording could not, if all else that it read agrees."""
    if pair.differing(Role.INPUT) or pair.unmatched(Role.INPUT):
        return []
    return [given.name for given in pair.of_role(Role.INPUT) if given.a.slot.note is Note.UNSEEN]


def differs_only_when_compiled(runs: Runs, root: Root) -> bool:
    """Whether the shadow runs agree on every result in which the real calls differ."""
    pair = root.pair
    if not has_same_inputs(root) or unseen_inputs(pair) or pair.differing_arguments():
        return False
    shadow = shadow_of(runs, pair)
    if shadow is None:
        return False
    agreed = {result.name for result in shadow.of_role(Role.INPUT) if result.comparable and not result.differ}
    return all(result.name in agreed for result in pair.differing(Role.OUTPUT))


def program_difference(runs: Runs, root: Root) -> ProgramDifference | None:
    if is_whole_call(root):
        return _compare_outlines(runs, root.pair)
    if not has_same_inputs(root):
        return None
    if root.pair.kind is Kind.CALL:
        return _compare_digests(root.pair)
    return _change_within_op(runs, root.pair)


def _compare_outlines(runs: Runs, call: Pair) -> ProgramDifference | None:
    if not call.differing_setting(Fact.PROGRAM):
        return None
    change = first_change(runs.a, call.a, runs.b, call.b)
    if change is None:
        return ProgramDifference(call, Traced.SOMETHING, call.a.site.stack)
    return ProgramDifference(call, _classify(change), (*change.shown.stack, *call.a.site.stack), change)


def _classify(change: ProgramChange) -> Traced:
    a, b = change.a, change.b
    if a is None or b is None:
        return Traced.OPS
    if a.op != b.op:
        converts = a.types != b.types and all(map(is_inexact, (*a.types, *b.types)))
        return Traced.TYPES if converts else Traced.OPS
    if a.types != b.types or Argument.PRECISION in change.changed_arguments():
        return Traced.TYPES
    if a.makes_a_key and a.numbers != b.numbers:
        return Traced.KEY
    return Traced.CONSTANT


def _change_within_op(runs: Runs, op: Pair) -> ProgramDifference | None:
    """The change between two programs, if it lies in the body of this op of a shadow run, such as a loop."""
    call = enclosing_call(runs, op)
    if call is None or op.differing_arguments():
        return None
    difference = _compare_outlines(runs, call)
    if difference is None or difference.change is None or difference.change.a is None:
        return None
    lines_of_change = {*difference.change.a.stack, *call.a.site.stack}
    return difference if lines_of_change.issuperset(op.a.site.stack) else None


def _compare_digests(call: Pair) -> ProgramDifference | None:
    stack = call.a.site.stack
    if types := call.differing_setting(Fact.GRAPH_TYPES):
        return ProgramDifference(call, Traced.TYPES, stack, types=types)
    if call.differing_setting(Fact.FUSED):  # the graphs then differ whatever they compute
        return None
    if call.differing_setting(Fact.GRAPH_OPS):
        return ProgramDifference(call, Traced.OPS, stack)
    if call.differing_setting(Fact.GRAPH_CONSTANTS):
        return ProgramDifference(call, Traced.CONSTANT, stack)
    return None

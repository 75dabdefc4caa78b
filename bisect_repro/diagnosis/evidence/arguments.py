"""Which arguments differ at a root, other than the values of its tensors."""

import math
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.evidence.estimators import is_estimator_call
from bisect_repro.diagnosis.evidence.programs import enclosing_call, is_whole_call
from bisect_repro.trace.events import Kind, Role, Setting, Tag
from bisect_repro.trace.facts import Fact

_SAME_BUT_FOR_ROUNDING = 1e-6


class Change(NamedTuple):
    name: str
    a: Setting
    b: Setting


class ChangedArguments(NamedTuple):
    work: Pair  # the root, or the compiled call that holds it
    changes: list[Change]

    @property
    def names(self) -> list[str]:
        return [change.name for change in self.changes]


def changes_of(pair: Pair) -> list[Change]:
    return [Change(*change) for change in pair.differing_arguments()]


def real_changes(pair: Pair) -> list[Change]:
    """The arguments that differ, less numbers that were themselves computed and differ only by rounding."""
    return [change for change in changes_of(pair) if not differs_by_rounding(change.a, change.b)]


def differs_by_rounding(a: Setting, b: Setting) -> bool:
    if not (isinstance(a, float) and isinstance(b, float)):
        return False
    return math.isclose(a, b, rel_tol=_SAME_BUT_FOR_ROUNDING)


def changed_arguments(runs: Runs, root: Root) -> ChangedArguments | None:
    pair = root.pair
    if Tag.BY_HAND in pair.a.site.tags:
        return _if_any(pair, real_changes(pair))
    if is_whole_call(root) or (is_estimator_call(pair.a) and not root.fork):
        return _if_any(pair, changes_of(pair))
    call = enclosing_call(runs, pair)
    if call and (passed_on := _passed_on(call, root)):
        return ChangedArguments(call, passed_on)
    is_one_kernel = pair.kind is Kind.OP or Tag.CUSTOM in pair.a.site.tags or pair.a.setting(Fact.AT_A_GRAPH_BREAK)
    if is_one_kernel and not (root.fork or root.untraced):
        return _if_any(pair, changes_of(pair) + _other_tensors(pair))
    return None


def _if_any(work: Pair, changes: list[Change]) -> ChangedArguments | None:
    return ChangedArguments(work, changes) if changes else None


def _passed_on(call: Pair, root: Root) -> list[Change]:
    """The differing arguments of a compiled call that can account for a root inside it."""
    if root.fork:  # only a static argument can change which ops there are
        static = dict(call.a.site.arguments)
        return [change for change in changes_of(call) if change.name in static]
    own_values = {(change.a, change.b) for change in changes_of(root.pair)}
    return [change for change in changes_of(call) if (change.a, change.b) in own_values]


def _other_tensors(op: Pair) -> list[Change]:
    """Tensors that only one run passes, or that have another shape."""
    changes = []
    for side, operand in op.unmatched(Role.INPUT):
        values = ("given", None) if side == "A" else (None, "given")
        changes.append(Change(operand.slot.name, *values))
    for read in op.differing(Role.INPUT):
        if read.a.slot.shape != read.b.slot.shape:
            changes.append(Change(read.name, wording.tensor_type(read.a.slot), wording.tensor_type(read.b.slot)))
    return changes

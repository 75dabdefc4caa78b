"""Finds an argument or hyperparameter that differs by choice, among bits that differ everywhere by rounding."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from bisect_repro.comparison.argument_steps import steps_with_other_arguments
from bisect_repro.comparison.outlines import first_change
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.regions import reaches_a_look
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.evidence.arguments import Change, ChangedArguments, differs_by_rounding, real_changes
from bisect_repro.diagnosis.evidence.hyperparameters import changes_in_look
from bisect_repro.trace.events import Event, Kind, Look, Phase, Role, Setting, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader

_MOST_DIGITS = 8  # as in 1 - 2e-5 * 0.01
_FAR_APART = 1e-3
_NEAR_ZERO = 1e-12
_COARSEST_ROUNDING = 2**-6  # two steps of bfloat16
_FLAGS = {"True", "False"}
# The arguments of these ops say where values go, and not what is computed.
_ARRANGING = (Tag.VIEW, Tag.COPY, Tag.ALLOCATION, Tag.COLLECTIVE)


def changed_in_optimizer(runs: Runs, rounding: float) -> ChangedArguments | None:
    """The first update whose hyperparameters differ. One that is computed may be off by `rounding`."""
    for step in runs.steps:
        looks_a, looks_b = _optimizers(runs.a, step), _optimizers(runs.b, step - runs.offset)
        if len(looks_a) != len(looks_b):
            continue
        found = []
        for look in map(Pair, looks_a, looks_b):
            changes = changes_in_look(look, runs.a.advice).real
            found.append(ChangedArguments(look, [each for each in changes if _is_set_otherwise(each, rounding)]))
        if changed := next(_unless_reordered(found), None):
            return changed
    return None


def changed_in_work(runs: Runs) -> ChangedArguments | None:
    """The first op or call that is given another value, such as a person writes, and that a measured tensor needs."""
    for step in steps_with_other_arguments(runs, _is_short_decimal):
        pairs = runs.pairs(step, Kind.OP, Kind.CALL, Kind.RECORD, differing=True)
        found = [ChangedArguments(pair, _written_changes(runs, pair)) for pair in pairs]
        for changed in _unless_reordered(found):
            if changed.work.kind is not Kind.OP or _is_comparable_op(runs, changed.work):
                return changed
    return None


def far_apart(arguments: ChangedArguments) -> ChangedArguments | None:
    """Those of the arguments at the first differing bit that are numbers, and too far apart for rounding."""
    changes = [change for change in arguments.changes if _are_far_apart(change.a, change.b, _FAR_APART)]
    return ChangedArguments(arguments.work, changes) if changes else None


def _optimizers(run: Reader, step: int) -> list[Event]:
    looks = (look for look in run.events(step, Kind.STATE) if look.site.op == Look.OPTIMIZER)
    # What a script passes to `run.config` may be a label that no update reads.
    return [look for look in looks if Tag.BY_HAND not in look.site.tags]


def _is_set_otherwise(change: Change, rounding: float) -> bool:
    """Whether a hyperparameter is another number or flag. One that a run lacks may be new in its library's version."""
    if change.a is None or change.b is None:
        return False
    if {str(change.a), str(change.b)} == _FLAGS:
        return True
    a, b = _as_number(change.a), _as_number(change.b)
    return _are_written_otherwise(a, b) or _are_far_apart(a, b, max(rounding, _FAR_APART))


def _written_changes(runs: Runs, pair: Pair) -> list[Change]:
    changes = real_changes(pair)
    if pair.kind is Kind.OP:
        return [change for change in changes if _changes_the_op(pair, change)]
    # A call's other options, such as a number of jobs, may only choose how it is run.
    changes += _compiled_constants(runs, pair)
    return [change for change in changes if _are_written_otherwise(change.a, change.b)]


def _changes_the_op(op: Pair, change: Change) -> bool:
    numbers = [value for value in (change.a, change.b) if isinstance(value, float)]
    if not numbers:  # the options of a backward op follow from its forward op, or from the device
        return op.a.site.phase is not Phase.BACKWARD
    if change.a is None or change.b is None:  # a default is left out
        return _is_short_decimal(numbers[0])
    return _are_written_otherwise(_as_number(change.a), _as_number(change.b))


def _compiled_constants(runs: Runs, call: Pair) -> list[Change]:
    """The numbers that differ where two compiled programs first do, if they have as many equations."""
    if not call.differing_setting(Fact.PROGRAM):
        return []
    change = first_change(runs.a, call.a, runs.b, call.b)
    if not (change and change.a and change.b) or change.longer or change.a.op != change.b.op:
        return []
    numbers = zip(change.a.numbers, change.b.numbers, strict=False)
    return [Change(f"constant of {change.a.op}", _as_number(a), _as_number(b)) for a, b in numbers if a != b]


def _unless_reordered(found: list[ChangedArguments]) -> Iterator[ChangedArguments]:
    """Drop values that have only traded places, as those of reordered terms or groups of parameters do."""
    changes = list(chain.from_iterable(each.changes for each in found))
    in_a, in_b = {change.a for change in changes}, {change.b for change in changes}
    for work, own in found:
        if kept := [change for change in own if change.a not in in_b or change.b not in in_a]:
            yield ChangedArguments(work, kept)


def _is_comparable_op(runs: Runs, op: Pair) -> bool:
    """Whether both runs do the same sum here but for its arguments, and use its result."""
    if not op.a.site.tags.isdisjoint(_ARRANGING) or not op.differing(Role.OUTPUT):
        return False
    if _tensor_types(op.a) != _tensor_types(op.b) or _has_lone_work_on_its_line(runs, op):
        return False
    return reaches_a_look(runs.a, op.a)


def _tensor_types(op: Event) -> list[tuple[str, tuple[int, ...]]]:
    return [(slot.dtype, slot.shape) for slot in op.site.slots if slot.role in (Role.INPUT, Role.OUTPUT)]


def _has_lone_work_on_its_line(runs: Runs, op: Pair) -> bool:
    """Whether the line computes in another way in each run, so that its ops may be paired only by chance."""
    aligned = runs.aligned(op.a.step)
    for run, own, lone in ((runs.a, op.a.site, aligned.only_a), (runs.b, op.b.site, aligned.only_b)):
        for index in lone.tolist():
            site = run.event(index).site
            is_beside = (site.stack, site.module, site.phase) == (own.stack, own.module, own.phase)
            if is_beside and site.kind is Kind.OP and site.tags.isdisjoint(_ARRANGING):
                return True
    return False


def _as_number(value: Setting) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None


def _are_far_apart(a: Setting, b: Setting, rounding: float) -> bool:
    if not (isinstance(a, float) and isinstance(b, float)):
        return False
    return not math.isclose(a, b, rel_tol=rounding, abs_tol=_NEAR_ZERO)


def _are_written_otherwise(a: Setting, b: Setting) -> bool:
    """Whether these are two short decimals. A number that was computed from tensors hardly ever is one."""
    if not (isinstance(a, float) and isinstance(b, float)) or differs_by_rounding(a, b):
        return False
    # Except in a type of few bits, where 100.5 comes next to 100.
    if _fits_float32(a) and _fits_float32(b) and math.isclose(a, b, rel_tol=_COARSEST_ROUNDING):
        return False
    return _is_short_decimal(a) and _is_short_decimal(b)


def _is_short_decimal(value: float) -> bool:
    """Also if it is the sum or product of a few, as 0.99 * 0.95 is."""
    return math.isclose(float(f"{value:.{_MOST_DIGITS}g}"), value, rel_tol=1e-13)


def _fits_float32(value: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float32(value)) == value

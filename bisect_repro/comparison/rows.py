"""How two batches differ: the same rows in another order, the same classes under other numbers, or other values."""

from collections import Counter
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.arrays import Array, is_inexact
from bisect_repro.trace.events import Event, Operand, Role
from bisect_repro.trace.reader import Reader

_MAX_STEPS_SEARCHED = 2_000


class Pattern(StrEnum):
    REORDERED = "reordered"
    MOVED = "moved between batches"
    COLUMNS = "columns reordered"
    RELABELLED = "relabelled"
    CHANGED = "changed"
    RESHAPED = "reshaped"
    UNKNOWN = "unknown"


class DataChange(NamedTuple):
    pattern: Pattern
    rows: int = 0
    differing: tuple[int, ...] = ()
    also_relabelled: bool = False  # labels that are each used equally often fit both descriptions
    seen_at: int | None = None  # a step at which run A had rows that run B has here


def classify(runs: Runs, pair: Pair, operands: Operands) -> DataChange:
    if operands.a.slot.shape != operands.b.slot.shape or operands.a.slot.dtype != operands.b.slot.dtype:
        return DataChange(Pattern.RESHAPED)
    rows_a, rows_b = runs.a.row_digests(operands.a), runs.b.row_digests(operands.b)
    values_a, values_b = runs.a.value(operands.a), runs.b.value(operands.b)
    kept = values_a is not None and values_b is not None
    if kept and (rows_a is None or rows_b is None) and operands.a.slot.shape:
        rows_a, rows_b = _row_numbers(values_a, values_b)  # type: ignore[arg-type]
    if rows_a is None or rows_b is None or len(rows_a) != len(rows_b):
        return DataChange(Pattern.CHANGED if kept else Pattern.UNKNOWN)
    change = DataChange(Pattern.CHANGED, len(rows_a), tuple(np.flatnonzero(rows_a != rows_b).tolist()))
    labels = (values_a, values_b) if kept else (rows_a, rows_b) if len(operands.a.slot.shape) == 1 else None
    relabelled = labels is not None and not is_inexact(operands.a.slot.dtype) and _is_relabelling(*labels)  # type: ignore[arg-type]
    if np.array_equal(np.sort(rows_a), np.sort(rows_b)):
        repeated = len(np.unique(rows_a)) <= len(rows_a) // 2
        if relabelled and repeated:
            return change._replace(pattern=Pattern.RELABELLED)
        return change._replace(pattern=Pattern.REORDERED, also_relabelled=relabelled)
    if relabelled and len(np.unique(labels[0])) < labels[0].size:  # type: ignore[index, arg-type, union-attr]
        return change._replace(pattern=Pattern.RELABELLED)
    if kept and _same_columns(values_a, values_b):  # type: ignore[arg-type]
        return change._replace(pattern=Pattern.COLUMNS)
    seen_at = _moved(runs, pair, operands, rows_a, rows_b)
    return change if seen_at is None else change._replace(pattern=Pattern.MOVED, seen_at=seen_at)


def _row_numbers(a: Array, b: Array) -> tuple[Array, Array]:
    both = np.ascontiguousarray(np.concatenate([a, b])).reshape(2 * len(a), -1)
    rows = both.view(f"V{both.shape[1] * both.itemsize}").reshape(-1)
    numbers = np.unique(rows, return_inverse=True)[1].reshape(-1)
    return numbers[: len(a)], numbers[len(a) :]


def _is_relabelling(a: Array, b: Array) -> bool:
    """Whether one value always stands where the other run has one other value, and at least two trade places."""
    mapping = np.unique(np.stack([a.reshape(-1), b.reshape(-1)]), axis=1)
    one_to_one = len(np.unique(mapping[0])) == len(np.unique(mapping[1])) == mapping.shape[1]
    return one_to_one and int((mapping[0] != mapping[1]).sum()) >= 2


def _same_columns(a: Array, b: Array) -> bool:
    if a.ndim < 2:
        return False
    columns_a, columns_b = _row_numbers(np.moveaxis(a, -1, 0), np.moveaxis(b, -1, 0))
    return np.array_equal(np.sort(columns_a), np.sort(columns_b))


def _moved(runs: Runs, pair: Pair, operands: Operands, rows_a: Array, rows_b: Array) -> int | None:
    """A step at which run A saw rows that are new in run B's batch, if it saw most of them at some step."""
    slot = operands.a.slot
    if not is_inexact(slot.dtype) and len(slot.shape) == 1:
        return None  # single labels turn up in every batch
    missing = set(Counter(rows_b.tolist()) - Counter(rows_a.tolist()))
    wanted, own, repeats = len(missing), set(rows_a.tolist()), False
    new, shared, first_seen = frozenset(missing), Counter[int](), None
    for step in sorted(runs.a.steps, key=lambda step: abs(step - pair.a.step))[:_MAX_STEPS_SEARCHED]:
        for operand in _same_operand(runs.a, step, pair.a, operands.a):
            rows = runs.a.row_digests(operand)
            seen = set() if rows is None else set(rows.tolist())
            repeats |= step != pair.a.step and not own.isdisjoint(seen)
            first_seen = step if first_seen is None and not new.isdisjoint(seen) else first_seen
            missing -= seen
            if len(seen) <= len(rows_a):  # a batch, and not the whole dataset, which holds every row
                shared[step] = max(shared[step], len(new & seen))
        if not missing and shared.total() >= wanted:
            break
    # A short run has not seen every row, so it is enough that some turn up. Over several epochs nearly all must, since
    # the rows that an augmentation happens to spare turn up as well.
    enough = max(2, wanted * 0.75) if repeats else 2
    all_new = wanted > len(rows_b) // 2
    found = wanted and (not missing or (all_new and wanted - len(missing) >= enough))
    return max(+shared, key=shared.__getitem__, default=first_seen) if found else None


def _same_operand(run: Reader, step: int, like: Event, operand: Operand) -> list[Operand]:
    events = [event for event in run.events(step, like.site.kind) if event.index != like.index]
    return [
        other
        for event in events
        for other in event.of_role(Role.OUTPUT)
        if (other.slot.name, other.slot.shape[1:]) == (operand.slot.name, operand.slot.shape[1:])
    ]

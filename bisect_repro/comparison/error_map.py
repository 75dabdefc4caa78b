"""The error of each layer at each step, sampled so that its cost does not grow with the captures."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from bisect_repro.comparison.measure import Gap, gap_between_sketches, measure
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Holds, Kind, Look, Role, Site, Tag, bare_path

MAX_STEPS = 26
MAX_ROWS = 28
_MAX_EVENTS = 500_000  # aligned over all the columns, though never fewer than _MIN_STEPS columns
_MIN_STEPS = 4
_MAX_EXACT_SIZE = 2**15
_MAX_CALLS = 3

T = TypeVar("T")


class Group(StrEnum):
    """In the order in which a step computes them."""

    INPUT = "Inputs"
    ACTIVATION = "Activations"
    RECORD = "Recorded"
    LOSS = "Loss"
    GRADIENT = "Activation gradients"
    PARAMETER_GRADIENT = "Parameter gradients"
    UPDATE = "Update"


class Row(NamedTuple):
    group: Group
    name: str


class Cell(NamedTuple):
    differs: bool
    gap: Gap | None = None


class ErrorMap(NamedTuple):
    steps: list[int]
    rows: dict[Row, list[Cell | None]]  # None where the runs do not share that tensor
    all_rows: int
    sampled: bool  # some steps were left out
    first: tuple[Row, int] | None  # the first tensor that differs, and its step


def spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced items, the first and the last among them."""
    places = np.unique(np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int))
    return [items[place] for place in places.tolist()]


def map_errors(runs: Runs, focus: int | None, also: int | None = None) -> ErrorMap:
    """Measure a sample of the tensors at a sample of the steps.

    `focus` is the step of the finding, and `also` another step that the report names.
    """
    rows_by_site = _rows_by_site(runs)
    candidates = _steps_with_tensors(runs, list(rows_by_site))
    steps = set(_choose_steps(runs, candidates, focus))
    if also is not None:
        steps.add(also)
    first = _first_differing(runs, sorted(steps))
    all_rows = list(dict.fromkeys(chain.from_iterable(rows_by_site.values())))
    all_rows.sort(key=lambda row: list(Group).index(row.group))
    chosen = _choose_rows(all_rows, first[0] if first else None)
    columns = {}
    for step in sorted(steps):
        if column := _column(runs, step, rows_by_site, set(chosen)):
            columns[step] = column
    table = {}
    for row in chosen:
        cells = [column.get(row) for column in columns.values()]
        if any(cells):
            table[row] = cells
    unshared = len(chosen) - len(table)
    return ErrorMap(list(columns), table, len(all_rows) - unshared, len(steps) < len(candidates), first)


def _rows_by_site(runs: Runs) -> dict[int, list[Row]]:
    return {number: rows for number, site in enumerate(runs.a.sites) if (rows := _rows_of(site))}


def _steps_with_tensors(runs: Runs, sites: list[int]) -> list[int]:
    """The steps that can have a column. What follows the last update is left out if it has no such tensor."""
    last = runs.a.steps[runs.steps[-1]]
    has_some = np.isin(runs.a.rows(last.start, last.stop).sites, sites).any()
    return runs.steps if has_some or len(runs.steps) == 1 else runs.steps[:-1]


def _choose_steps(runs: Runs, steps: list[int], focus: int | None) -> list[int]:
    """Every step around the finding, then ever wider strides, since an error grows fastest at first."""
    typical = float(np.median([runs.a.steps[step].stop - runs.a.steps[step].start for step in steps]))
    most = max(_MIN_STEPS, min(MAX_STEPS, int(_MAX_EVENTS / typical)))
    if len(steps) <= most or focus not in steps:
        return spread(steps, most)
    at = steps.index(focus)
    before = sorted({*spread(steps[:at], most // 8), *steps[max(at - 1, 0) : at]})
    after, room = steps[at:], most - len(before)
    if len(after) <= room:
        return sorted({*spread(steps[:at], room - len(after)), *before, *after})
    strides = np.geomspace(1, len(after) - room + 1, room).astype(int) - 1
    strides[-1] = len(after) - room
    return before + [after[number + int(stride)] for number, stride in enumerate(strides)]


def _choose_rows(rows: list[Row], first: Row | None) -> list[Row]:
    if len(rows) <= MAX_ROWS:
        return rows
    at = rows.index(first) if first in rows else 0
    groups: dict[Group, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    kept = set(rows[max(at - 1, 0) : at + 2])
    room = MAX_ROWS - len(kept)
    for left, members in enumerate(sorted(groups.values(), key=len)):
        share = spread(members, room // (len(groups) - left))
        kept.update(share)
        room -= len(share)
    return [row for row in rows if row in kept]


def _rows_of(site: Site) -> list[Row]:
    return [row for slot in site.slots if slot.role is Role.OUTPUT and (row := _row(site, slot.name, slot.holds))]


def _row(site: Site, name: str, holds: Holds) -> Row | None:
    """The row of the map that one of a site's outputs belongs to, if any."""
    if site.kind is Kind.LAYER:
        return Row(Group.ACTIVATION, _layer_label(site))
    if site.kind is Kind.GRADIENT:
        return Row(Group.GRADIENT, _layer_label(site))
    if holds is Holds.GRADIENT:
        return Row(Group.PARAMETER_GRADIENT, bare_path(name) or "")
    if site.kind is Kind.STATE:
        return Row(Group.UPDATE, "weights") if site.op == Look.UPDATE else None
    group_of = {Kind.INPUT: Group.INPUT, Kind.LOSS: Group.LOSS, Kind.RECORD: Group.RECORD}
    return Row(group_of[site.kind], name) if site.kind in group_of else None


def _layer_label(site: Site) -> str:
    """A layer's path, with its class where the path alone says little."""
    path = bare_path(site.module)
    if not path:
        # A call such as `train_test_split` belongs to no model.
        return site.op if Tag.ESTIMATOR in site.tags else f"model ({site.op})"
    return f"{path} ({site.op})" if path.rpartition(".")[2].isdigit() else path


def _tensors(pair: Pair) -> Iterator[tuple[Row, Operands]]:
    for operands in pair.of_role(Role.OUTPUT):
        row = _row(pair.a.site, operands.name, operands.a.slot.holds)
        if row and (operands.comparable or operands.differ):
            yield row, operands


def _first_differing(runs: Runs, steps: list[int]) -> tuple[Row, int] | None:
    kinds = Kind.INPUT, Kind.LAYER, Kind.RECORD, Kind.LOSS, Kind.GRADIENT, Kind.STATE
    for step in steps:
        if runs.agree_at(step):
            continue
        for pair in runs.pairs(step, *kinds, differing=True):
            for row, operands in _tensors(pair):
                if operands.differ:
                    return row, step
    return None


def _column(runs: Runs, step: int, of_site: dict[int, list[Row]], wanted: set[Row]) -> dict[Row, Cell]:
    sites = [site for site, rows in of_site.items() if not wanted.isdisjoint(rows)]
    aligned = runs.aligned(step)
    shown = np.isin(aligned.sites, sites)
    equal = np.unique(aligned.sites[shown & ~aligned.differing]).tolist()
    cells = {row: Cell(False) for site in equal for row in of_site[site] if row in wanted}
    calls: dict[Row, int] = defaultdict(int)
    for place in np.flatnonzero(shown & aligned.differing).tolist():
        if all(row not in wanted or calls[row] >= _MAX_CALLS for row in of_site[int(aligned.sites[place])]):
            continue
        for row, operands in _tensors(runs.pair(int(aligned.a[place]), int(aligned.b[place]))):
            if row in wanted and not operands.differ:
                cells.setdefault(row, Cell(False))
            elif row in wanted and calls[row] < _MAX_CALLS:
                calls[row] += 1
                cells[row] = max(cells.get(row, Cell(False)), Cell(True, quick_gap(runs, operands)), key=_severity)
    return cells


def _severity(cell: Cell) -> tuple[bool, bool, float]:
    return cell.differs, bool(cell.gap and cell.gap.not_finite), cell.gap.relative if cell.gap else -1.0


def quick_gap(runs: Runs, operands: Operands) -> Gap | None:
    """The error of a tensor, estimated from sketches if it is large, which is much faster than measuring it."""
    size = math.prod(operands.a.slot.shape)
    if size <= _MAX_EXACT_SIZE or operands.a.slot.shape != operands.b.slot.shape:
        return measure(runs, operands)
    a, b = runs.a.sketch(operands.a), runs.b.sketch(operands.b)
    if a is None or b is None:
        return None
    gap = gap_between_sketches(a, b, size)
    # A sketch sums in the tensor's own precision, which can swallow a few differences in the last place.
    return gap if gap.relative > 1e-6 or gap.not_finite else measure(runs, operands)

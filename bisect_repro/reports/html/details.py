"""What the longer reports draw, gathered while the captures are open. Every part has a bounded size."""

import math
from itertools import chain, islice
from typing import Any

from bisect_repro.analysis.outcome import root_of
from bisect_repro.comparison.error_map import Cell, ErrorMap, map_errors, spread
from bisect_repro.comparison.footprint import first_footprint
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import LOOKS, Scan
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.reports.html.trail import chain_to_origin, ops_around
from bisect_repro.trace.arrays import as_real
from bisect_repro.trace.events import Kind, Role
from bisect_repro.trace.reader import Reader

_MAX_LOSSES = 120
_MAX_LOSS_EVENTS = 1_000_000
_MAX_TENSORS_TRIED = 200


def gather_details(runs: Runs, scan: Scan, finding: Finding | None) -> dict[str, Any]:
    errors = _error_map(map_errors(runs, finding.step, finding.loss_step) if finding else map_errors(runs, None))
    shared = {name: value for name, value in runs.a.environment.items() if runs.b.environment.get(name) == value}
    details = {
        "map": errors,
        "losses": _losses(runs, errors["steps"]),
        "shared_environment": shared,
        "folders": [run.folder for run in (runs.a, runs.b)],
    }
    if finding is None:
        return details | {"footprint": None, "ops": [], "chain": []}
    root = root_of(runs, scan, finding)
    return details | {
        "footprint": _footprint(runs, root, scan.step or finding.step),
        "ops": ops_around(runs, root.pair),
        "chain": chain_to_origin(runs, root, finding),
    }


def _error_map(found: ErrorMap) -> dict[str, Any]:
    rows = [
        {
            "group": str(row.group),
            "name": row.name,
            "cells": [
                cell and _cell(cell, found.first == (row, step)) for step, cell in zip(found.steps, cells, strict=True)
            ],
        }
        for row, cells in found.rows.items()
    ]
    return {"steps": found.steps, "sampled": found.sampled, "rows": rows, "all_rows": found.all_rows}


def _cell(cell: Cell, first: bool) -> dict[str, Any]:
    gap = cell.gap
    if gap is None:
        text = "it differs, by an amount that was not recorded" if cell.differs else "identical, bit for bit"
        return {"state": "unmeasured" if cell.differs else "equal", "error": None, "first": first, "text": text}
    state = "not finite" if gap.not_finite else "measured"
    return {"state": state, "error": _finite(gap.relative), "first": first, "text": wording.size(gap)}


def _losses(runs: Runs, mapped: list[int]) -> dict[str, list[tuple[int, float | None]]]:
    """Each run's losses, by run A's step numbers. None stands for NaN or infinity."""
    losses = {}
    steps = sorted({*runs.a.steps, *(step + runs.offset for step in runs.b.steps)})
    per_step = max(run.count / len(run.steps) for run in (runs.a, runs.b))
    chosen = sorted({*spread(steps, min(_MAX_LOSSES, int(_MAX_LOSS_EVENTS / per_step))), *mapped})
    for side, run, offset in (("a", runs.a, 0), ("b", runs.b, runs.offset)):
        values = [(step, _loss(run, step - offset)) for step in chosen] if run.sites_of(Kind.LOSS).any() else []
        losses[side] = [(step, _finite(value)) for step, value in values if value is not None]
    return losses


def _loss(run: Reader, step: int) -> float | None:
    """The step's first loss. One of many values is no summary, and may be close to the data."""
    event = next(run.events(step, Kind.LOSS), None)
    if event is None:
        return None
    for operand in event.of_role(Role.OUTPUT)[:1]:
        if math.prod(operand.slot.shape) == 1 and (value := run.value(operand)) is not None:
            return float(as_real(value)[0])
    return None


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _footprint(runs: Runs, root: Root, step: int) -> dict[str, Any] | None:
    later = (pair for pair in runs.pairs(step, *LOOKS, Kind.STATE, differing=True) if pair.a.index > root.pair.a.index)
    found = first_footprint(runs, islice(chain([root.pair], root.leads_to, later), _MAX_TENSORS_TRIED))
    if found is None:
        return None
    return {
        "tensor": wording.tensor(found.pair, found.operands),
        "type": wording.tensor_type(found.operands.a.slot),
        "step": found.pair.a.step,
        "matrix": list(found.matrix),
        "differing": found.differing,
        "shares": [[math.ceil(share * 100) for share in row] for row in found.shares.tolist()],
        "values": [{"index": list(place), "a": a, "b": b} for place, a, b in found.samples],
    }

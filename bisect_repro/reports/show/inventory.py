"""What one capture holds: as a whole, in one step, and in chosen tensors."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from bisect_repro.analysis import coverage
from bisect_repro.analysis.ranks import describe_drift
from bisect_repro.comparison.replicas import last_snapshots
from bisect_repro.diagnosis import wording
from bisect_repro.reports.events import event_to_json
from bisect_repro.reports.show.not_finite import first_not_finite
from bisect_repro.reports.show.risks import find_risks
from bisect_repro.trace.arrays import Array, as_real
from bisect_repro.trace.events import Kind, Operand
from bisect_repro.trace.layout import Form
from bisect_repro.trace.ranks import rank_files
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.tensors import MissingTensorError, named_tensors

_WHOLE_MODEL = "."


class Tensor(NamedTuple):
    step: int
    name: str  # such as activation/encoder.0, and activation/encoder.0#1 for that layer's second call
    operand: Operand


def describe_capture(run: Reader) -> dict[str, Any]:
    counts = run.site_counts(0, run.count)
    kinds: Counter[str] = Counter()
    for site, count in zip(run.sites, counts.tolist(), strict=True):
        kinds[str(site.kind)] += count
    layers = {site.module or _WHOLE_MODEL: site.op for site in run.sites if site.kind is Kind.LAYER}
    return coverage.describe_run(run) | {
        "folder": run.folder,
        "bytes": run.path.stat().st_size,
        "reason": run.reason_for_ending,
        "recorded_steps": list(run.steps),
        "kinds": dict(kinds.most_common()),
        "layers": [{"name": name, "type": kind} for name, kind in layers.items()],
        "environment": run.environment,
        "risks": find_risks(run),
        "not_finite": first_not_finite(run),
        "warnings": _replica_warnings(run),
        "unobserved": run.noted.blind_spots,
    }


def _replica_warnings(run: Reader) -> list[str]:
    files = {rank: file for rank, file in rank_files(run.path).items() if rank < run.ranks}
    snapshots = {}
    if len(files) < 2:
        return []
    for rank, file in files.items():
        with Reader(file) as other:
            snapshots[rank] = last_snapshots(other)
    drift = describe_drift("In this run", files, snapshots)
    return [drift] if drift else []


def describe_step(run: Reader, step: int) -> dict[str, Any]:
    check_step(run, step)
    return {
        "step": step,
        "tensors": [_describe(run, tensor) for tensor in _tensors(run, step)],
        "events": [
            {"index": event.index, "kind": str(event.site.kind), "phase": str(event.site.phase), **event_to_json(event)}
            for event in run.events(step)
        ],
    }


def check_step(run: Reader, step: int) -> None:
    if step not in run.steps:
        held = f"It has {len(run.steps):,}, from {min(run.steps)} to {max(run.steps)}" if run.steps else "It has none"
        raise MissingTensorError(f"{run.path} has no step {step}. {held}.")


def choose_tensors(run: Reader, step: int | None, patterns: Sequence[str]) -> list[Tensor]:
    """The tensors whose whole name, or part after the slash, fits a pattern. With no step, from every step."""
    if step is not None:
        check_step(run, step)
    tensors = [tensor for each in (run.steps if step is None else [step]) for tensor in _tensors(run, each)]
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    chosen = set()
    for pattern in patterns:
        matching = {name for name in names if _matches(name, pattern)}
        if not matching:
            known = f"There are {wording.listing(names, 8)}" if names else "There are none"
            raise MissingTensorError(f"No tensor is named {pattern!r}. {known}; --step lists those of one step.")
        chosen |= matching
    return [tensor for tensor in tensors if tensor.name in chosen]


def _matches(name: str, pattern: str) -> bool:
    return any(pattern == part or fnmatchcase(part, pattern) for part in (name, name.partition("/")[2]))


def _tensors(run: Reader, step: int) -> Iterator[Tensor]:
    calls: Counter[str] = Counter()
    for group, name, _, operand in named_tensors(run, step):
        full = f"{group.replace(' ', '-')}/{name or _WHOLE_MODEL}"
        yield Tensor(step, f"{full}#{calls[full]}" if calls[full] else full, operand)
        calls[full] += 1


def _describe(run: Reader, tensor: Tensor) -> dict[str, Any]:
    operand, forms = tensor.operand, (("values", Form.FULL), ("sketch", Form.SKETCH))
    held = (word for word, form in forms if run.stored(operand.event, operand.position, form) is not None)
    return {
        "step": tensor.step,
        "name": tensor.name,
        "dtype": operand.slot.dtype,
        "shape": list(operand.slot.shape),
        "device": operand.slot.device,
        "digest": f"{operand.digest:016x}",
        "kept": "digest" if run.mask else next(held, "digest"),  # a masked capture's sketches are made up
    }


def describe_tensor(run: Reader, tensor: Tensor) -> dict[str, Any]:
    described, values = _describe(run, tensor), run.value(tensor.operand)
    if values is not None:
        return described | {"statistics": _statistics(values)}
    sketch = run.sketch(tensor.operand) if described["kept"] == "sketch" else None
    return described | {"statistics": {} if sketch is None else {"estimated norm": math.hypot(*sketch.tolist())}}


def _statistics(values: Array) -> dict[str, float]:
    """Statistics of the finite values, or of their magnitudes if they are complex."""
    with np.errstate(all="ignore"):
        flat = (np.abs(values).reshape(-1) if values.dtype.kind == "c" else as_real(values)).astype(np.float64)
        finite = flat[np.isfinite(flat)]
        counts = {"zeros": flat == 0, "NaN": np.isnan(flat), "infinite": np.isinf(flat)}
        measures = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std, "norm": np.linalg.norm}
        measured = {name: float(measure(finite)) for name, measure in measures.items() if len(finite)}  # type: ignore[operator]
    return measured | {name: int(flags.sum()) for name, flags in counts.items()}

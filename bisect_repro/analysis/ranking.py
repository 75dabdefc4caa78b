"""Ranks the layers by the error that each adds."""

import math
from collections.abc import Iterable, Sequence

from bisect_repro.analysis.fields import AddedError
from bisect_repro.comparison.grafts.points import Roles
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Measurement, layer_of_weight
from bisect_repro.diagnosis.evidence.departures import is_quantised
from bisect_repro.trace.events import NO_EVENT, Kind, Look, Phase, Role, bare_path

_MOST_RANKED = 30


def ranked_by_grafts(plain: Roles, errors: Iterable[Measurement]) -> list[AddedError]:
    """The worst that each layer adds in each pass. Weights' gradients, which may be all noise, count only if wrong."""
    worst: dict[tuple[str, str], AddedError] = {}
    for measured in errors:
        if measured.pair.a.site.op == Look.MODEL or (measured.pair.kind is Kind.STATE and not measured.too_large):
            continue
        phase = Phase.BACKWARD if measured.pair.kind in (Kind.GRADIENT, Kind.STATE) else Phase.FORWARD
        entry = _entry(_maker(plain, measured), phase, measured.error, measured.limit)
        key = entry["layer"], entry["phase"]
        worst[key] = max(worst.get(key, entry), entry, key=_weight)
    return sorted(worst.values(), key=_weight, reverse=True)[:_MOST_RANKED]


def _maker(plain: Roles, measured: Measurement) -> str:
    """The layer that has computed a tensor. For an input or a gradient, that is not the one it is named after."""
    tensor, site = plain.hosts(measured.operands), plain.hosts_event(measured.pair).site
    if site.kind is Kind.STATE:
        return layer_of_weight(tensor.slot.name)
    if site.kind in (Kind.LOSS, Kind.RECORD):
        return f"({site.op})"
    if (site.kind is Kind.LAYER and tensor.slot.role is Role.OUTPUT) or tensor.source == NO_EVENT:
        return bare_path(site.module) or ""
    layer = plain.hosts_run.event(tensor.source).site.module
    return "(outside the model)" if layer is None else bare_path(layer) or ""


def ranked_by_estimate(runs: Runs, layers: Sequence[Measurement]) -> list[AddedError]:
    """From one step of two plain runs. Errors from different sources add up as the sides of a right angle do.

    Only a layer that computes in fewer bits can add one. Any other has only amplified what it was given.
    """
    quantised = [{site.module for site in run.sites if is_quantised(site)} for run in (runs.a, runs.b)]
    paths = [bare_path(each.pair.a.site.module) or "" for each in layers]
    containers = {path[:at] for path in paths for at, char in enumerate(path) if char == "."} | {""}
    by_digest: dict[int, float] = {}
    entries, before = [], 0.0
    for path, measured in zip(paths, layers, strict=True):
        if measured.gap is None:
            continue
        inputs = runs.a.event(measured.pair.a.index).of_role(Role.INPUT)
        given = [by_digest[read.digest] for read in inputs if read.digest in by_digest]
        pair, (own, other) = measured.pair, measured.operands
        is_quantised_in_one = (pair.a.site.module in quantised[0]) != (pair.b.site.module in quantised[1])
        has_other_types = own.slot.dtype != other.slot.dtype and not any(quantised)
        if path not in containers and (is_quantised_in_one or has_other_types):
            inherited = max(given, default=before)
            entries.append(_entry(path, Phase.FORWARD, math.sqrt(max(measured.error**2 - inherited**2, 0)), None))
        before = by_digest[measured.operands.a.digest] = measured.error
    return sorted((entry for entry in entries if entry["error"]), key=_weight, reverse=True)[:_MOST_RANKED]


def _entry(layer: str, phase: Phase, error: float, limit: float | None) -> AddedError:
    is_too_large = limit is not None and error > limit
    return AddedError(
        layer=layer,
        phase=str(phase),
        error=error if math.isfinite(error) else None,
        limit=limit if limit is not None and math.isfinite(limit) else None,
        too_large=is_too_large,
    )


def _weight(entry: AddedError) -> tuple[bool, float]:
    return entry["too_large"], entry["error"] or 0.0

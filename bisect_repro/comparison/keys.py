"""What makes two events the same piece of the program, from strict to loose."""

from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from bisect_repro.trace.events import Kind, Role, Site, Tag, bare_path
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader, Rows

_ODD = np.uint64(0x9E3779B97F4A7C15)


def line_key(site: Site) -> tuple[Hashable, ...]:
    """Lines go by their text, so that adding a line to a script does not shift the rest."""
    return tuple((frame.function, frame.source or frame.line) for frame in site.stack)


def op_key(site: Site) -> Hashable:
    if site.kind in (Kind.LAYER, Kind.GRADIENT):  # a wrapper changes the class, not the layer
        return (
            site.kind,
            bare_path(site.module),
            site.slots[0].name.removesuffix(".0") if site.kind is Kind.GRADIENT and site.slots else "",
        )
    if site.kind is Kind.CALL and Tag.ESTIMATOR in site.tags:  # its class is one of its arguments
        return site.kind, site.op.rpartition(".")[2]
    if site.kind is Kind.SEED:
        return site.kind, site.arguments
    if site.kind is Kind.DRAW:
        return site.kind, site.op, tuple(slot.name for slot in site.slots if slot.role is Role.GENERATOR)
    return site.kind, site.op, site.phase == "backward", Tag.RESULT in site.tags


def work_key(site: Site) -> Hashable:
    return op_key(site), bare_path(site.module)


def place_key(site: Site) -> Hashable:
    # Where a polled draw was noticed depends on the level, and says nothing of the draw.
    return work_key(site), () if Tag.POLLED in site.tags else line_key(site)


def manner_key(site: Site) -> Hashable:
    """Tells a validation pass from a training pass through the same lines, and a loader's draw from its sampler's."""
    settings = dict(site.settings)
    drawn_by = site.via if Tag.RANDOM in site.tags else ""
    return place_key(site), settings.get(Fact.MODE), settings.get(Fact.GRAD_MODE), drawn_by


class SiteKeys:
    """One number for each site of each run, equal where the sites' keys are."""

    def __init__(self, a: Reader, b: Reader, key: Callable[[Site], Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self.a, self.b = (
            np.array([numbers.setdefault(key(site), len(numbers)) for site in run.sites], np.int64) for run in (a, b)
        )


def contents(run: Reader, rows: Rows) -> NDArray[np.uint64]:
    """One number for each event, equal where the work and all its operands are."""
    counts = np.diff(rows.offsets)
    positions = np.arange(len(rows.digests), dtype=np.uint64) - np.repeat(rows.offsets[:-1], counts).astype(np.uint64)
    mixed = (rows.digests + positions + np.uint64(1)) * _ODD
    mixed ^= mixed >> np.uint64(32)
    mixed *= _ODD + (positions << np.uint64(1))
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed, dtype=np.uint64)])
    result: NDArray[np.uint64] = totals[rows.offsets[1:]] - totals[rows.offsets[:-1]] + run.fingerprints[rows.sized]
    return result

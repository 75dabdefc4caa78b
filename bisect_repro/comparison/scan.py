"""Finds the first step with a difference that matters, and sets aside those that do not."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Root, Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Event, Holds, Kind, Look, Note, Role, Stack, Tag

LOOKS = (Kind.INPUT, Kind.LAYER, Kind.LOSS, Kind.GRADIENT, Kind.RECORD)
_MODEL_STATE = (Holds.PARAMETER, Holds.BUFFER, Holds.GRADIENT)
_MAX_STARTS = 2_000
_MAX_PLACES = 1_000
_FEW_NUMBERS = 8


@dataclass
class Recurring:
    """A difference at one place in the program that had not reached the model by the step where the scan ended."""

    first: Pair
    latest: Pair
    steps: int = 1


@dataclass
class Extra:
    """Work at one line that only one run did."""

    side: str
    first: Event
    events: int = 0


@dataclass
class Scan:
    step: int | None = None  # where the runs diverge
    noticed: Pair | None = None  # the first difference that counts
    roots: list[Root] = field(default_factory=list)
    aside: dict[tuple[object, ...], Recurring] = field(default_factory=dict)
    extra: dict[tuple[str, Stack], Extra] = field(default_factory=dict)
    steps_compared: list[int] = field(default_factory=list)
    paired: int = 0


def has_model(runs: Runs) -> bool:
    model_kinds = (Kind.LAYER, Kind.LOSS, Kind.STATE)
    return any(site.kind in model_kinds or site.derived for run in (runs.a, runs.b) for site in run.sites)


def counted_operands(pair: Pair) -> list[Operands]:
    """The tensors of a look that belong to the model and differ."""
    if pair.kind is Kind.STATE:
        return [operands for operands in pair.differing(Role.OUTPUT) if operands.a.slot.holds in _MODEL_STATE]
    return pair.differing(Role.OUTPUT) + pair.differing(Role.INPUT) if pair.kind in LOOKS else []


class Scanner:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._has_model = has_model(runs)
        self._side_tracer = Tracer(runs)
        self._scan = Scan()

    def run(self, advance: Callable[[int], object] | None = None) -> Scan:
        """Equal step digests clear a step without reading its events."""
        runs, scan = self._runs, self._scan
        for step in runs.steps:
            scan.steps_compared.append(step)
            if runs.agree_at(step):
                scan.paired += runs.a.steps[step].stop - runs.a.steps[step].start
            else:
                self._walk(step)
            if advance:
                advance(1)
            if scan.noticed:
                scan.step = step
                break
        return scan

    def _walk(self, step: int) -> None:
        runs, scan = self._runs, self._scan
        aligned = runs.aligned(step)
        scan.paired += len(aligned.a)
        tracer, starts = Tracer(runs), 0
        for pair in runs.pairs(step, differing=True):
            operands = [] if Tag.SHADOW in pair.a.site.tags else counted_operands(pair)
            if operands:
                roots = tracer.roots(pair, operands)
            elif scan.noticed is None or not self._has_model:
                roots = self._roots_of_side_work(pair)
            else:
                continue
            if roots and scan.noticed is None:
                scan.noticed = pair
            scan.roots += roots
            if scan.noticed is None:
                self._set_aside(pair)
            starts += bool(operands or roots)
            if scan.noticed and (starts > _MAX_STARTS or not runs.traced):
                break
        scan.roots.sort(key=lambda root: root.order)
        self._note_extra("A", aligned.only_a.tolist())
        self._note_extra("B", aligned.only_b.tolist())

    def _roots_of_side_work(self, pair: Pair) -> list[Root]:
        """Work that does not feed the model counts if it is computed from the model, or if there is no model."""
        site = pair.a.site
        if pair.kind not in (Kind.OP, Kind.CALL, Kind.ENTRY, Kind.BATCH) or not pair.differing(Role.OUTPUT):
            return []
        if Tag.SHADOW in site.tags:
            return []
        if not self._has_model:
            return self._side_tracer.roots(pair)
        only_extras = pair.kind is not Kind.CALL and not pair.of_role(Role.OUTPUT)[0].differ
        if not site.derived or Tag.VIEW in site.tags or only_extras:
            return []
        return [root for root in self._side_tracer.roots(pair) if not _is_bookkeeping(root)]

    def _set_aside(self, pair: Pair) -> None:
        site, aside = pair.a.site, self._scan.aside
        key = site.kind, site.op, site.stack, site.via
        known = aside.get(key)
        if known:
            known.steps += known.latest.a.step != pair.a.step
            known.latest = pair
        elif len(aside) < _MAX_PLACES or Tag.RANDOM in site.tags:
            aside[key] = Recurring(pair, pair)

    def _note_extra(self, side: str, indices: list[int]) -> None:
        run, extra = self._runs.side(side), self._scan.extra
        if not indices:
            return
        sites = run.rows(indices[0], indices[-1] + 1).sites
        for index in indices:
            site = run.sites[sites[index - indices[0]]]
            key = side, site.stack[-1:]
            if site.op == Look.FINAL or (key not in extra and len(extra) >= _MAX_PLACES):
                continue
            if key not in extra:
                extra[key] = Extra(side, run.event(index))
            extra[key].events += 1


def _is_bookkeeping(root: Root) -> bool:
    """Logging mixes the loss with times, counters and running totals. That alone does not make the runs differ."""
    pair = root.pair
    if pair.differing(Role.GENERATOR):
        return False
    if root.fork or pair.differing_arguments() or any(o.slot.note is Note.UNWRITTEN for o in pair.a.operands):
        return True
    slots = [operand.slot for operand in pair.a.operands]
    return pair.kind is Kind.ENTRY and all(is_inexact(s.dtype) and math.prod(s.shape) <= _FEW_NUMBERS for s in slots)

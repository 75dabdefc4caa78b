"""Finds the first step with a difference that matters, and sets aside those that do not."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bisect_repro.comparison.garbage import Garbage
from bisect_repro.comparison.logs import Logs, begins_a_log, is_few
from bisect_repro.comparison.output.documents import files_of_times
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.reorderings import Reorderings
from bisect_repro.comparison.repeats import StepPattern
from bisect_repro.comparison.roots import Root, Tracer, are_unrelated
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import NO_EVENT, RESULT_LOOKS, Event, Holds, Kind, Look, Note, Role, Stack, Tag

LOOKS = (Kind.INPUT, Kind.LAYER, Kind.LOSS, Kind.GRADIENT, Kind.RECORD)
RESULTS = (Holds.PARAMETER, Holds.BUFFER, Holds.GRADIENT, Holds.FITTED, Holds.SAVED, Holds.COPY)
_TRAINING_LOOKS = (Look.GRADIENTS, Look.UPDATE)
_AT_THE_END = (Look.FINAL, Look.COPY, Look.GLOBALS)
_MAX_STARTS = 2_000
_MAX_PLACES = 1_000
_MAX_PATTERNS = 64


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
    ops: int = 0  # that were paired
    layers: int = 0


@dataclass
class Harmless:
    """A step that was walked and found harmless, and what it added to the scan."""

    pattern: StepPattern
    site_counts: NDArray[np.int64]
    aside: list[tuple[Recurring, int, int]]  # with the places of its two events in the step
    extra: Counter[tuple[str, Stack]]


def has_model(runs: Runs) -> bool:
    sites = [site for run in (runs.a, runs.b) for site in run.sites if site.op != Look.SAVED]
    of_frameworks = [site for site in sites if Tag.ESTIMATOR not in site.tags]
    if any(site.kind in (Kind.OP, Kind.CALL) for site in of_frameworks):  # an estimator is not what they are for
        sites = of_frameworks
    return any(site.kind in (Kind.LAYER, Kind.LOSS, Kind.STATE) or site.derived for site in sites)


def counted_operands(pair: Pair) -> list[Operands]:
    """The tensors of a look that belong to the model and differ."""
    if pair.kind is Kind.STATE:
        return [operands for operands in pair.differing(Role.OUTPUT) if holds_a_result(pair, operands)]
    return pair.differing(Role.OUTPUT) + pair.differing(Role.INPUT) if pair.kind in LOOKS else []


def holds_a_result(look: Pair, tensors: Operands) -> bool:
    """Whether a tensor in a look at state counts. A plain attribute does only as a copy of a weight, at the end."""
    if tensors.a.slot.holds in RESULTS or tensors.b.slot.holds in RESULTS:
        return True
    if look.a.site.op not in RESULT_LOOKS or is_few(tensors.a):
        return False
    return any(slot.holds is Holds.PARAMETER and slot.shape == tensors.a.slot.shape for slot in look.a.site.slots)


def is_training(pair: Pair) -> bool:
    """A look at what the weights learn from or become, as opposed to an evaluation or a probe."""
    if pair.kind is Kind.STATE and pair.a.site.op == Look.FINAL:  # an evaluation can move a buffer
        return any(operands.a.slot.holds is Holds.PARAMETER for operands in pair.differing(Role.OUTPUT))
    return pair.kind is Kind.LOSS or (pair.kind is Kind.STATE and pair.a.site.op in _TRAINING_LOOKS)


class Scanner:
    def __init__(self, runs: Runs, also_counts: int | None = None, *, training_only: bool = False) -> None:
        """`also_counts` is an event of run A whose inputs matter though this rank's model never sees them."""
        self._training_only = training_only
        self._runs = runs
        self._also_counts = also_counts
        self._has_model = has_model(runs)
        self._side_tracer = Tracer(runs)
        self._logs = Logs(runs)
        self._garbage = Garbage(runs)
        self._reorderings = Reorderings(runs)
        self._scan = Scan()
        self._harmless: dict[tuple[int, ...], Harmless] = {}
        self._site_counts = np.zeros(len(runs.a.sites), np.int64)

    def run(self, advance: Callable[[int], object] | None = None, until: float = math.inf) -> Scan:
        runs, scan, position = self._runs, self._scan, 0
        while position < len(runs.steps) and runs.steps[position] <= until and not scan.noticed:
            cleared = self._skip_equal(position) or self._skip_repeats(position) or self._walk(runs.steps[position])
            position += cleared
            if advance:
                advance(cleared)
        scan.steps_compared = runs.steps[:position]
        scan.step = runs.steps[position - 1] if scan.noticed else None
        scan.ops = int(self._site_counts[runs.a.sites_of(Kind.OP, Kind.CALL)].sum())
        scan.layers = int(self._site_counts[runs.a.sites_of(Kind.LAYER, Kind.RECORD)].sum())
        return scan

    def _skip_equal(self, position: int) -> int:
        """Equal step digests clear a step without reading its operands."""
        runs, count = self._runs, 0
        start = stop = runs.a.steps[runs.steps[position]].start
        for step in map(runs.steps.__getitem__, range(position, len(runs.steps))):
            if not runs.agree_at(step) or runs.a.steps[step].start != stop:
                break
            stop, count = runs.a.steps[step].stop, count + 1
        if count:
            self._site_counts += runs.a.site_counts(start, stop)
        return count

    def _lengths(self, step: int) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self._runs.spans(step))

    def _skip_repeats(self, position: int) -> int:
        runs = self._runs
        known = self._harmless.get(self._lengths(runs.steps[position]))
        count = known.pattern.repeats(position) if known else 0
        if known and count:
            self._site_counts += count * known.site_counts
            last_a, last_b = runs.spans(runs.steps[position + count - 1])
            for recurring, in_a, in_b in known.aside:
                recurring.steps += count
                recurring.latest = runs.pair(last_a.start + in_a, last_b.start + in_b)
            for key, events in known.extra.items():
                self._scan.extra[key].events += count * events
        return count

    def _walk(self, step: int) -> int:
        runs, scan = self._runs, self._scan
        aligned = runs.aligned(step)
        site_counts = np.bincount(aligned.sites, minlength=len(runs.a.sites))
        self._site_counts += site_counts
        self._examine(step)
        extra = self._note_extra("A", aligned.only_a.tolist()) + self._note_extra("B", aligned.only_b.tolist())
        if not (scan.noticed or runs.mixed_digests or self._also_counts is not None):
            if len(self._harmless) >= _MAX_PATTERNS:
                self._harmless.clear()
            span_a, span_b = runs.spans(step)
            aside = [
                (each, each.latest.a.index - span_a.start, each.latest.b.index - span_b.start)
                for each in scan.aside.values()
                if each.latest.a.step == step
            ]
            self._harmless[self._lengths(step)] = Harmless(StepPattern(runs, step, aligned), site_counts, aside, extra)
        return 1

    def _examine(self, step: int) -> None:
        runs, scan = self._runs, self._scan
        tracer, starts = Tracer(runs), 0
        for pair in runs.pairs(step, differing=True):
            if runs.mixed_digests and not any(both.differ for both in pair.operands):
                continue
            if Tag.COMPILED in pair.a.site.tags | pair.b.site.tags:
                continue
            is_garbage = self._has_model and self._garbage.accounts_for(pair)
            if is_garbage or (self._training_only and not is_training(pair)):
                if scan.noticed is None:
                    self._set_aside(pair)
                continue
            operands = self._counted(pair)
            if operands or pair.a.index == self._also_counts:
                roots = tracer.roots(pair, operands)
            elif Tag.BY_HAND in pair.a.site.tags and pair.kind is Kind.RECORD and pair.unmatched(Role.OUTPUT):
                roots = [Root(pair)]  # a recorded list of another length, or a dict with other keys
            elif fit := self._fit_that_learned_other_parts(pair):
                roots = tracer.roots(fit)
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

    def _counted(self, pair: Pair) -> list[Operands]:
        if pair.only_locates:
            return []
        operands = counted_operands(pair)
        if operands and pair.a.site.op == Look.SAVED and self._is_left_to_the_output(pair, operands):
            return []
        if self._runs.offset and pair.a.site.op == Look.SAVED:  # a resumed run has a shorter history to save
            return [both for both in operands if both.a.slot.shape == both.b.slot.shape]
        return operands

    def _is_left_to_the_output(self, save: Pair, operands: list[Operands]) -> bool:
        """Whether a save differs only in arrays that no model made, and that may be times going by their file."""
        run = self._runs.a
        sources = [both.a.source for both in operands if both.a.source != NO_EVENT]
        if any(run.event(source).site.derived for source in sources):
            return False
        return any(each.event == save.a.index and each.file in self._files_of_times for each in run.noted.saves)

    @cached_property
    def _files_of_times(self) -> set[int]:
        return files_of_times(self._runs)

    def _fit_that_learned_other_parts(self, look: Pair) -> Pair | None:
        """The call that fitted an estimator, if its parameters differ and one run's estimator has parts of its own.

        A forest of six trees begins with the trees of a forest of three, so no tensor that they share differs.
        With equal parameters such a part may be only a library version's own, and proves no difference.
        """
        if look.a.site.op != Look.FITTED or not (look.operands and look.unmatched(Role.OUTPUT)):
            return None
        shared = look.operands[0]
        if NO_EVENT in (shared.a.source, shared.b.source):
            return None
        fit = self._runs.pair(shared.a.source, shared.b.source)
        in_both_runs = [name for name, a, b in fit.differing_arguments() if None not in (a, b)]
        return fit if in_both_runs else None

    def _roots_of_side_work(self, pair: Pair) -> list[Root]:
        """Work that does not feed the model counts if it is computed from the model, or if there is no model."""
        site = pair.a.site
        if pair.kind not in (Kind.OP, Kind.CALL, Kind.ENTRY, Kind.BATCH) or not pair.differing(Role.OUTPUT):
            return []
        if Tag.SHADOW in site.tags:
            return []
        if not self._has_model:
            return self._side_tracer.roots(pair)
        if not site.derived or Tag.VIEW in site.tags or _only_side_outputs_differ(pair):
            return []
        if are_unrelated(pair) or self._is_around_a_resume(pair):
            return []
        if all(output.a.slot.note is Note.IGNORED for output in pair.differing(Role.OUTPUT)):
            return []  # only its shape is known so far, as when a collective starts
        if self._reorderings.holds(pair):
            return []
        if not self._logs.could_be_logging(pair):
            return Tracer(self._runs).roots(pair)  # the side tracer may have passed its roots already, as a log's
        return [root for root in self._side_tracer.roots(pair) if not begins_a_log(root)]

    def _is_around_a_resume(self, pair: Pair) -> bool:
        """In the first step that they share, one run logs and saves while the other loads and sets itself up.

        Whatever of that matters shows in a look, in the output, or in the steps that follow.
        """
        steps = self._runs.steps
        return bool(self._runs.offset) and pair.a.step == steps[0] and len(steps) > 2

    def _set_aside(self, pair: Pair) -> None:
        site, aside = pair.a.site, self._scan.aside
        key = site.kind, site.op, site.stack, site.via
        known = aside.get(key)
        if known:
            known.steps += known.latest.a.step != pair.a.step
            known.latest = pair
        elif len(aside) < _MAX_PLACES or Tag.RANDOM in site.tags:
            aside[key] = Recurring(pair, pair)

    def _note_extra(self, side: str, indices: list[int]) -> Counter[tuple[str, Stack]]:
        run, extra = self._runs.side(side), self._scan.extra
        added: Counter[tuple[str, Stack]] = Counter()
        if not indices:
            return added
        sites = run.rows(indices[0], indices[-1] + 1).sites
        for index in indices:
            site = run.sites[sites[index - indices[0]]]
            key = side, site.stack[-1:]
            if site.op in _AT_THE_END or Tag.COMPILED in site.tags or (key not in extra and len(extra) >= _MAX_PLACES):
                continue
            if key not in extra:
                extra[key] = Extra(side, run.event(index))
            extra[key].events += 1
            added[key] += 1
        return added


def _only_side_outputs_differ(pair: Pair) -> bool:
    """Some ops return statistics or work space after their result. One on lists of tensors has a result for each."""
    takes_lists = any(given.name.endswith(".0") for given in pair.of_role(Role.INPUT))
    return pair.kind is not Kind.CALL and not takes_lists and not pair.of_role(Role.OUTPUT)[0].differ

"""Two captures side by side: which steps they share, and which event of one is which event of the other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bisect_repro.comparison import keys
from bisect_repro.comparison.alignment import Tier, Trust, align
from bisect_repro.comparison.compiled_layers import as_in_the_model
from bisect_repro.comparison.digest_kinds import are_mixed, reconcile
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.statements.origins import Trail
from bisect_repro.options import LEVELS
from bisect_repro.trace.events import RESULT_LOOKS, Kind, Look, Phase, Site, Tag
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.spans import Span

Indices = NDArray[np.int64]

_ONLY_AT_OPS_LEVEL = (Kind.OP, Kind.ENTRY)


class Side(NamedTuple):
    """The events of one run in one step that take part in the comparison."""

    indices: Indices
    sites: NDArray[np.intp]
    contents: NDArray[np.uint64]


class AlignedStep(NamedTuple):
    a: Indices  # a[i] is paired with b[i]
    b: Indices
    sites: NDArray[np.intp]  # of the paired events, in run A
    differing: NDArray[np.bool_]
    only_a: Indices
    only_b: Indices
    order_of_b: Indices  # `a` is in order, and `b` is but for saves


_NOTHING = Side(np.zeros(0, np.int64), np.zeros(0, np.intp), np.zeros(0, np.uint64))


class Runs:
    """Steps go by run A's numbers: its step `n` is run B's step `n - offset`."""

    by_name = False  # events are paired by the order and the place of their work
    shadows_count = False

    def __init__(self, a: Reader, b: Reader, offset: int = 0, *, layers_only: bool = False) -> None:
        self.a, self.b, self.offset = a, b, offset
        self.mixed_digests = are_mixed(a, b)  # then only tensors with values or sketches can be compared
        self.level = min(a.level, b.level, "layers" if layers_only or self.mixed_digests else "ops", key=LEVELS.index)
        self.traced = self.level == "ops"  # inputs lead back to their writers
        self.steps = [step for step in a.steps if step - offset in b.steps]
        self.aligned = lru_cache(maxsize=64)(self._align)

    def side(self, name: str) -> Reader:
        return self.a if name == "A" else self.b

    @cached_property
    def trail(self) -> Trail | None:
        """The way back through the user's statements, if both runs have them."""
        a, b = self.a.statements(), self.b.statements()
        return Trail(a, b) if a and b and a.batches and b.batches else None

    @cached_property
    def same_length(self) -> bool:
        return self.a.last_step == self.b.last_step + self.offset

    def spans(self, step: int) -> tuple[Span, Span]:
        return self.a.steps[step], self.b.steps[step - self.offset]

    def agree_at(self, step: int) -> bool:
        same_digest = self.a.steps[step].digest == self.b.steps[step - self.offset].digest
        return same_digest and step not in self._steps_with_reordered_saves

    @cached_property
    def _steps_with_reordered_saves(self) -> set[int]:
        """The steps in which both runs save the same files in another order.

        A step's digest leaves out the names of files, which may hold the run's own name.
        """
        of_a: dict[int, list[int]] = defaultdict(list)
        of_b: dict[int, list[int]] = defaultdict(list)
        files_a, files_b = self._saved_files
        for event, file in files_a.items():
            of_a[self.a.step_of(event)].append(file)
        for event, file in files_b.items():
            of_b[self.b.step_of(event) + self.offset].append(file)
        return {step for step, files in of_a.items() if files != of_b[step] and sorted(files) == sorted(of_b[step])}

    def pair(self, index_a: int, index_b: int) -> Pair:
        pair = Pair(self.a.event(index_a), self.b.event(index_b))
        if pair.kind is not Kind.CALL and Tag.COMPILED in pair.a.site.tags | pair.b.site.tags:
            pair = as_in_the_model(pair)
        # The first format digested the last weights on their device, and later ones do so on the host.
        mixed = self.mixed_digests or (pair.a.site.op == Look.FINAL and not self.both_look_at_results)
        return reconcile(self.a, self.b, pair) if mixed else pair

    def pairs(self, step: int, *kinds: Kind, differing: bool = False) -> Iterator[Pair]:
        aligned = self.aligned(step)
        wanted = self.a.sites_of(*kinds)[aligned.sites] if kinds else np.ones(len(aligned.a), np.bool_)
        if differing:
            wanted = wanted & aligned.differing
        for index_a, index_b in zip(aligned.a[wanted].tolist(), aligned.b[wanted].tolist(), strict=True):
            yield self.pair(index_a, index_b)

    def partner(self, side: str, index: int) -> int | None:
        """The event of the other run that is paired with this one."""
        aligned = self.aligned(self.a.step_of(index) if side == "A" else self.b.step_of(index) + self.offset)
        own, other = (aligned.a, aligned.b) if side == "A" else (aligned.b, aligned.a)
        position = int(np.searchsorted(own, index, sorter=None if side == "A" else aligned.order_of_b))
        if position == len(own):
            return None
        position = position if side == "A" else int(aligned.order_of_b[position])
        return int(other[position]) if own[position] == index else None

    @cached_property
    def _keys(self) -> list[keys.SiteKeys]:
        functions = (keys.manner_key, keys.place_key, keys.work_key, keys.op_key, keys.line_key)
        return [keys.SiteKeys(self.a, self.b, function) for function in functions]

    @cached_property
    def _shared_lines(self) -> set[int]:
        lines = self._keys[-1]
        return set(lines.a.tolist()) & set(lines.b.tolist())

    @cached_property
    def both_look_at_results(self) -> bool:
        """Whether both captures recorded saves and freed models.

        Captures of the first format looked only at the models that lasted until the exit.
        """
        return self.a.looks_at_results and self.b.looks_at_results

    @cached_property
    def _compared_sites(self) -> dict[Reader, NDArray[np.bool_]]:
        """For each site of each run, whether the other run would have recorded such an event too."""
        compared = {}
        for run, other in ((self.a, self.b), (self.b, self.a)):
            ended = {site.model for site in other.sites if site.op == Look.FINAL}
            compared[run] = np.array([self._is_compared(site, ended) for site in run.sites], np.bool_)
        return compared

    @cached_property
    def both_record_estimators(self) -> bool:
        """Whether both captures hold calls of estimators. Those from before that adapter hold none."""
        return self.a.has_tag(Tag.ESTIMATOR) and self.b.has_tag(Tag.ESTIMATOR)

    def _is_compared(self, site: Site, ended_in_other_run: set[str | None]) -> bool:
        if Tag.ESTIMATOR in site.tags:
            return self.both_record_estimators
        if Tag.EXPORTED in site.tags:  # likewise
            return self.a.has_tag(Tag.EXPORTED) and self.b.has_tag(Tag.EXPORTED)
        if site.kind in _ONLY_AT_OPS_LEVEL:
            return self.traced or (Tag.ON_WEIGHTS in site.tags and self.both_look_at_results)
        if self.both_look_at_results or site.kind is not Kind.STATE or site.op not in RESULT_LOOKS:
            return True
        return site.op == Look.FINAL and site.model in ended_in_other_run

    def _events(self, run: Reader, step: int) -> Side:
        span = run.steps.get(step)
        if span is None:
            return _NOTHING
        rows = run.rows(span.start, span.stop)
        side = Side(np.arange(span.start, span.stop), rows.sites, keys.contents(run, rows))
        kept = self._compared_sites[run][rows.sites]
        return Side(side.indices[kept], side.sites[kept], side.contents[kept])

    def _align(self, step: int) -> AlignedStep:
        a, b = self._events(self.a, step), self._events(self.b, step - self.offset)
        places = self._keys[1]
        if np.array_equal(places.a[a.sites], places.b[b.sites]):
            in_a = in_b = np.arange(len(a.sites))
        else:
            # Where one run ends and the other goes on, a final evaluation must not pass for a training step.
            ends_early = not self.same_length and step == min(self.a.last_step, self.b.last_step + self.offset)
            in_a, in_b = np.array(align(self._tiers(a, b, ends_early)), np.intp).reshape(-1, 2).T
        if self.offset and step == self.steps[0]:
            in_a, in_b = self._without_set_up(a, b, in_a, in_b)
        in_b = self._saves_by_file(a.indices[in_a], b.indices, in_b)
        return AlignedStep(
            a.indices[in_a],
            b.indices[in_b],
            a.sites[in_a],
            a.contents[in_a] != b.contents[in_b],
            np.delete(a.indices, in_a),
            np.delete(b.indices, in_b),
            np.argsort(in_b, kind="stable"),
        )

    def step_of_pairs(self, pairs: Iterable[tuple[int, int]]) -> AlignedStep:
        """For runs that choose their own pairs, and call nothing extra."""
        a, b = np.array(sorted(pairs), np.int64).reshape(-1, 2).T
        sites = np.array([self.a.rows(index, index + 1).sites[0] for index in a.tolist()], np.intp)
        nothing = np.zeros(0, np.int64)
        return AlignedStep(a, b, sites, np.ones(len(a), np.bool_), nothing, nothing, np.argsort(b))

    def _without_set_up(self, a: Side, b: Side, in_a: Indices, in_b: Indices) -> tuple[Indices, Indices]:
        """Unpair a resumed run's set-up ops from ops on other lines.

        A resumed run builds its model where the other has just updated it, so a like op is not the same work.
        """
        run, sites = (self.b, b.sites[in_b]) if self.offset > 0 else (self.a, a.sites[in_a])
        sets_up = np.array([site.kind is Kind.OP and site.phase is Phase.SETUP for site in run.sites], np.bool_)
        lines = keys.SiteKeys(self.a, self.b, lambda site: keys.line_key(site)[:1])
        kept = ~sets_up[sites] | (lines.a[a.sites[in_a]] == lines.b[b.sites[in_b]])
        return in_a[kept], in_b[kept]

    def _saves_by_file(self, paired_a: Indices, events_b: Indices, in_b: Indices) -> Indices:
        """Pair saves again by their file, since runs that write the same files in another order agree."""
        files_a, files_b = self._saved_files
        if not (files_a and files_b):
            return in_b
        paired = zip(paired_a.tolist(), events_b[in_b].tolist(), strict=True)
        saves = [(at, files_a[a], files_b[b]) for at, (a, b) in enumerate(paired) if a in files_a and b in files_b]
        by_a, by_b = sorted(saves, key=lambda save: save[1]), sorted(saves, key=lambda save: save[2])
        if [save[1] for save in by_a] != [save[2] for save in by_b]:
            return in_b
        repaired = in_b.copy()
        repaired[[save[0] for save in by_a]] = in_b[[save[0] for save in by_b]]
        return repaired

    @cached_property
    def _saved_files(self) -> list[dict[int, int]]:
        """For each run, the digest of the file's name by the event that saves it."""
        return [{} if run.trimmed else {save.event: save.file for save in run.noted.saves} for run in (self.a, self.b)]

    def _tiers(self, a: Side, b: Side, strict: bool) -> list[Tier]:
        manner, place, work, op, line = ((key.a[a.sites].tolist(), key.b[b.sites].tolist()) for key in self._keys)
        equal = a.contents.tolist(), b.contents.tolist()
        equal_here = _combined(manner[0], equal[0]), _combined(manner[1], equal[1])

        def could_be_same_line(i: int, j: int) -> bool:
            """Whether two events may be on one line. Two lines that both runs reach are two parts of one program."""
            if Tag.COMPILED in self.a.sites[a.sites[i]].tags ^ self.b.sites[b.sites[j]].tags:
                return True  # an eager layer has the line that calls it, and a compiled one the line that ends it
            return line[0][i] == line[1][j] or not {line[0][i], line[1][j]} <= self._shared_lines

        tiers = [Tier(*manner, Trust.BALANCED), Tier(*equal_here, Trust.UNIQUE), Tier(*manner, Trust.ANY)]
        if strict:
            return tiers
        return [
            *tiers,
            Tier(*place, Trust.ANY),
            Tier(*work, Trust.BALANCED, could_be_same_line),
            Tier(*equal, Trust.UNIQUE, could_be_same_line),
            Tier(*work, Trust.ANY, could_be_same_line),
            Tier(*op, Trust.BALANCED, lambda i, j: line[0][i] == line[1][j]),
        ]


def _combined(first: list[int], second: list[int]) -> list[int]:
    return list(map(hash, zip(first, second, strict=True)))

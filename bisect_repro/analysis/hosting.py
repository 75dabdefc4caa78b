"""Chooses which of two runs is given the other's tensors. Any run can give them, but only eager layers take them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bisect_repro.analysis.lining_up import line_up
from bisect_repro.comparison.grafts.points import Roles
from bisect_repro.comparison.limits import coarsest_type, stand_ins_in
from bisect_repro.comparison.pieces.recognising import have_other_layouts
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.refactors import RefactorRuns
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.evidence.work import event_of
from bisect_repro.options import depth_of
from bisect_repro.trace.arrays import numpy_dtype
from bisect_repro.trace.events import Kind, Role, Slot, Tag
from bisect_repro.trace.precision import TRUSTED_BITS
from bisect_repro.trace.ranks import rank_files
from bisect_repro.trace.reader import Reader


@dataclass(frozen=True)
class Hosting:
    by_rank: list[Roles]  # one for each rank of the host
    step: int
    tolerance: Tolerance

    @property
    def _first(self) -> Roles:
        return self.by_rank[0]

    @property
    def host(self) -> str:
        return self._first.host

    @property
    def is_of_one_program(self) -> bool:
        return not self._first.runs.by_name

    @property
    def hosts_steps(self) -> list[int]:
        runs = self._first.runs
        return runs.steps_behind(self.host, self.step) if isinstance(runs, PieceRuns) else [self.step]

    @property
    def steps_to_run(self) -> int | None:
        """How many the host must make to get through the step. A run that does not train counts its model calls."""
        run = self._first.hosts_run
        if run.counts_updates:
            return self.step + 1
        calls = int(run.site_counts(0, run.steps[max(self.hosts_steps)].stop)[run.sites_of(Kind.INPUT)].sum())
        return None if run.last_step <= calls else calls + 1  # the backward pass of a call is in the next step

    @property
    def most_bits(self) -> int:
        """The host's own types need no mention. It has to be told of the donor's, and of those behind float32."""
        types = [coarsest_type(self._first.donors_run), *stand_ins_in(self._first.hosts_run)]
        return min(TRUSTED_BITS[kind] for kind in types)

    def depth_that_fits(self, budget: int) -> int | None:
        """How deep the layers of both runs can keep their tensors within a budget. None if they all can."""
        sizes = [_bytes_by_depth(self._first.runs.side(side), self.step) for side in "AB"]
        deepest = max(max(each, default=0) for each in sizes)
        fitting = (depth for depth in range(deepest, 0, -1) if all(_up_to(depth, each) <= budget for each in sizes))
        depth = next(fitting, 0)
        return None if depth == deepest else depth


def choose_host(a: Path, b: Path, step: int | None, tolerance: Tolerance, held: ExitStack) -> Hosting | None:
    """For a step or, by default, the first in which there are layers. None if neither run can take a tensor."""
    by_rank = _lined_up([_open(a, held), _open(b, held)], tolerance)
    runs = by_rank[0]
    if step is None:
        step = next((each for each in runs.steps if any(runs.pairs(each, Kind.LAYER))), runs.steps[0])
    reach = {side: _layers_in_reach(runs, side, step) for side in "BA"}
    # The coarser run is the better host, since its own types then say what rounding does.
    host = max(reach, key=lambda side: (reach[side], -TRUSTED_BITS[coarsest_type(runs.side(side))]))
    return Hosting([Roles(each, host) for each in by_rank], step, tolerance) if reach[host] else None


@contextmanager
def with_another_host(hosting: Hosting, capture: Path) -> Iterator[Roles]:
    """The donor beside a rerun of the host. Layers keep their partners, though grafts make others look more alike."""
    plain = hosting.by_rank[0]
    with ExitStack() as held:
        sides = [_open(plain.donors_run.path, held), _open(capture, held)]
        ranks_a, ranks_b = sides if hosting.host == "B" else sides[::-1]
        if isinstance(plain.runs, RefactorRuns):
            yield Roles(RefactorRuns(ranks_a[0], ranks_b[0], 0, plain.runs.matches), hosting.host)
        else:
            yield Roles(_lined_up([ranks_a, ranks_b], hosting.tolerance)[0], hosting.host)


def _open(capture: Path, held: ExitStack) -> list[Reader]:
    return [held.enter_context(Reader(file)) for file in rank_files(capture).values()]


def _lined_up(sides: Sequence[list[Reader]], tolerance: Tolerance) -> list[Runs]:
    """One for each pair of ranks or, if the runs have other layouts, one for them all."""
    ranks_a, ranks_b = sides
    if len(ranks_a) != len(ranks_b) or (len(ranks_a) > 1 and have_other_layouts(ranks_a, ranks_b)):
        return [PieceRuns(ranks_a, ranks_b)]
    paired = (line_up(a, b, 0, tolerance)[0] for a, b in zip(ranks_a, ranks_b, strict=True))
    return [runs if runs.by_name else Runs(runs.a, runs.b, layers_only=True) for runs in paired]


def _layers_in_reach(runs: Runs, side: str, step: int) -> int:
    """How many of a run's paired layers are called in Python. A run that is put together from ranks has none."""
    if not runs.side(side).advice.takes_grafts or (isinstance(runs, PieceRuns) and len(runs.ranks[side]) > 1):
        return 0
    indices = (event_of(pair, side).index for pair in runs.pairs(step, Kind.LAYER, Kind.RECORD))
    sites = (runs.side(side).event(index).site for index in indices)
    return sum(site.kind is Kind.LAYER and Tag.SHADOW not in site.tags for site in sites)


def _bytes_by_depth(run: Reader, step: int) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for event in run.events(step, Kind.LAYER, Kind.GRADIENT):
        tensors = (slot for slot in event.site.slots if slot.role in (Role.INPUT, Role.OUTPUT))
        sizes[depth_of(event.site.module)] += sum(map(_bytes_of, tensors))
    return sizes


def _bytes_of(slot: Slot) -> int:
    dtype = numpy_dtype(slot.dtype)
    return math.prod(slot.shape) * dtype.itemsize if dtype else 0


def _up_to(depth: int, sizes: Counter[int]) -> int:
    return sum(size for its_depth, size in sizes.items() if its_depth <= depth)

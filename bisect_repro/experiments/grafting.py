"""Gives one run the other's tensors at the edges of its layers, which shows each layer that adds an error."""

import statistics
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from bisect_repro.analysis.fields import AddedError
from bisect_repro.analysis.grafts import Blame, Blamed
from bisect_repro.analysis.hosting import Hosting, with_another_host
from bisect_repro.analysis.ranking import ranked_by_grafts
from bisect_repro.analysis.replaced import after_replacing
from bisect_repro.comparison.grafts.donations import donations
from bisect_repro.comparison.grafts.own_errors import GraftedRun, edges_of, errors_by_key, mispaired, own_errors
from bisect_repro.comparison.grafts.points import Key
from bisect_repro.comparison.grafts.rounding import measure_noise
from bisect_repro.comparison.noise import Figures
from bisect_repro.comparison.tolerance import Measurement, Tolerance
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.remedy import Remedy, with_fewer_bits
from bisect_repro.diagnosis.wording import count, listing
from bisect_repro.experiments.bench import Extent, Made
from bisect_repro.experiments.graft_files import GraftFiles
from bisect_repro.experiments.trials import Trials
from bisect_repro.plan import GRADIENT, OUTPUT, Point
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.reader import Reader

_MAY_HIDE_ANOTHER = (
    "The gradients that a fault spoils were replaced too. "
    "Another fault in just those would not show, so check again once this is mended."
)


@dataclass
class Shown:
    """What the grafts of one step have shown."""

    findings: list[Finding] = field(default_factory=list)
    ranking: list[AddedError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers_are_cleared: bool = False
    weights_are_apart: bool = False  # as the step begins


class Grafting:
    def __init__(
        self, trials: Trials, hosting: Hosting, extent: Extent, remedies: Sequence[Remedy], tolerance: Tolerance
    ) -> None:
        """`extent` is that of the plain runs, which have kept their tensors in the step of `hosting`."""
        self._trials = trials
        self._bench = trials.bench
        self._hosting = hosting
        self._plain = hosting.by_rank[0]
        self._step = hosting.step
        self._remedies = remedies
        self._tolerance = tolerance
        steps = hosting.steps_to_run
        self._extent = replace(extent if steps is None else extent.up_to(steps), level="layers", inside=False)
        self._extent = replace(self._extent, counts_updates=self._plain.hosts_run.counts_updates)
        self._edges = edges_of(self._plain, self._step)
        self._before = errors_by_key(self._plain, self._step, tolerance)
        self._files = GraftFiles(self._bench)

    def run(self) -> Shown:
        with self._files:
            for roles in self._hosting.by_rank:
                self._files.add(roles.hosts_run.rank, donations(roles, self._step))
            return self._judge()

    def _judge(self) -> Shown:
        began, points = time.monotonic(), self._files.points - mispaired(self._before)
        why = f"give run {self._plain.host} run {self._plain.donor}'s tensors at each layer"
        grafted, made = self._run_host(points, why)
        if not made:
            return Shown(notes=["No layer was grafted, since none of those that were paired could take a tensor."])
        noise = self._noise(points, grafted)
        errors = self._own_errors(grafted, made, noise)
        blame = Blame(self._plain, self._edges, errors, made)
        if undone := self._undone(blame, made, noise):
            grafted, made = self._run_host(points - undone, "graft again, without the layers whose error is undone")
            errors = self._own_errors(grafted, made, noise)
            blame = Blame(self._plain, self._edges, errors, made)
        if blame.weights and self._step != self._plain.runs.steps[0]:
            self._trials.note(why, "the weights are already too far apart to judge a layer", began)
            return Shown(weights_are_apart=True)
        blamed = blame.findings(blame.faults())
        layers = listing((each.finding.module or "the model" for each in blamed), 6)
        self._trials.note(
            why, f"more than rounding is added in {layers}" if blamed else "each adds only rounding", began
        )
        spoilt = {key for each in blamed for fault in each.faults for key in fault.spoils}
        shown = Shown(ranking=ranked_by_grafts(self._plain, (errors[key] for key in errors if key not in spoilt)))
        if blamed:
            self._prove(blamed, made, shown)
        else:
            shown.layers_are_cleared = True
            shown.notes.append(_how_closely(self._step, made, [errors[key] for key in errors if key.point in made]))
        return shown

    def _run_host(self, points: Collection[Point], why: str, *remedies: Remedy) -> tuple[Made, set[Point]]:
        """Returns the run, and the points that its first rank has replaced."""
        command = self._trials.commands["AB".index(self._plain.host)]
        extent = self._extent
        if remedies and extent.graft_step:  # sketches are close enough for the noise
            extent = replace(extent, graft_step=extent.graft_step._replace(budget=0))
        made = self._bench.run(command, extent, [*self._remedies, self._files.remedy(points), *remedies], why)
        return made, self._files.made(self._plain.hosts_run.rank)

    def _noise(self, points: Collection[Point], grafted: Made) -> Figures:
        if self._tolerance.rtol is not None:
            return {}
        why = "do that with one bit less, to see what rounding adds"
        coarse, _ = self._run_host(points, why, with_fewer_bits(self._hosting.most_bits))
        with Reader(grafted.capture) as plain, Reader(coarse.capture) as rounded:
            return measure_noise(plain, rounded, self._hosting.hosts_steps)

    def _own_errors(self, grafted: Made, made: Collection[Point], noise: Figures) -> dict[Key, Measurement]:
        with with_another_host(self._hosting, grafted.capture) as roles:
            run = GraftedRun(roles, made, noise, self._hosting.most_bits)
            errors = dict(own_errors(self._plain, self._edges, run, self._step, self._tolerance))
        _discard(grafted)
        return errors

    def _undone(self, blame: Blame, made: set[Point], noise: Figures) -> set[Point]:
        """The outputs, with their gradients, that differ in a way which the next layer undoes or ignores.

        A refactor may move work from one layer to the next. Without that graft, the next layer has no error.
        """
        feeding = blame.may_be_undone()
        if not feeding:
            return set()
        why = "leave the suspects alone, to see whether the next layer undoes their error"
        without, _ = self._run_host(made - _with_gradients(feeding), why)
        wrong = {key for key, measured in self._own_errors(without, made, noise).items() if measured.too_large}
        undone: set[Key] = set()
        for key in reversed(feeding):
            if key in wrong and wrong.isdisjoint(set(feeding[key]) - undone):
                undone.add(key)
        return _with_gradients(undone)

    def _choices(self) -> set[Point]:
        """The whole numbers that layers give. One that rounding tips would open a gap of its own."""
        outputs = {key: edge.operands.a.slot for key, edge in self._edges.items() if key.point.part == OUTPUT}
        return {key.point for key, slot in outputs.items() if not is_inexact(slot.dtype)}

    def _prove(self, blamed: list[Blamed], made: set[Point], shown: Shown) -> None:
        """Replace only what the faults have spoilt, and let all else run as it will."""
        shown.findings = [each.finding for each in blamed]
        spoilt = {key for each in blamed for fault in each.faults for key in fault.keys}
        points = made & {key.point for key in spoilt}
        if not points:
            return
        began, why = time.monotonic(), f"replace only what is wrong there, {count(len(points), 'tensor')}"
        self._extent = replace(self._extent, graft_step=None)
        mended, _ = self._run_host(points | (made & self._choices()), why)
        with with_another_host(self._hosting, mended.capture) as roles:
            after = errors_by_key(roles, self._step, self._tolerance)
        # A pair that only locates, and was not grafted, may be of two different tensors.
        before, after = (
            {key: each for key, each in errors.items() if key.point in made or not each.pair.only_locates}
            for errors in (self._before, after)
        )
        replaced = after_replacing(before, after, spoilt, self._tolerance)
        self._trials.note(why, replaced.result, began)
        shown.findings = [replaced.told_in(each.finding, is_alone=len(blamed) == 1) for each in blamed]
        shown.notes.append(replaced.note(self._step, len(blamed)))
        if any(key.point.part == GRADIENT for each in blamed for fault in each.faults for key in fault.spoils):
            shown.notes.append(_MAY_HIDE_ANOTHER)


def _with_gradients(outputs: Iterable[Key]) -> set[Point]:
    return {key.point._replace(part=part) for key in outputs for part in (OUTPUT, GRADIENT)}


def _discard(made: Made) -> None:
    """A grafted run's capture may be large, and is of no run that the user could make."""
    for file in made.capture.parent.glob(f"{made.capture.stem}.*h5"):
        file.unlink()


def _how_closely(step: int, made: Collection[Point], errors: list[Measurement]) -> str:
    grafted = (
        f"In step {step}, {count(len(made), 'tensor')} of the layers were grafted, and none adds more than rounding."
    )
    limits = [measured.limit for measured in errors if measured.gap]
    return f"{grafted} The typical limit was {statistics.median(limits):.1e}." if limits else grafted

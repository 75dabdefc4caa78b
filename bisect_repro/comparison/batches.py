"""Two runs that give one model the same rows in other batches: alone and among others, or whole and in parts."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands, Pair, locating, part_of
from bisect_repro.comparison.ports import name_of
from bisect_repro.comparison.runs import AlignedStep, Runs
from bisect_repro.comparison.shared_rows import Call, SharedRow, cut_to_shared, main_argument, model_calls, share_rows
from bisect_repro.trace.events import Event, Holds, Kind, Look, Operand, Role
from bisect_repro.trace.reader import Reader


class Sharing(NamedTuple):
    """Two calls, and the rows that both were given."""

    calls: tuple[Call, Call]
    rows: list[SharedRow]


class Overlap(NamedTuple):
    sharings: list[Sharing]
    rows_a: int
    rows_b: int
    shared: int

    @property
    def is_whole(self) -> bool:
        return self.shared == self.rows_a == self.rows_b

    @property
    def covers_one_run(self) -> bool:
        return self.shared == min(self.rows_a, self.rows_b)


def trains(run: Reader) -> bool:
    return any(site.op == Look.UPDATE for site in run.sites)


def overlap_of(a: Reader, b: Reader, steps_a: list[int], steps_b: list[int]) -> Overlap | None:
    """The rows that the model's calls in these steps have in common. None if their values were not kept."""
    calls_a, calls_b = model_calls(a, steps_a), model_calls(b, steps_b)
    if calls_a is None or calls_b is None:
        return None
    rows_a, rows_b = (sum(len(call.data) for call in calls) for calls in (calls_a, calls_b))
    if rows_a <= rows_b:
        shared = share_rows(calls_a, calls_b)
    else:
        shared = [SharedRow(row.b, row.a) for row in share_rows(calls_b, calls_a)]
    by_calls = defaultdict(list)
    for row in shared:
        by_calls[row.a.call, row.b.call].append(row)
    sharings = [Sharing((calls_a[own], calls_b[other]), rows) for (own, other), rows in by_calls.items()]
    return Overlap(sharings, rows_a, rows_b, len(shared))


def batch_alike_rows(runs: Runs) -> bool:
    """Whether the runs' first batches have other shapes, and yet one run's rows are all among the other's.

    Training also needs the reverse, since any further row changes the weights.
    """
    a, b = runs.a, runs.b
    first_a, first_b = _first_batch(a), _first_batch(b)
    if first_a is None or first_b is None or first_a[1].slot.shape == first_b[1].slot.shape or runs.offset:
        return False
    overlap = overlap_of(a, b, [first_a[0]], [first_b[0]])
    if overlap is None or all(own.data.shape == other.data.shape for (own, other), _ in overlap.sharings):
        return False  # one run only makes a call more
    return overlap.is_whole and first_a[0] == first_b[0] if trains(a) or trains(b) else overlap.covers_one_run


def _first_batch(run: Reader) -> tuple[int, Operand] | None:
    entry = next((event for step in run.steps for event in run.events(step, Kind.INPUT)), None)
    argument = main_argument(entry) if entry else None
    return (entry.step, argument) if entry and argument else None


class BatchRuns(Runs):
    """Inner layers only locate, since padding can change one, such as a rotary embedding, to no effect.

    The model's outputs in the shared rows, the gradients of its weights and the results decide.
    """

    by_name = True

    def __init__(self, a: Reader, b: Reader) -> None:
        super().__init__(a, b, layers_only=True)
        self.trains = trains(a) or trains(b)
        self.left_out: set[str] = set()  # layers with an output whose shared part could not be found
        self.unshared_steps: set[int] = set()  # in which a run has rows that should be the other's too
        self.uncompared_outputs = 0  # of the whole model
        self.has_lone_gradients = False  # that come from other rows in each run
        self._plain = Runs(a, b, layers_only=True)
        self._sharing_of: dict[tuple[int, int], Sharing] = {}
        self.overlap = lru_cache(maxsize=8)(self._find_overlap)
        if not self.trains:  # each call is then a step, so one run's may be several of the other's
            self.steps = list(a.steps)
            self.same_length = True

    def agree_at(self, step: int) -> bool:
        return False  # a step's digest covers the other rows too

    def _find_overlap(self, step: int | None) -> Overlap | None:
        """The rows that the runs have in common in one step or, with no step, in all."""
        if step is None:
            return overlap_of(self.a, self.b, list(self.a.steps), list(self.b.steps))
        return overlap_of(self.a, self.b, [step], [step])

    def _align(self, step: int) -> AlignedStep:
        overlap = self.overlap(step if self.trains else None)
        if overlap and not (overlap.is_whole if self.trains else overlap.covers_one_run):
            self.unshared_steps.add(step)
        self.uncompared_outputs += overlap is None and not self.trains
        found = self._paired_state(step) + [pair for pair in self._last_gradients if self.a.step_of(pair[0]) == step]
        if overlap is None:
            return self.step_of_pairs(found)
        for sharing in overlap.sharings:
            if sharing.calls[0].entry.step == step:
                layers = _paired_layers(*sharing.calls)
                self._sharing_of |= dict.fromkeys(layers, sharing)
                found += layers
        return self.step_of_pairs(found)

    @cached_property
    def _last_gradients(self) -> list[tuple[int, int]]:
        """Pair the last looks at gradients of two runs with no optimizer, if they come from the same rows.

        With no optimizer, gradients add up over the steps, so it is the last that must agree.
        """
        overlap = None if self.trains else self.overlap(None)
        own, other = (_last_look_at_gradients(run) if overlap else None for run in (self.a, self.b))
        if own is None or other is None:
            return []
        self.has_lone_gradients = not (overlap and overlap.is_whole)
        return [] if self.has_lone_gradients else [(own, other)]

    def _paired_state(self, step: int) -> list[tuple[int, int]]:
        """The results of runs that take other numbers of steps are in the last step of each."""
        if self.trains or step == 0 or self.a.last_step == self.b.last_step:
            pairs = self._plain.pairs(step, Kind.STATE, Kind.RECORD) if step in self._plain.steps else ()
            return [(pair.a.index, pair.b.index) for pair in pairs if self.trains or pair.a.site.op != Look.GRADIENTS]
        if step != self.a.last_step:
            return []
        ends = Runs(self.a, self.b, step - self.b.last_step, layers_only=True)
        return [
            (pair.a.index, pair.b.index)
            for pair in ends.pairs(step, Kind.STATE, Kind.RECORD)
            if pair.a.site.op != Look.GRADIENTS
        ]

    def pair(self, index_a: int, index_b: int) -> Pair:
        whole = Pair(self.a.event(index_a), self.b.event(index_b))
        sharing = self._sharing_of.get((index_a, index_b))
        if sharing is None:
            return self._results(whole)
        outputs = whole.of_role(Role.OUTPUT)
        cut = list(filter(None, (self._cut(both, sharing) for both in outputs)))
        pair = _with_operands(whole, cut)
        if index_a == sharing.calls[0].layers[-1].index:
            self.uncompared_outputs += not (cut or self.trains)
            return pair
        if outputs and not cut:
            self.left_out.add(name_of(whole.a.site))
        return locating(pair)

    def _results(self, look: Pair) -> Pair:
        """Cut what the runs record or save down to the rows that their last calls share."""
        overlap = None if self.trains else self.overlap(None)
        if overlap is None or not overlap.sharings:
            return look
        per_row = [both for both in look.operands if both.a.slot.shape != both.b.slot.shape]
        cut = {
            both: self._cut(both, overlap.sharings[-1]) for both in per_row if both.a.slot.holds is not Holds.PARAMETER
        }
        return _with_operands(look, [cut.get(both) or both for both in look.operands])

    def _cut(self, both: Operands, sharing: Sharing) -> Operands | None:
        own, other = self.a.value(both.a), self.b.value(both.b)
        parts = None if own is None or other is None else cut_to_shared(own, other, *sharing)
        return Operands(part_of(both.a, parts[0]), part_of(both.b, parts[1])) if parts else None

    def partner(self, side: str, index: int) -> int | None:
        return self._plain.partner(side, index) if self.side(side).step_of(index) in self._plain.steps else None


def _last_look_at_gradients(run: Reader) -> int | None:
    if not any(site.op == Look.GRADIENTS for site in run.sites):
        return None
    looks = (look for step in reversed(run.steps) for look in reversed(list(run.events(step, Kind.STATE))))
    return next(look.index for look in looks if look.site.op == Look.GRADIENTS)


def _with_operands(pair: Pair, operands: list[Operands]) -> Pair:
    own, other = tuple(both.a for both in operands), tuple(both.b for both in operands)
    return Pair(replace(pair.a, operands=own), replace(pair.b, operands=other))


def _paired_layers(own: Call, other: Call) -> list[tuple[int, int]]:
    """Pair the layers of two calls by name, less any that ran another number of times, as an expert may."""
    theirs = _by_name(other.layers)
    return [
        pair
        for name, calls in _by_name(own.layers).items()
        if len(calls) == len(theirs[name])
        for pair in zip(calls, theirs[name], strict=True)
    ]


def _by_name(layers: list[Event]) -> dict[str, list[int]]:
    calls = defaultdict(list)
    for layer in layers:
        calls[name_of(layer.site)].append(layer.index)
    return calls

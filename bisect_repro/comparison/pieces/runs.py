"""Pairs the tensors of two runs by where they belong in the whole, however each run has cut that up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from bisect_repro.comparison.pairs import Operands, Pair, locating
from bisect_repro.comparison.pieces.calls import Share, read_calls, shares_of_calls
from bisect_repro.comparison.pieces.coverage import Coverage, coverage_of
from bisect_repro.comparison.pieces.layers import LayerTensors, layer_tensors
from bisect_repro.comparison.pieces.names import Names
from bisect_repro.comparison.pieces.overlap import Overlap, overlap_of
from bisect_repro.comparison.pieces.results import RECORDED, ResultTensors, occurrences, result_tensors
from bisect_repro.comparison.pieces.sequences import sequences_of
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.comparison.runs import AlignedStep, Runs
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Look, Operand
from bisect_repro.trace.reader import Reader

_AFTER_THE_LAYERS = (Look.GRADIENTS, Look.SAVED, Look.FINAL, Look.COPY, Look.GLOBALS)
_MISPLACED = 0.5  # the error of first weights whose pieces lie in some other order


def trains(run: Reader) -> bool:
    return any(site.op == Look.UPDATE for site in run.sites)


@dataclass(frozen=True)
class Step:
    """What was put together for one step or, where nothing is trained, for the whole of both runs."""

    overlap: Overlap | None  # None if the rows were not kept
    layers: LayerTensors
    results: ResultTensors
    pairs: list[tuple[Pair, list[Tensor]]]


class PieceRuns(Runs):
    """Inner layers only locate, since padding can change one, such as a rotary embedding, to no effect.

    The model's outputs at the shared places, the gradients of its weights and the results decide. `a` and `b` are the
    first rank of each run.
    """

    by_name = True

    def __init__(self, ranks_a: Sequence[Reader], ranks_b: Sequence[Reader]) -> None:
        super().__init__(ranks_a[0], ranks_b[0], layers_only=True)
        self.ranks = {"A": ranks_a, "B": ranks_b}
        self.trains = any(map(trains, (*ranks_a, *ranks_b)))
        self.names = Names([*ranks_a, *ranks_b])
        self.unplaced: set[str] = set()  # weights whose pieces could not be put in order
        self.coverage: dict[int, Coverage] = {}
        self.step = lru_cache(maxsize=2)(self._put_together)
        if not self.trains:  # each call is then a step, so one run's may be several of the other's
            self.steps = [next((step for step in self.a.steps if any(self.a.events(step, Kind.INPUT))), self.steps[0])]
            self.same_length = True

    @property
    def has_ranks(self) -> bool:
        return any(len(ranks) > 1 for ranks in self.ranks.values())

    def agree_at(self, step: int) -> bool:
        return False  # a step's digest covers the other rows too

    def layer_of(self, tensor: Tensor) -> str:
        piece = tensor.pieces["A"][0]
        return self.names.of(piece.run, piece.event.site.module)

    def steps_behind(self, side: str, step: int) -> list[int]:
        return [step] if self.trains else sorted({each for run in self.ranks[side] for each in run.steps})

    def overlap(self, step: int) -> Overlap | None:
        calls = read_calls(*(self._shares(side, step) for side in "AB"))
        return overlap_of(*calls) if calls else None

    def _shares(self, side: str, step: int) -> list[list[Share]]:
        return shares_of_calls(self.ranks[side], self.steps_behind(side, step))

    def _results(self, step: int, overlap: Overlap | None) -> ResultTensors:
        a, b = (occurrences(self.ranks[side], self.steps_behind(side, step), self.names) for side in "AB")
        if step != self.steps[0]:
            a, b = ({key: each for key, each in side.items() if key[0] != Look.MODEL} for side in (a, b))
        return result_tensors(a, b, overlap)

    def _put_together(self, step: int) -> Step:
        overlap = self.overlap(step)
        layers = layer_tensors(overlap, self.names) if overlap else LayerTensors()
        results = self._results(step, overlap)
        self._set_aside_what_has_no_place(results)
        has_lone_gradients = (
            not self.trains and bool(results.by_look[Look.GRADIENTS]) and not (overlap and overlap.is_whole)
        )
        if has_lone_gradients:
            results.by_look[Look.GRADIENTS].clear()
        groups = [results.by_look[Look.MODEL], *_by_event(layers.tensors), *_by_event(results.by_look[RECORDED])]
        groups += [results.by_look[look] for look in _AFTER_THE_LAYERS]
        self.coverage[step] = coverage_of(overlap, layers, results, has_lone_gradients=has_lone_gradients)
        return Step(overlap, layers, results, [(self._pair_of(step, group), group) for group in groups if group])

    def _set_aside_what_has_no_place(self, results: ResultTensors) -> None:
        """First weights that are nothing alike, beside others that agree, are cut in a way that we cannot follow."""
        first = results.by_look[Look.MODEL]
        is_cut = [tensor for tensor in first if tensor.fit.a.layout.cuts or tensor.fit.b.layout.cuts]
        if any(len(tensor.fit.shape) > 1 and tensor.fit.error < _MISPLACED for tensor in first):
            self.unplaced |= {tensor.name for tensor in is_cut if tensor.fit.error > _MISPLACED}
        for look, tensors in results.by_look.items():
            lost = [tensor for tensor in tensors if tensor.name in self.unplaced and tensor.fit.error > _MISPLACED]
            tensors[:] = [tensor for tensor in tensors if tensor not in lost]
            results.not_compared.update((look, tensor.name) for tensor in lost)

    def _pair_of(self, step: int, tensors: list[Tensor]) -> Pair:
        operands = [tensor.operands() for tensor in tensors]
        own, other = zip(*operands, strict=True)
        pair = Pair(self._event("A", step, tensors[0], own), self._event("B", step, tensors[0], other))
        return pair if tensors[0].decides else locating(pair)

    def _event(self, side: str, step: int, tensor: Tensor, operands: Sequence[Operand]) -> Event:
        """An event of another rank than the first stands at the end of that one's step, with nothing behind it."""
        piece, first = tensor.pieces[side][0], self.side(side)
        site = piece.event.site
        site = site._replace(module=site.module and self.names.of(piece.run, site.module))
        if piece.run is first:
            return replace(piece.event, step=step, site=site, operands=tuple(operands))
        index = first.steps[step].stop - 1 if step in first.steps else 0
        return Event(index, step, site, tuple(replace(each, source=NO_EVENT) for each in operands), NO_EVENT)

    def tensor_behind(self, pair: Pair, operands: Operands) -> Tensor:
        """What one pair of operands was put together from."""
        same_events = (each for each in self.step(pair.a.step).pairs if _indices(each[0]) == _indices(pair))
        return next(
            tensor
            for known, tensors in same_events
            for tensor, operand in zip(tensors, known.a.operands, strict=True)
            if (operand.slot, operand.digest) == (operands.a.slot, operands.a.digest)
        )

    def pairs(self, step: int, *kinds: Kind, differing: bool = False) -> Iterator[Pair]:
        return (pair for pair, _ in self.step(step).pairs if not kinds or pair.kind in kinds)

    def _align(self, step: int) -> AlignedStep:
        of_first_rank = (pair for pair, tensors in self.step(step).pairs if tensors[0].pieces["A"][0].run is self.a)
        return self.step_of_pairs(set(map(_indices, of_first_rank)))

    def pair(self, index_a: int, index_b: int) -> Pair:
        step = self.a.step_of(index_a) if self.trains else self.steps[0]
        known = (pair for pair in self.pairs(step) if _indices(pair) == (index_a, index_b))
        return next(known, None) or Pair(self.a.event(index_a), self.b.event(index_b))

    def partner(self, side: str, index: int) -> int | None:
        return None


class OwnCalls(PieceRuns):
    """One run against itself: the tokens that it generates, and its forward passes over the same tokens."""

    def __init__(self, ranks: Sequence[Reader]) -> None:
        super().__init__(ranks, ranks)

    def overlap(self, step: int) -> Overlap | None:
        both = read_calls(self._shares("A", step))
        calls = [call for call in both[0] if call.are_tokens] if both else []
        generating = {calls[each.call] for one in sequences_of(calls) if one.is_generated for each in one.stretches}
        models = {call.entry.site.model for call in generating}
        scoring = [call for call in calls if call not in generating and call.entry.site.model in models]
        return overlap_of([call for call in calls if call in generating], scoring)

    def _results(self, step: int, overlap: Overlap | None) -> ResultTensors:
        return ResultTensors()


def _indices(pair: Pair) -> tuple[int, int]:
    return pair.a.index, pair.b.index


def _by_event(tensors: list[Tensor]) -> list[list[Tensor]]:
    """The outputs of one layer go into one pair."""
    groups = defaultdict(list)
    for tensor in tensors:
        a, b = (tensor.pieces[side][0] for side in "AB")
        groups[a.run, a.event.index, b.run, b.event.index, tensor.decides].append(tensor)
    return list(groups.values())

"""Only the tensors that the user names, wherever in each run they come."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_repro.comparison.pieces.assembly import Joined, fit
from bisect_repro.comparison.pieces.layers import LayerTensors
from bisect_repro.comparison.pieces.parts import Part, Piece, whole_parts
from bisect_repro.comparison.pieces.results import ResultTensors, whole_tensor
from bisect_repro.comparison.pieces.runs import PieceRuns, Step
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.errors import UsageError
from bisect_repro.trace.events import Holds, Kind, Look, Role, Site, Slot
from bisect_repro.trace.layout import Form
from bisect_repro.trace.reader import Reader

WEIGHTS = "weights"
_MOST_LISTED = 12

Found = dict[str, list[Piece]]  # by the tensor's own name, in the order of time and then of ranks


class NamedRuns(PieceRuns):
    def __init__(self, ranks_a: Sequence[Reader], ranks_b: Sequence[Reader], wanted: Sequence[str]) -> None:
        super().__init__(ranks_a, ranks_b)
        self.not_compared: list[str] = []
        self.only_the_last: list[str] = []  # the runs have these a different number of times
        self.has_lone_predictions = False  # a layer was compared at the shared rows, and each run has others
        self._by_step: dict[int, list[Tensor]] = defaultdict(list)
        for name in dict.fromkeys(wanted):
            for tensor in self._tensors(name):
                self._by_step[tensor.pieces["A"][0].event.step].append(tensor)
        self.steps = sorted(self._by_step) or self.steps[:1]
        self.trains = self.same_length = True  # each tensor is in a step of its own run A

    def _put_together(self, step: int) -> Step:
        tensors = sorted(self._by_step[step], key=lambda tensor: tensor.pieces["A"][0].event.index)
        pairs = [(self._pair_of(step, [tensor]), [tensor]) for tensor in tensors]
        return Step(None, LayerTensors(), ResultTensors(), pairs)

    def _names_of(self, run: Reader, site: Site, slot: Slot) -> set[str]:
        if slot.role is not Role.OUTPUT:
            return set()
        if site.kind is Kind.LAYER:
            return {self.names.of(run, site.module)}
        if site.kind in (Kind.LOSS, Kind.RECORD):
            return {site.op, slot.name}
        is_a_weight = site.op == Look.FINAL and slot.holds is Holds.PARAMETER
        return {WEIGHTS, self.names.of(run, slot.name)} if is_a_weight else set()

    def _find(self, side: str, name: str) -> Found:
        """A tensor that the script records goes before anything else of its name."""
        found: Found = defaultdict(list)
        for kind in (Kind.RECORD, Kind.LOSS, Kind.LAYER, Kind.STATE):
            pieces = [piece for run in self.ranks[side] for piece in self._pieces(run, kind, name)]
            if kind is Kind.LOSS:  # an earlier stage starts its backward pass from what it handed on
                pieces = [piece for piece in pieces if not piece.shape] or pieces
            for piece in pieces:
                found[self.names.of(piece.run, piece.operand.slot.name)].append(piece)
            if found:
                return {own: sorted(pieces, key=lambda piece: piece.event.step) for own, pieces in found.items()}
        run = self.side(side)
        known = {
            each: None for site in run.sites for slot in site.slots for each in sorted(self._names_of(run, site, slot))
        }
        listed = ", ".join(sorted(filter(None, known), key=lambda each: each.count("."))[:_MOST_LISTED])
        raise UsageError(
            f"{run.path} has no layer, weight or recorded tensor called {name!r}. It has {listed or 'none'}."
        )

    def _pieces(self, run: Reader, kind: Kind, name: str) -> Iterator[Piece]:
        sites = (site for site in run.sites if site.kind is kind)
        if any(name in self._names_of(run, site, slot) for site in sites for slot in site.slots):
            for event in (event for step in run.steps for event in run.events(step, kind)):
                named = (each for each in event.operands if name in self._names_of(run, event.site, each.slot))
                yield from (Piece(run, event, operand) for operand in named)

    def _tensors(self, name: str) -> Iterator[Tensor]:
        a, b = self._find("A", name), self._find("B", name)
        if len(a) == len(b) == 1:  # whatever each run calls it
            b = dict(zip(a, b.values(), strict=True))
        shapes = [[piece.shape for pieces in side.values() for piece in pieces] for side in (a, b)]
        is_a_layer = next(iter(a.values()))[0].event.site.kind is Kind.LAYER
        if is_a_layer and (self.has_ranks or shapes[0] != shapes[1]) and (by_rows := self._at_shared_rows(name)):
            yield from by_rows
            return
        for own in a | b:
            tensors = self._in_order(own, a[own], b[own]) if own in a and own in b else [None]
            self.not_compared += [name if len(a) == 1 else own] * (None in tensors)
            yield from filter(None, tensors)

    def _at_shared_rows(self, layer: str) -> list[Tensor]:
        whole = PieceRuns(self.ranks["A"], self.ranks["B"])
        tensors = (tensor for step in whole.steps for tensor in whole.step(step).layers.tensors)
        found = [replace(each, decides=True) for each in tensors if whole.layer_of(each) == layer]
        self.has_lone_predictions |= bool(found) and any(each.has_lone_predictions for each in whole.coverage.values())
        return found

    def _in_order(self, name: str, a: list[Piece], b: list[Piece]) -> list[Tensor | None]:
        """One by one, or step by step, or all together. If none of those fits, the last of each."""
        ways = (Joined.COPIES,) if a[0].operand.slot.holds else tuple(Joined)
        by_time = [_grouped(pieces, by_step=False) for pieces in (a, b)]
        by_step = [_grouped(pieces, by_step=True) for pieces in (a, b)]
        for own, other in (by_time, by_step):
            if len(own) == len(other):
                return [_best_fit(name, *both, ways) for both in zip(own, other, strict=True)]
        if a[-1].shape != b[-1].shape and (together := whole_tensor(name, a, b, ways)):
            return [together]
        self.only_the_last.append(name)
        return [whole_tensor(name, by_time[0][-1], by_time[1][-1], ways)]


def _best_fit(name: str, a: list[Piece], b: list[Piece], ways: Sequence[Joined]) -> Tensor | None:
    """Of all pieces alike, or of each rank's total, as a loss is added up over its parts and averaged over ranks."""
    found = [whole_tensor(name, a, b, ways)]
    totals = [_totals_by_rank(pieces) if Joined.SUM in ways else {} for pieces in (a, b)]
    if all(totals) and (fitted := fit(list(totals[0].values()), list(totals[1].values()), ways, tries_all=True)):
        found.append(Tensor(name, fitted, {"A": list(totals[0]), "B": list(totals[1])}, decides=True))
    return min(filter(None, found), key=lambda tensor: tensor.fit.error, default=None)


def _totals_by_rank(pieces: list[Piece]) -> dict[Piece, Part]:
    """Under each rank's first piece. Empty unless all are single numbers whose values were kept."""
    parts = None if any(piece.shape for piece in pieces) else whole_parts(pieces)
    if not parts or parts[0].form is not Form.FULL:
        return {}
    first: dict[Reader, Piece] = {}
    totals: dict[Piece, Part] = {}
    for piece, part in zip(pieces, parts, strict=True):
        own = first.setdefault(piece.run, piece)
        totals[own] = replace(part, data=part.data + totals[own].data) if own in totals else part
    return totals


def _grouped(pieces: list[Piece], *, by_step: bool) -> list[list[Piece]]:
    """The pieces of each step, or each rank's first, each rank's second, and so on."""
    groups, times = defaultdict(list), Counter[Reader]()
    for piece in pieces:
        times[piece.run] += 1
        groups[piece.event.step if by_step else times[piece.run]].append(piece)
    return list(groups.values())

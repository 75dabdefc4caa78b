"""The tensors that go by a name and not by rows: weights, their gradients, and what a script records or saves."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from bisect_repro.comparison.pieces.assembly import Joined, fit
from bisect_repro.comparison.pieces.layers import ByCall, tensors_at
from bisect_repro.comparison.pieces.names import Names
from bisect_repro.comparison.pieces.overlap import Overlap
from bisect_repro.comparison.pieces.parts import Piece, whole_parts
from bisect_repro.comparison.pieces.tensors import Tensor
from bisect_repro.comparison.scan import RESULTS
from bisect_repro.trace.events import Holds, Kind, Look, Note, Role
from bisect_repro.trace.reader import Reader

RECORDED = "recorded"
_LOOKS = (Look.MODEL, Look.GRADIENTS, Look.FINAL, Look.COPY, Look.GLOBALS, Look.SAVED)

Key = tuple[str, str]  # the look, and the tensor's name
Occurrences = list[list[Piece]]  # for each rank that has the tensor, in the order of time


@dataclass
class ResultTensors:
    by_look: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    not_compared: set[Key] = field(default_factory=set)
    only_in_one: set[Key] = field(default_factory=set)


def occurrences(ranks: Sequence[Reader], steps: Sequence[int], names: Names) -> dict[Key, Occurrences]:
    found: dict[Key, dict[Reader, list[Piece]]] = defaultdict(lambda: defaultdict(list))
    for run in ranks:
        for event in (event for step in steps for event in run.events(step, Kind.STATE, Kind.RECORD)):
            look = RECORDED if event.site.kind is Kind.RECORD else event.site.op
            for operand in event.of_role(Role.OUTPUT) if look in (*_LOOKS, RECORDED) else ():
                if operand.slot.note is Note.NONE and (look == RECORDED or operand.slot.holds in RESULTS):
                    found[look, names.of(run, operand.slot.name)][run].append(Piece(run, event, operand))
    return {key: list(by_rank.values()) for key, by_rank in found.items()}


def result_tensors(a: dict[Key, Occurrences], b: dict[Key, Occurrences], overlap: Overlap | None) -> ResultTensors:
    found = ResultTensors(only_in_one=a.keys() ^ b.keys())
    for key in (key for key in a if key in b):
        tensors = list(_tensors(key, a[key], b[key], overlap))
        found.by_look[key[0]] += tensors
        if not tensors:
            found.not_compared.add(key)
    found.by_look[Look.GRADIENTS].reverse()  # as the backward pass comes to them, so that a fault's own comes first
    return found


def _tensors(key: Key, a: Occurrences, b: Occurrences, overlap: Overlap | None) -> Iterator[Tensor]:
    look, name = key
    shapes = [[[piece.shape for piece in rank] for rank in side] for side in (a, b)]
    is_on_ranks = len(a) + len(b) > 2
    may_be_by_rows = look == RECORDED if is_on_ranks else look in (RECORDED, Look.SAVED) and shapes[0] != shapes[1]
    if overlap and may_be_by_rows:
        by_rows = list(
            tensors_at(overlap, name, _by_last_call(overlap, "A", a) | _by_last_call(overlap, "B", b), decides=True)
        )
        if by_rows:
            yield from by_rows
            return
    # A model is looked at before each call, and with no optimizer its gradients add up. So one look says it all.
    times = min(map(len, (*a, *b)))
    is_regular = len(set(map(len, (*a, *b)))) == 1
    for time in [0] if look == Look.MODEL else range(-times if is_regular else -1, 0):
        pieces = [rank[time] for rank in a], [rank[time] for rank in b]
        ways = tuple(Joined) if look in (RECORDED, Look.GRADIENTS) else (Joined.COPIES,)
        tensor = whole_tensor(name, *pieces, ways)
        if tensor and look == Look.GRADIENTS and not all(_is_reduced_in_time(tensor, side) for side in "AB"):
            tensor = whole_tensor(name, *pieces, (Joined.COPIES,))
        yield from filter(None, [tensor])


def _is_reduced_in_time(gradient: Tensor, side: str) -> bool:
    """Partial gradients will do if the update itself reduces them, as DTensor's does. The weights then stay alike."""
    layout, pieces = gradient.fit.side(side).layout, gradient.pieces[side]
    if layout.joined is Joined.COPIES:
        return True
    shards, updated = math.prod(cut.number for cut in layout.cuts), list(map(_digest_after_update, pieces))
    are_partial = len({piece.operand.digest for piece in pieces}) > shards  # equal ones have been reduced already
    return are_partial and None not in updated and len(set(updated)) <= shards


def _digest_after_update(gradient: Piece) -> int | None:
    looks = gradient.run.looks(gradient.event.step, Look.UPDATE)
    weights = (weight for look in looks for weight in look.operands)
    return next((weight.digest for weight in weights if weight.slot.name == gradient.operand.slot.name), None)


def whole_tensor(name: str, a: Sequence[Piece], b: Sequence[Piece], ways: Sequence[Joined]) -> Tensor | None:
    parts = whole_parts([*a, *b])
    is_a_gradient = a[0].operand.slot.holds is Holds.GRADIENT
    found = fit(parts[: len(a)], parts[len(a) :], ways, tries_all=not is_a_gradient) if parts else None
    return Tensor(name, found, {"A": a, "B": b}, decides=True) if found else None


def _by_last_call(overlap: Overlap, side: str, occurring: Occurrences) -> ByCall:
    """Each tensor goes with the last call that its rank had made by then."""
    by_call: ByCall = defaultdict(list)
    for pieces in occurring:
        calls = [
            (share.entry.index, call)
            for call in overlap.calls[side]
            for share in call.shares
            if share.run is pieces[0].run
        ]
        calls.sort(key=itemgetter(0))
        places = {bisect(calls, piece.event.index, key=itemgetter(0)): piece for piece in pieces}
        for place, piece in places.items():
            if place:
                by_call[calls[place - 1][1]].append(piece)
    return by_call

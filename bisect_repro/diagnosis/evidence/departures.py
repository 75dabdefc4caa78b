"""How the ops that two runs use for one tensor depart from each other."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from bisect_repro.comparison.grafts.segments import is_recomputed
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.ports import are_different_frameworks
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.evidence.arguments import Change, ChangedArguments, real_changes
from bisect_repro.diagnosis.evidence.work import event_of
from bisect_repro.trace.events import Event, Kind, Phase, Role, Site, Tag
from bisect_repro.trace.facts import Fact

_ARRANGING = (Tag.VIEW, Tag.COPY, Tag.ALLOCATION)
_AS_GOOD_AS_INFINITE = 1e4  # a mask's lowest number is another in each type
_ABOUT_TYPES = re.compile(r"dtype|half_to_float")
_QUANTISING = re.compile(r"quant|_int\d?pack|_int_mm|_scaled_mm|\.round_?$", re.IGNORECASE)
_LOW_BIT_TYPES = re.compile(r"q?u?int[1-7]$|q?int8$|quint|float[48]_")


@dataclass(frozen=True)
class Departure:
    ops: Mapping[str, Sequence[Event]]  # of each run, by its letter
    are_comparable: bool  # both are single ops of one framework
    is_cut_otherwise: bool  # so that sizes, masks and collectives differ, and only the numbers that ops take tell

    def computing(self, side: str) -> list[Event]:
        return [op for op in self.ops[side] if op.site.tags.isdisjoint(_ARRANGING) and not is_recomputed(op)]

    @cached_property
    def pairs(self) -> list[Pair]:
        if not self.are_comparable:
            return []
        own, other = self.computing("A"), self.computing("B")
        matcher = SequenceMatcher(None, list(map(_name, own)), list(map(_name, other)), autojunk=False)
        return [Pair(own[a + at], other[b + at]) for a, b, size in matcher.get_matching_blocks() for at in range(size)]

    def lone(self, side: str) -> list[Event]:
        """The ops that the other run lacks."""
        if self.is_cut_otherwise or not self.are_comparable:
            return []
        paired = {event_of(pair, side).index for pair in self.pairs}
        return [op for op in self.computing(side) if op.index not in paired]

    @property
    def has_lone_ops(self) -> bool:
        return any(map(self.lone, "AB"))

    @cached_property
    def changed(self) -> list[ChangedArguments]:
        found = (ChangedArguments(op, self._chosen_values(op)) for op in self.pairs)
        return [each for each in found if each.changes]

    def _chosen_values(self, op: Pair) -> list[Change]:
        changes = [change for change in real_changes(op) if _is_chosen(op, change)]
        if self.is_cut_otherwise:  # a mean or a loss may be scaled by a number of rows or ranks
            is_in_a_layer = op.a.site.module is not None and op.a.site.phase is Phase.FORWARD
            return [each for each in changes if is_in_a_layer and type(each.a) is type(each.b) is float]
        return changes

    @property
    def draw(self) -> Pair | None:
        """The first op that finds its generator in another state in each run."""
        return next((op for op in self.pairs if op.differing(Role.GENERATOR) and not self.is_cut_otherwise), None)

    @property
    def exists(self) -> bool:
        return bool(self.has_lone_ops or self.changed or self.draw)


def departure_of(ops: Mapping[str, Sequence[Event]], runs: Runs) -> Departure:
    are_plain = all(op.site.kind is Kind.OP and Tag.SHADOW not in op.site.tags for side in "AB" for op in ops[side])
    return Departure(ops, are_plain and not are_different_frameworks(runs.a, runs.b), isinstance(runs, PieceRuns))


def _name(op: Event) -> str:
    return op.site.op.removesuffix("_")


def _is_chosen(op: Pair, change: Change) -> bool:
    """The options of a backward op follow from its forward op."""
    numbers = [value for value in (change.a, change.b) if isinstance(value, float)]
    if len(numbers) == 2 and min(map(abs, numbers)) > _AS_GOOD_AS_INFINITE:
        return math.copysign(1, numbers[0]) != math.copysign(1, numbers[1])
    return bool(numbers) or not (op.a.site.phase is Phase.BACKWARD or _ABOUT_TYPES.search(change.name))


def quantised_in_one_run(work: Mapping[str, Sequence[Event]]) -> tuple[str, Event] | None:
    """The letter of the only run whose work here is done on numbers of eight bits or fewer, and the first of it."""
    found = [(side, next((each for each in work[side] if is_quantised(each.site)), None)) for side in work]
    quantised = [(side, event) for side, event in found if event]
    return quantised[0] if len(quantised) == 1 else None


def is_quantised(site: Site) -> bool:
    if site.module is None:  # images come as bytes too
        return False
    has_few_bits = any(_LOW_BIT_TYPES.match(slot.dtype) for slot in site.slots)
    is_named_so = site.kind is Kind.OP and bool(_QUANTISING.search(site.op))
    return has_few_bits or is_named_so or Fact.QUANTISED in dict(site.settings)

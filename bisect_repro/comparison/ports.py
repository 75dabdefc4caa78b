"""Pairs the tensors of a model and its port by name. Their ops, and the order of their work, have nothing in common."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from bisect_repro.comparison.measure import measure
from bisect_repro.comparison.names import NameMap
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import AlignedStep, Runs
from bisect_repro.trace.events import LOGGED_LOSS, Event, Kind, Operand, Role, Site, bare_path
from bisect_repro.trace.reader import Reader

NAMED = (Kind.LAYER, Kind.RECORD, Kind.LOSS, Kind.GRADIENT)
_MAX_AXES = 5

Key = tuple[bool, str]  # whether it is a gradient, and the name


def are_different_frameworks(a: Reader, b: Reader) -> bool:
    return a.advice.framework != b.advice.framework


def name_of(site: Site) -> str:
    return str(site.op) if site.kind in (Kind.RECORD, Kind.LOSS) else bare_path(site.module) or ""


def names_in(run: Reader) -> list[str]:
    return list(dict.fromkeys(name_of(site) for site in run.sites if site.kind in NAMED))


class PortRuns(Runs):
    """A layer of one run may pair with a recorded tensor of the other."""

    by_name = shadows_count = True

    def __init__(self, a: Reader, b: Reader, offset: int, names: NameMap) -> None:
        super().__init__(a, b, offset, layers_only=True)
        self.names = names
        self._pair = lru_cache(maxsize=4096)(self._read_pair)

    def pair(self, index_a: int, index_b: int) -> Pair:
        return self._pair(index_a, index_b)

    def partner(self, side: str, index: int) -> int | None:
        aligned = self.aligned(self.a.step_of(index) if side == "A" else self.b.step_of(index) + self.offset)
        own, other = (aligned.a, aligned.b) if side == "A" else (aligned.b, aligned.a)
        return next(iter(other[own == index].tolist()), None)

    def _read_pair(self, index_a: int, index_b: int) -> Pair:
        """Pair the outputs of two events. With one on each side, or no name in common, their names do not count."""
        a, b = self.a.event(index_a), self.b.event(index_b)
        own, other = a.of_role(Role.OUTPUT), b.of_role(Role.OUTPUT)
        if a.step != self.steps[0] and _is_logged(own) != _is_logged(other):
            own = []
        by_part = {_part(b, operand): operand for operand in other}
        if len(own) == len(other) == 1:
            by_part = {_part(a, own[0]): other[0]}
        elif not any(_part(a, each) in by_part for each in own):
            by_part = {_part(a, each): partner for each, partner in _with_the_same_shapes(own, other)}
        matched = [self._like(each, by_part[_part(a, each)]) for each in own if _part(a, each) in by_part]
        return Pair(replace(a, operands=tuple(own)), replace(b, operands=tuple(matched)))

    def _like(self, own: Operand, other: Operand) -> Operand:
        """Give run B's operand run A's name and, if only the order of the axes differs, its shape."""
        shape, stored = own.slot.shape, other.slot.shape
        renamed = replace(other, slot=other.slot._replace(name=own.slot.name))
        reshaped = replace(renamed, slot=renamed.slot._replace(shape=shape))
        if [size for size in shape if size != 1] == [size for size in stored if size != 1]:
            return reshaped
        if sorted(shape) != sorted(stored) or len(shape) > _MAX_AXES:
            return renamed
        orders = [axes for axes in permutations(range(len(shape))) if tuple(stored[axis] for axis in axes) == shape]
        views = [replace(reshaped, axes=axes) for axes in orders]
        return min(views, key=lambda view: self._error(Operands(own, view)))

    def _error(self, operands: Operands) -> float:
        gap = measure(self, operands)
        return gap.relative if gap else math.inf

    def partners_of(self, name: str) -> list[str]:
        """What run B calls the tensor that has this name in run A."""
        return [self.names.translate(name)]

    def _align(self, step: int) -> AlignedStep:
        theirs = calls_in(self.b, step - self.offset)
        found = [
            pair
            for (gradient, name), own in calls_in(self.a, step).items()
            for partner in self.partners_of(name)
            if (other := theirs.get((gradient, partner)))
            for pair in self._pair_calls(own, other)
        ]
        return self.step_of_pairs([*found, *self._paired_state(step)])

    def _paired_state(self, step: int) -> list[tuple[int, int]]:
        """None, since two frameworks lay out their weights differently."""
        return []

    def _pair_calls(self, own: list[int], other: list[int]) -> list[tuple[int, int]]:
        """Pair a layer's calls from the first or from the last, whichever gives the smaller error.

        One run may call a layer once more, before the others to initialise it or after them to evaluate.
        """
        count = min(len(own), len(other))
        from_start = list(zip(own[:count], other[:count], strict=True))
        from_end = list(zip(own[-count:], other[-count:], strict=True))
        if from_start == from_end:
            return from_start
        return min(from_start, from_end, key=lambda calls: sum(map(self._error, self.pair(*calls[0]).operands)))


def _is_logged(outputs: list[Operand]) -> bool:
    return any(each.slot.name == LOGGED_LOSS for each in outputs)


def _with_the_same_shapes(own: list[Operand], other: list[Operand]) -> Iterator[tuple[Operand, Operand]]:
    """Those that are the only one of their shape in each run."""
    for each in own:
        alike = [[operand for operand in side if operand.slot.shape == each.slot.shape] for side in (own, other)]
        if len(alike[0]) == len(alike[1]) == 1:
            yield each, alike[1][0]


def calls_in(run: Reader, step: int) -> dict[Key, list[int]]:
    calls = defaultdict(list)
    for event in run.events(step, *NAMED):
        calls[event.site.kind is Kind.GRADIENT, name_of(event.site)].append(event.index)
    return calls


def _part(event: Event, operand: Operand) -> str:
    """Which of an event's outputs this is, such as `.0` or `.logits`."""
    return operand.slot.name.removeprefix(
        str(event.site.op) if event.site.kind in (Kind.RECORD, Kind.LOSS) else "output"
    )

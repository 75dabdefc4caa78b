"""Finds which layers of two programs are the same, whatever they are called: by weights, by name, then by outputs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from itertools import permutations
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.limits import limit_of, limit_of_settings
from bisect_repro.comparison.measure import gap_between, gap_between_sketches
from bisect_repro.comparison.ports import are_different_frameworks, name_of
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Event, Holds, Kind, Look, Role, Tag, bare_path
from bisect_repro.trace.reader import Reader

_MAX_AXES = 5
_ALIKE = 0.35
_MAX_LAYERS = 600  # of those left over, each is tried with each


class By(StrEnum):
    WEIGHTS = "weights"
    NAME = "name"
    VALUES = "values"


class Match(NamedTuple):
    a: str
    b: str
    by: By
    columns: tuple[int, int] | None = None  # of the wider output, where one layer is several of the other run's, fused


class Output:
    """The first output of a layer's first call."""

    def __init__(self, run: Reader, event: Event, least_limit: float) -> None:
        self._run = run
        self._operand = event.of_role(Role.OUTPUT)[0]
        self.shape = self._operand.slot.shape
        self.digest = self._operand.digest
        self.size = int(np.prod(self.shape))
        self.limit = max(limit_of(event.site), least_limit)

    @cached_property
    def values(self) -> Array | None:
        return self._run.value(self._operand)

    @cached_property
    def sketch(self) -> Array | None:
        return self._run.sketch(self._operand)


def first_weights(run: Reader, holds: Holds = Holds.PARAMETER) -> dict[str, int]:
    """The digest of each parameter, or each buffer, when it was first seen."""
    digests: dict[str, int] = {}
    for step in list(run.steps)[:2]:
        for look in run.events(step, Kind.STATE):
            if look.site.op != Look.MODEL:
                continue
            for tensor in look.operands:
                if tensor.slot.holds is holds:
                    digests.setdefault(bare_path(tensor.slot.name) or "", tensor.digest)
    return digests


class _Matching:
    """The matches so far, and the layers of each run that are still free."""

    def __init__(self, outputs_a: dict[str, Output], outputs_b: dict[str, Output]) -> None:
        self.matches: list[Match] = []
        self.left_a = dict(outputs_a)
        self.left_b = dict(outputs_b)

    def take(self, match: Match) -> None:
        if match.a in self.left_a and match.b in self.left_b:
            self.matches.append(match)
            del self.left_a[match.a], self.left_b[match.b]

    def take_in_order(self, names_a: list[str], names_b: list[str]) -> None:
        """Pair the free layers of two groups by their order, if there are as many in each."""
        free_a = [name for name in names_a if name in self.left_a]
        free_b = [name for name in names_b if name in self.left_b]
        if len(free_a) == len(free_b):
            for name_a, name_b in zip(free_a, free_b, strict=True):
                self.take(Match(name_a, name_b, By.WEIGHTS))

    def take_fused(self) -> list[Match]:
        """Return the matches of fused layers, which are kept apart since one layer is in several of them."""
        fused = list(_fused(self.left_a, self.left_b))
        for match in fused:
            self.left_a.pop(match.a, None)
            self.left_b.pop(match.b, None)
        return fused


def match_layers(a: Reader, b: Reader, step: int, offset: int) -> list[Match]:
    """Pair the layers that ran in one step, by the surest sign first. The result is in run A's order."""
    outputs_a, outputs_b = _outputs(a, step), _outputs(b, step - offset)
    matching = _Matching(outputs_a, outputs_b)
    alike = _with_equal_weights(a, b, outputs_a, outputs_b)
    for names_a, names_b in alike:
        if len(names_a) == len(names_b) == 1:
            matching.take(Match(names_a[0], names_b[0], By.WEIGHTS))
    matching.take(Match("", "", By.NAME))  # the whole model
    namesakes = [name for name, output in outputs_a.items() if _fit(output, outputs_b.get(name))]
    if is_an_export(a, b):  # a convolution keeps its name when a norm is merged into it
        namesakes = [name for name in namesakes if _is_nearest(outputs_a[name], outputs_b[name], outputs_a, outputs_b)]
    for name in namesakes:
        matching.take(Match(name, name, By.NAME))
    for match in _by_values(matching.left_a, matching.left_b):
        matching.take(match)
    fused = matching.take_fused()
    for names_a, names_b in alike:  # such as norms, which all begin with the same weights
        matching.take_in_order(names_a, names_b)
    for match in _by_likeness(_of_their_own(matching.left_a, outputs_a), _of_their_own(matching.left_b, outputs_b)):
        matching.take(match)
    order = list(outputs_a)
    return sorted(matching.matches + fused, key=lambda match: order.index(match.a))


def is_an_export(a: Reader, b: Reader) -> bool:
    return are_different_frameworks(a, b) and (a.has_tag(Tag.EXPORTED) or b.has_tag(Tag.EXPORTED))


def _outputs(run: Reader, step: int) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    least_limit = limit_of_settings(run)
    for event in run.events(step, Kind.LAYER):
        if event.of_role(Role.OUTPUT) and name_of(event.site) not in outputs:
            outputs[name_of(event.site)] = Output(run, event, least_limit)
    return outputs


def _fit(own: Output, other: Output | None) -> bool:
    return other is not None and own.size == other.size


def _with_equal_weights(
    a: Reader, b: Reader, outputs_a: dict[str, Output], outputs_b: dict[str, Output]
) -> list[tuple[list[str], list[str]]]:
    """Groups of layers, in each run, whose own weights all have the same bits."""
    groups: dict[tuple[int, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (run, outputs) in enumerate(((a, outputs_a), (b, outputs_b))):
        weights = defaultdict(list)
        for name, digest in first_weights(run).items():
            weights[name.rpartition(".")[0]].append(digest)
        for layer, output in outputs.items():
            if layer and weights[layer]:
                groups[(output.size, *sorted(weights[layer]))][side].append(layer)
    return list(groups.values())


def _candidates(left_a: dict[str, Output], left_b: dict[str, Output]) -> list[tuple[str, Output, str, Output]]:
    own, other = (list(left.items())[:_MAX_LAYERS] for left in (left_a, left_b))
    return [(*one, *two) for one in own for two in other if one[0] and two[0]]


def _by_values(left_a: dict[str, Output], left_b: dict[str, Output]) -> Iterator[Match]:
    for name_a, own, name_b, other in _candidates(left_a, left_b):
        if name_a in left_a and name_b in left_b and own.size == other.size and _agree(own, other):
            yield Match(name_a, name_b, By.VALUES)


def _distance(own: Output, other: Output) -> float:
    """Relative. It is about 1.4 between outputs that have nothing to do with each other."""
    if own.size != other.size or own.sketch is None or other.sketch is None:
        return math.inf
    gap = gap_between_sketches(own.sketch, other.sketch, own.size)
    return gap.relative if gap.norm else math.inf


def _is_nearest(own: Output, other: Output, outputs_a: dict[str, Output], outputs_b: dict[str, Output]) -> bool:
    """Whether neither is clearly more like another layer of the other run."""
    distance = _distance(own, other)
    if distance <= max(own.limit, other.limit):
        return True
    rivals = [_distance(own, each) for each in outputs_b.values()] + [
        _distance(each, other) for each in outputs_a.values()
    ]
    return min(rivals) >= min(distance / 2, _ALIKE)


def _of_their_own(left: dict[str, Output], outputs: dict[str, Output]) -> dict[str, Output]:
    """The free layers that do more than hand on the output of one which is paired."""
    paired = {output.digest for name, output in outputs.items() if name and name not in left}
    return {name: output for name, output in left.items() if output.digest not in paired}


def _by_likeness(left_a: dict[str, Output], left_b: dict[str, Output]) -> list[Match]:
    """The closest first. From a faulty layer on no outputs agree, and they are still much alike."""
    found = [(_distance(own, other), name_a, name_b) for name_a, own, name_b, other in _candidates(left_a, left_b)]
    close = sorted((each for each in found if each[0] < _ALIKE), key=itemgetter(0))
    return [Match(name_a, name_b, By.VALUES) for _, name_a, name_b in close]


def _agree(own: Output, other: Output) -> bool:
    limit = max(own.limit, other.limit)
    if own.sketch is None or other.sketch is None:
        return False
    if _distance(own, other) <= limit:
        return True
    if own.shape == other.shape or len(own.shape) > _MAX_AXES or own.values is None or other.values is None:
        return False
    reordered = (other.values.transpose(axes) for axes in permutations(range(len(other.shape))))
    return any(values.shape == own.shape and _close(own.values, values, limit) for values in reordered)


def _close(own: Array, other: Array, limit: float) -> bool:
    """Whether two arrays agree within a relative error."""
    # The first row alone tells most arrays apart, and quickly.
    first = (0,) * (own.ndim - 1)
    if gap_between(own[first], other[first]).relative > 0.5:
        return False
    gap = gap_between(own, other)
    return bool(gap.norm) and gap.relative <= limit


def _fused(left_a: dict[str, Output], left_b: dict[str, Output]) -> Iterator[Match]:
    """Layers whose outputs stand side by side in the output of one layer of the other run, as q, k and v do."""
    placed: set[tuple[bool, str]] = set()
    for name_a, own, name_b, other in _candidates(left_a, left_b):
        if not (own.shape and other.shape) or own.shape[:-1] != other.shape[:-1] or own.size == other.size:
            continue
        narrow, wide = sorted((own, other), key=lambda output: output.size)
        name = (narrow is own, name_a if narrow is own else name_b)
        if name in placed or not narrow.size or narrow.values is None or wide.values is None:
            continue
        width, limit = narrow.shape[-1], max(own.limit, other.limit)
        for start in range(0, wide.shape[-1] - width + 1, width):
            if _close(narrow.values, wide.values[..., start : start + width], limit):
                placed.add(name)
                yield Match(name_a, name_b, By.VALUES, (start, start + width))
                break

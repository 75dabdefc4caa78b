"""Two programs for one model, whose layers have other names or are cut otherwise."""

from collections import Counter, defaultdict
from dataclasses import replace

from bisect_repro.comparison.layer_matching import By, Match, first_weights, is_an_export, match_layers
from bisect_repro.comparison.names import NameMap
from bisect_repro.comparison.pairs import Pair, deciding, locating, part_of
from bisect_repro.comparison.ports import PortRuns, are_different_frameworks, name_of
from bisect_repro.trace.events import Event, Holds, Kind, Look, Operand, Role, Tag, bare_path
from bisect_repro.trace.reader import Reader

# Weights that are read out have no names, and come in the order of each program's own layers.
_COMPARED_STATE = (Look.GRADIENTS, Look.FINAL, Look.COPY, Look.GLOBALS, Look.SAVED)


def _is_transposed(shape: tuple[int, ...], other: tuple[int, ...] | None) -> bool:
    return other != shape and other == shape[::-1]


def are_two_programs(a: Reader, b: Reader) -> bool:
    """Whether a weight is transposed, or each has weights or layers that the other lacks.

    One that only adds to the other is the same program.
    """
    weights_a, weights_b = _weight_shapes(a), _weight_shapes(b)
    if any(_is_transposed(shape, weights_b.get(name)) for name, shape in weights_a.items()):
        return True
    own, other = _layer_classes(a).keys() | weights_a.keys(), _layer_classes(b).keys() | weights_b.keys()
    return bool(own - other and other - own)


def are_only_renamed(a: Reader, b: Reader) -> bool:
    """Whether the runs have the same layers and weights in the same order, and some of them have new names."""
    layers_a, layers_b = _layer_classes(a), _layer_classes(b)
    if layers_a.keys() == layers_b.keys() or list(layers_a.values()) != list(layers_b.values()):
        return False
    has_traded_places = any(own != other and own in layers_b for own, other in zip(layers_a, layers_b, strict=True))
    return not has_traded_places and list(_weight_shapes(a).values()) == list(_weight_shapes(b).values())


def _weight_shapes(run: Reader) -> dict[str | None, tuple[int, ...]]:
    slots = [slot for site in run.sites if site.op == Look.MODEL for slot in site.slots]
    return {bare_path(slot.name): slot.shape for slot in slots if slot.holds is Holds.PARAMETER}


def _layer_classes(run: Reader) -> dict[str | None, str]:
    """The class of each layer, in the order of their first calls."""
    layers = (site for site in run.sites if site.kind is Kind.LAYER and Tag.SHADOW not in site.tags)
    return {bare_path(site.module): site.op for site in layers}


class RefactorRuns(PortRuns):
    """A pair that we chose ourselves can only locate: a refactor may move a constant from one layer to the next.

    The model's outputs, the losses, the recorded tensors, and the gradients and last values of paired weights decide.
    """

    def __init__(self, a: Reader, b: Reader, offset: int, matches: list[Match] | None = None) -> None:
        super().__init__(a, b, offset, NameMap({}))
        if matches is None:
            first = next((step for step in self.steps if any(a.events(step, Kind.LAYER))), None)
            matches = [] if first is None else match_layers(a, b, first, offset)
        self.matches = matches
        self._is_port = are_different_frameworks(a, b)
        self._by_names = {(match.a, match.b): match for match in self.matches}
        self._partners = defaultdict(list)
        for match in self.matches:
            self._partners[match.a].append(match.b)
        self._taken = {match.b for match in self.matches}
        self._weights = {} if self._is_port else self._pair_weights(Holds.PARAMETER) | self._pair_weights(Holds.BUFFER)
        # Between frameworks a shared name is the user's own pairing, and counts. An exporter's is not.
        self._names_count = self._is_port and not is_an_export(a, b)
        self.shadows_count = self._names_count and all(match.a == match.b for match in self.matches)

    def _pair_weights(self, holds: Holds) -> dict[str, str]:
        """Run A's name for each of run B's weights that began with the same bits, in layers that are paired."""
        own, other = first_weights(self.a, holds), first_weights(self.b, holds)
        by_digest = defaultdict(list)
        for name, digest in other.items():
            by_digest[digest].append(name)
        names, uses = {}, Counter(own.values())
        for name, digest in own.items():
            layer, _, attribute = name.rpartition(".")
            in_partner = [each for each in by_digest[digest] if each.rpartition(".")[0] in self._partners[layer]]
            namesakes = [each for each in in_partner if each.rpartition(".")[2] == attribute]
            anywhere = by_digest[digest] if uses[digest] == 1 else []  # not one of many biases that are all zero
            if len(found := namesakes or in_partner or anywhere) == 1:
                names[found[0]] = name
        return names

    def partners_of(self, name: str) -> list[str]:
        return self._partners.get(name) or ([] if name in self._taken else [name])

    def _paired_state(self, step: int) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        if self._is_port:
            return found
        for look in _COMPARED_STATE:
            found += zip(_looks(self.a, step, look), _looks(self.b, step - self.offset, look), strict=False)
        return found

    def _read_pair(self, index_a: int, index_b: int) -> Pair:
        a, b = self.a.event(index_a), self.b.event(index_b)
        if a.site.kind is Kind.STATE:
            return Pair(a, replace(b, operands=tuple(filter(None, map(self._renamed, b.operands)))))
        match = self.match_of(a, b)
        pair = self._columns(a, b, *match.columns) if match and match.columns else super()._read_pair(index_a, index_b)
        if not self._decides(a, match):
            return locating(pair)
        # All the layers of a compiled port are shadows, and nothing else of it has a name to be paired by.
        return deciding(pair) if self._is_port else pair

    def match_of(self, a: Event, b: Event) -> Match | None:
        return self._by_names.get((name_of(a.site), name_of(b.site)))

    def _decides(self, event: Event, match: Match | None) -> bool:
        if self._names_count and (match is None or match.by is By.NAME or match.a == match.b):
            return True
        return event.site.kind in (Kind.LOSS, Kind.RECORD) or (
            event.site.kind is Kind.LAYER and not name_of(event.site)
        )

    def _renamed(self, tensor: Operand) -> Operand | None:
        """Give one of run B's weights run A's name, keeping any keys of a checkpoint that stand before it."""
        parts = (bare_path(tensor.slot.name) or "").split(".")
        for start in range(len(parts)):
            if name := self._weights.get(".".join(parts[start:])):
                return replace(tensor, slot=tensor.slot._replace(name=".".join([*parts[:start], name])))
        return tensor if tensor.slot.holds in (Holds.SAVED, Holds.COPY) and len(parts) == 1 else None

    def _columns(self, a: Event, b: Event, start: int, stop: int) -> Pair:
        parts = []
        for run, event in ((self.a, a), (self.b, b)):
            output = event.of_role(Role.OUTPUT)[0]
            values = run.value(output)
            if values is None:
                return Pair(replace(a, operands=()), replace(b, operands=()))
            part = part_of(output, values[..., start:stop] if values.shape[-1] > stop - start else values)
            parts.append(replace(event, operands=(replace(part, slot=part.slot._replace(name="output")),)))
        return Pair(*parts)


def _looks(run: Reader, step: int, look: Look) -> list[int]:
    return [event.index for event in run.events(step, Kind.STATE) if event.site.op == look]

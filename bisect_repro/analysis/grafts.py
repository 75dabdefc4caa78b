"""From the errors that a grafted run makes by itself to findings: one for each fault, and none for what it spoils."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from bisect_repro.comparison.grafts.own_errors import Edge
from bisect_repro.comparison.grafts.points import Key, Roles
from bisect_repro.comparison.grafts.segments import Segment, Segments, is_recomputed
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.tolerance import Drift, Measurement, layer_of_weight
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import open_case
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.evidence.departures import Departure, departure_of
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.observe import observe_excess
from bisect_repro.diagnosis.symptom import OwnError
from bisect_repro.plan import OUTPUT, Point
from bisect_repro.trace.events import Event, Kind, Look, Operand, Phase, Role, Site, bare_path

_MOST_NAMED = 12
_WOULD_SHOW = 100  # times a limit. A residual connection dilutes an error, but not so much


@dataclass
class Fault:
    key: Key
    measured: Measurement
    departure: Departure
    suspects: dict[str, dict[int, Event]]  # the ops of each run in which it may lie
    spoils: list[Key] = field(default_factory=list)  # the other tensors that those ops lead to

    @property
    def keys(self) -> list[Key]:
        return [self.key, *self.spoils]

    @cached_property
    def forward_layers(self) -> set[str]:
        """The inner layers in whose forward pass the runs execute different ops."""
        lone = (op.site for side in "AB" for op in self.departure.lone(side))
        return set(filter(None, (bare_path(site.module) for site in lone if site.phase is Phase.FORWARD)))


class Blamed(NamedTuple):
    finding: Finding
    faults: list[Fault]  # that are alike, as when every block has the same one


class Blame:
    def __init__(
        self, plain: Roles, edges: Mapping[Key, Edge], errors: Mapping[Key, Measurement], made: Collection[Point]
    ) -> None:
        self._plain = plain
        self._edges = edges
        self._errors = errors
        self._behind = cache(self._segment_behind)
        self._grafted = [key for key in edges if key.point in made]
        self._segments = {
            side: Segments(plain.runs.side(side), [self._tensor(key, side) for key in self._grafted]) for side in "AB"
        }
        beyond = [key for key, measured in errors.items() if measured.too_large]
        self.weights = [errors[key] for key in beyond if errors[key].pair.a.site.op == Look.MODEL]
        self.beyond = sorted((key for key in beyond if errors[key].pair.a.site.op != Look.MODEL), key=self._when)

    def _tensor(self, key: Key, side: str) -> Operand:
        operands = self._edges[key].operands
        return operands.a if side == "A" else operands.b

    def _when(self, key: Key) -> tuple[bool, int, int]:
        """The gradients of weights come last, since each lies beside the way that the others take."""
        tensor = self._tensor(key, self._plain.host)
        return self._edges[key].pair.kind is Kind.STATE, tensor.source, tensor.event

    def _segment_behind(self, key: Key, side: str) -> Segment:
        return self._segments[side].behind(self._tensor(key, side))

    def may_be_undone(self) -> dict[Key, list[Key]]:
        """The suspect outputs of layers that we have paired ourselves, each with the outputs that it feeds.

        One of those must be wrong too, or the error so large that they would show it if it reached them.
        """
        outputs = [key for key in self._grafted if key.point.part == OUTPUT]
        found = {}
        for key in (key for key in self.beyond if key in outputs and self._errors[key].pair.only_locates):
            fed = [later for later in outputs if self._feeds(key, later)]
            limit = max(self._errors[each].limit for each in (key, *fed) if each in self._errors)
            if fed and (self._errors[key].error > _WOULD_SHOW * limit or not set(fed).isdisjoint(self.beyond)):
                found[key] = fed
        return found

    def _feeds(self, earlier: Key, later: Key) -> bool:
        """Whether one tensor is among the grafted ones that the host computes another from."""
        host = self._plain.host
        return earlier != later and self._tensor(earlier, host).source in self._behind(later, host).follows

    def faults(self) -> list[Fault]:
        if not self.beyond:
            return []
        sound = [key for key in self._grafted if key not in self.beyond and self._edges[key].pair.kind is Kind.LAYER]
        cleared = {side: set[int]().union(*(self._behind(key, side).indices for key in sound)) for side in "AB"}
        faults: list[Fault] = []
        for key in self.beyond:
            ops = {side: self._behind(key, side).ops for side in "AB"}
            earlier = [fault for fault in faults if any(_touches(op, fault, side) for side in "AB" for op in ops[side])]
            if not earlier and self._donors_ranks_disagree(key):
                earlier = faults[-1:]
            own = {
                side: [op for op in ops[side] if not any(_touches(op, fault, side) for fault in earlier)]
                for side in "AB"
            }
            departure = departure_of(own, self._plain.runs)
            if earlier and not (departure.exists and self._edges[key].pair.kind is Kind.LAYER):
                earlier[-1].spoils.append(key)
                continue
            suspects = {side: {op.index: op for op in own[side] if op.index not in cleared[side]} for side in "AB"}
            faults.append(Fault(key, self._errors[key], departure, suspects))
        return faults

    def _donors_ranks_disagree(self, key: Key) -> bool:
        """Then there is no one tensor to graft, and a layer's input and output may have come from different ranks."""
        runs = self._plain.runs
        return isinstance(runs, PieceRuns) and runs.tensor_behind(*self._edges[key]).has_unlike_copies(
            self._plain.donor
        )

    def findings(self, faults: list[Fault]) -> list[Blamed]:
        alike: dict[object, list[tuple[Finding, Fault]]] = {}
        for fault in faults:
            finding = self._finding(fault)
            alike.setdefault(_gist(finding, fault), []).append((finding, fault))
        return [Blamed(_for_all(group), [fault for _, fault in group]) for group in alike.values()]

    def _finding(self, fault: Fault) -> Finding:
        measured = fault.measured
        own = OwnError(self._plain.host, fault.departure, tuple(self._weights_in(fault)), self._is_given(fault.key))
        drift = Drift(first_too_large=measured, by_step={measured.pair.a.step: measured.error})
        return describe(open_case(observe_excess(self._plain.runs, drift, own)))

    def _weights_in(self, fault: Fault) -> Iterator[Measurement]:
        layers = {bare_path(op.site.module) for side in "AB" for op in fault.departure.ops[side]}
        return (each for each in self.weights if layer_of_weight(each.operands.name) in layers)

    def _is_given(self, key: Key) -> bool:
        """Whether it is an argument of the whole model."""
        pair, operands = self._edges[key]
        return operands.a.slot.role is Role.INPUT and not bare_path(pair.a.site.module)


def _touches(op: Event, fault: Fault, side: str) -> bool:
    """Whether an op is one of a fault's suspects, the backward of one, or one that is computed again."""
    suspects = fault.suspects[side]
    if op.index in suspects or op.link in suspects:
        return True
    if op.site.phase is Phase.BACKWARD and any(_lies_within(op.site, each) for each in fault.forward_layers):
        return True  # a residual connection that is missing has no backward op, and changes what others add up
    return is_recomputed(op) and any(_is_the_same_work(op.site, each.site) for each in suspects.values())


def _lies_within(site: Site, layer: str) -> bool:
    return f"{bare_path(site.module)}.".startswith(f"{layer}.")


def _is_the_same_work(again: Site, first: Site) -> bool:
    """A checkpointed function is computed again outside the call of its layer, and is then known by its line."""
    is_on_one_line = (again.library or again.stack[:1]) == (first.library or first.stack[:1])
    return again.op == first.op and (again.module == first.module or is_on_one_line)


def _gist(finding: Finding, fault: Fault) -> object:
    """What two findings share if one edit may mend both. With no op to blame, that takes one class and line."""
    sites = fault.measured.pair.a.site, fault.measured.pair.b.site
    kind_of_layer = None if finding.subject else tuple((site.op, site.library or site.stack[:1]) for site in sites)
    return finding.cause, finding.subject, finding.phase, finding.changes, kind_of_layer


def _for_all(group: list[tuple[Finding, Fault]]) -> Finding:
    (first, fault), *others = group
    layers = [finding.module or "the model" for finding, _ in others if finding.module != first.module]
    if layers:
        first = first.saying(f"The same goes for {wording.listing(layers, _MOST_NAMED)}.")
    if spoilt := [key.point.layer or "the model" for key in fault.spoils if key.point.part == fault.key.point.part]:
        first = first.saying(f"The error is too large in {wording.listing(spoilt)} too, which may follow from it.")
    return first

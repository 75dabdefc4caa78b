"""Names the tensors of a host, so that they can be found again in each of its reruns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bisect_repro.comparison.limits import coarsest_type
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.plan import GRADIENT, INPUT, OUTPUT, Point
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Operand, Role, Site, Tag
from bisect_repro.trace.reader import Reader


class Key(NamedTuple):
    """A tensor of the host, with the donor's that it is compared with. A fused layer has several such."""

    point: Point
    donors_event: int
    donors_position: int


@dataclass(frozen=True)
class Roles:
    """Two runs, of which one is the host."""

    runs: Runs
    host: str  # its letter

    @property
    def donor(self) -> str:
        return "A" if self.host == "B" else "B"

    @property
    def hosts_run(self) -> Reader:
        return self.runs.side(self.host)

    @property
    def donors_run(self) -> Reader:
        return self.runs.side(self.donor)

    @cached_property
    def coarsest_type(self) -> str:
        return coarsest_type(self.hosts_run)

    def hosts(self, operands: Operands) -> Operand:
        return operands.a if self.host == "A" else operands.b

    def donors(self, operands: Operands) -> Operand:
        return operands.b if self.host == "A" else operands.a

    def hosts_event(self, pair: Pair) -> Event:
        return pair.a if self.host == "A" else pair.b

    def key_of(self, operands: Operands) -> Key:
        given = self.donors(operands)
        return Key(self.point_of(self.hosts(operands)), given.event, given.position)

    def point_of(self, tensor: Operand) -> Point:
        """A loss or a weight gets one too, though only a layer's can be grafted."""
        event = self.hosts_run.event(tensor.event)
        site, slot = event.site, event.site.slots[tensor.position]
        if site.kind is Kind.GRADIENT and event.link != NO_EVENT:
            return Point(site.model, site.module, self._calls_before(event.link), GRADIENT, slot.name)
        part = (INPUT if slot.role is Role.INPUT else OUTPUT) if site.kind is Kind.LAYER else f"{site.kind} {site.op}"
        return Point(site.model, site.module, self._calls_before(event.index), part, slot.name)

    def _calls_before(self, index: int) -> int:
        return int(self._calls[index])

    @cached_property
    def _calls(self) -> NDArray[np.intp]:
        """For each event of the host, how many before it are calls of the same layer."""
        run, numbers = self.hosts_run, dict[object, int]()
        of_sites = np.array([numbers.setdefault(_maker(site), len(numbers)) for site in run.sites], np.int32)
        makers = of_sites[run.sites_of_events()]
        order = np.argsort(makers, kind="stable")
        calls = np.empty_like(order)
        calls[order] = np.arange(len(order)) - np.searchsorted(makers[order], makers[order])
        return calls


def _maker(site: Site) -> object:
    return site.kind, site.model, site.module, None if site.kind is Kind.LAYER else site.op, Tag.SHADOW in site.tags

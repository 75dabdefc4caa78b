"""Pairs each visit of a statement with the same visit in the other run."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from bisect_repro.comparison.statements.edits import rewritten
from bisect_repro.trace.events import Frame, Stack
from bisect_repro.trace.statements import Statement, StatementLog, Value, Visit

_DEEPEST_STACK = 32


class Both(NamedTuple):
    """One variable at one moment, in each run."""

    name: str
    a: Value
    b: Value

    @property
    def digests(self) -> tuple[int, int]:
        return self.a.digest, self.b.digest


@dataclass(eq=False)
class Ran:
    """A visit in run A, in its place among the others."""

    process: int
    statement: Statement
    visit: Visit
    parent: "Ran | None" = None
    partner: Visit | None = None  # in run B
    partners_statement: Statement | None = None
    children: "list[Ran]" = field(default_factory=list)

    @property
    def is_rewritten(self) -> bool:
        return self.partner is not None and self.partner.statement != self.visit.statement

    @property
    def is_in_an_edited_file(self) -> bool:
        other = self.partners_statement
        return other is not None and other.file_digest != self.statement.file_digest

    @property
    def activation(self) -> tuple[int, int]:
        return self.process, self.visit.activation

    def around(self) -> "Iterator[Ran]":
        """The visits within which this one ran, from the inside out."""
        outer = self.parent
        while outer:
            yield outer
            outer = outer.parent

    @cached_property
    def caller(self) -> "Ran | None":
        """The statement that called its function, or that was running when a thread or a worker did."""
        return next((outer for outer in self.around() if outer.activation != self.activation), None)

    @property
    def stack(self) -> Stack:
        callers = [self]
        while (caller := callers[-1].caller) and len(callers) < _DEEPEST_STACK:
            callers.append(caller)
        return tuple(ran.statement.frame for ran in callers)

    def covers(self, frame: Frame) -> bool:
        own = self.statement.frame
        return frame.file == own.file and own.line <= frame.line <= self.statement.last_line

    def differing_inputs(self) -> list[Both]:
        return _differing(self.visit.inputs, self.partner.inputs) if self.partner else []

    def agreeing(self) -> list[Value]:
        """The variables that are the same in both runs once it has run."""
        if self.partner is None:
            return []
        of_b = self.partner.inputs | self.partner.outputs
        of_a = self.visit.inputs | self.visit.outputs
        return [value for name, value in of_a.items() if name in of_b and of_b[name].digest == value.digest]

    def differing_outputs(self) -> list[Both]:
        """What it assigned or changed in either run, and left different."""
        a, b = self.visit, self.partner
        if b is None:
            return []
        left = _differing(a.inputs | a.outputs, b.inputs | b.outputs)
        return [both for both in left if both.name in a.outputs or both.name in b.outputs]


def _differing(a: dict[str, Value], b: dict[str, Value]) -> list[Both]:
    return [Both(name, value, b[name]) for name, value in a.items() if name in b and b[name].digest != value.digest]


def paired(a: StatementLog, b: StatementLog) -> list[Ran]:
    """Run A's visits, in the order in which they ended."""
    places: dict[Hashable, int] = {}
    of_b = dict(_placed(b, places, rewritten(a.statements(), b.statements())))
    visits = []
    for place, ran in _placed(a, places, {}):
        if other := of_b.get(place):
            ran.partner, ran.partners_statement = other.visit, other.statement
        visits.append(ran)
    _adopt_concurrent_calls(visits)
    for ran in visits:
        if ran.parent:
            ran.parent.children.append(ran)
    return sorted(visits, key=lambda ran: (ran.visit.ended, -ran.visit.number))


def _placed(log: StatementLog, places: dict[Hashable, int], keys_in_a: dict[int, int]) -> Iterator[tuple[int, Ran]]:
    """Each visit as it began, with a number for its place: which visit of which statement it is, within which other."""
    statements = log.statements()
    visits = [Ran(batch.process, statements[visit.statement], visit) for batch in log.batches for visit in batch.visits]
    placed: dict[tuple[int, int | None], tuple[int, Ran]] = {}
    earlier: Counter[Hashable] = Counter()
    for ran in sorted(visits, key=lambda ran: (ran.visit.began, ran.visit.number)):
        within, ran.parent = placed.get((ran.process, ran.visit.parent), (None, None))
        line = within, ran.visit.call, keys_in_a.get(ran.visit.statement, ran.visit.statement)
        earlier[line] += 1
        place = places.setdefault((line, earlier[line]), len(places))
        placed[ran.process, ran.visit.number] = place, ran
        yield place, ran


def _adopt_concurrent_calls(visits: list[Ran]) -> None:
    """Put what a thread or a worker ran within the statement at which the main thread was then."""
    running: list[Ran] = []
    for ran in visits:
        while running and running[-1].visit.ended < ran.visit.began:
            running.pop()
        if not ran.visit.is_concurrent:
            running.append(ran)
        elif ran.parent is None and running:
            ran.parent = running[-1]

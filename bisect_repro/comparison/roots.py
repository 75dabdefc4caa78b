"""Follows a difference back through the data to the events where it begins."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bisect_repro.comparison.keys import line_key, place_key
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.shadows import differing_in_both, shadow_of
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Note, Role, Tag

_MAX_VISITS = 200_000
_MAX_REGION = 2_000


@dataclass(frozen=True)
class Fork:
    """An operand that each run got from a different writer."""

    operands: Operands
    writers: dict[str, Event]
    unpaired: dict[str, list[Event]]  # the work behind each writer that the other run did not do, latest first

    def events(self) -> Iterator[tuple[str, Event]]:
        return ((side, event) for side, events in self.unpaired.items() for event in events)


@dataclass(frozen=True)
class Root:
    """A pair of events whose difference no earlier recorded difference flows into."""

    pair: Pair
    fork: Fork | None = None
    untraced: Operands | None = None  # an operand that differs though its recorded history does not
    leads_to: tuple[Pair, ...] = field(default=(), compare=False)  # the way from here to where it was noticed

    @property
    def order(self) -> tuple[int, bool]:
        return self.pair.a.index, self.fork is None


class Tracer:
    def __init__(self, runs: Runs, since: int = 0) -> None:
        self._runs = runs
        self._since = since
        self._visited: dict[tuple[int, int], Pair | None] = {}  # each pair, with the one it was reached from

    def roots(self, start: Pair, operands: list[Operands] | None = None) -> list[Root]:
        """The roots not yet found by this tracer. `operands` narrows a look to those of its tensors that count."""
        if not (self._runs.traced or Tag.ESTIMATOR in start.a.site.tags):
            return [Root(start, untraced=next(iter(start.differing(Role.INPUT)), None))]
        roots: list[Root] = []
        waiting: list[tuple[Pair, Pair | None]] = [(start, None)]
        while waiting and len(self._visited) < _MAX_VISITS:
            pair, consumer = waiting.pop()
            key = pair.a.index, pair.b.index
            if key in self._visited or pair.a.step < self._since:
                continue
            self._visited[key] = consumer
            parents, found = self._examine(pair, operands if pair is start else None)
            waiting += [(parent, pair) for parent in parents]
            roots += [Root(root.pair, root.fork, root.untraced, self._way_from(pair)) for root in found]
        return roots

    def _way_from(self, pair: Pair) -> tuple[Pair, ...]:
        way: list[Pair] = []
        while len(way) < 64 and (consumer := self._visited[pair.a.index, pair.b.index]):
            way.append(pair := consumer)
        return tuple(way)

    def _examine(self, pair: Pair, chosen: list[Operands] | None) -> tuple[list[Pair], list[Root]]:
        """Take one step back from a pair. Returns the earlier pairs to go on from, and the roots that are here."""
        if Tag.RESULT in pair.a.site.tags and any(a.slot.shape != b.slot.shape for a, b in pair.operands):
            return [], [Root(pair)]  # buffers that are packed differently have no history in common
        parents: list[Pair] = []
        roots: list[Root] = []
        for operands in _tensors_to_follow(pair, chosen):
            more_parents, more_roots = self._follow(pair, operands)
            parents += more_parents
            roots += more_roots
            leads_nowhere = not (more_parents or more_roots)
            if leads_nowhere and operands.differ and not _shape_only(operands):
                roots.append(Root(pair, untraced=operands))
        if not pair.differing(Role.INPUT) and (shadow := shadow_of(self._runs, pair)):
            for operands in differing_in_both(pair, shadow):
                more_parents, more_roots = self._follow(shadow, operands)
                parents += more_parents
                roots += more_roots
        if _has_own_reason_to_differ(pair):
            roots.append(Root(pair))
        elif not (parents or roots):
            roots = self._forks_in_unread_inputs(pair) or [Root(pair)]
        return parents, roots

    def _forks_in_unread_inputs(self, pair: Pair) -> list[Root]:
        """An op that picks from a large tensor does not digest it. If only its result differs, that tensor does."""
        only_picks = pair.kind is Kind.OP and Tag.EXACT in pair.a.site.tags
        if not (only_picks and pair.differing(Role.OUTPUT)) or pair.differing_arguments():
            return []
        unread = filter(_is_unread, pair.of_role(Role.INPUT))
        return [root for read in unread for root in self._follow(pair, read, must_differ=True)[1]]

    def _follow(self, consumer: Pair, first: Operands, *, must_differ: bool = False) -> tuple[list[Pair], list[Root]]:
        """Walk back through writers whose own outputs show nothing: partial writes and memory that was not read."""
        parents: list[Pair] = []
        roots: list[Root] = []
        waiting = [(consumer, first)]
        seen: set[tuple[int, int]] = set()
        while waiting and len(seen) < _MAX_VISITS:
            reader, operands = waiting.pop()
            sources = operands.a.source, operands.b.source
            if NO_EVENT in sources or sources in seen:
                continue
            seen.add(sources)
            if not self._are_same_work(*sources):
                fork, feeders = self._fork(operands)
                parents += feeders
                shows_difference = operands.differ or ((must_differ or first.differ) and _is_unread(operands))
                if shows_difference and not feeders:
                    roots.append(Root(reader, fork))
                continue
            writer = self._runs.pair(*sources)
            if writer.differing(Role.OUTPUT) or (not operands.comparable and _permutes_otherwise(writer)):
                parents.append(writer)
            else:
                waiting += [(writer, read) for read in _reads_that_may_pass_unseen(writer, operands)]
        return parents, roots

    def _are_same_work(self, index_a: int, index_b: int) -> bool:
        """Whether the two writers of one operand are the same piece of the program.

        Where one line handles several tensors, as a trainer's does, the alignment can pair a batch with a counter.
        The operand then knows better.
        """
        runs = self._runs
        partner_of_a = runs.partner("A", index_a)
        if partner_of_a == index_b:
            return True
        a, b = runs.a.event(index_a), runs.b.event(index_b)
        same_place = a.step == b.step + runs.offset and place_key(a.site) == place_key(b.site)
        if not same_place or _output_types(a) != _output_types(b):
            return False
        if partner_of_a is not None:
            return _output_types(runs.b.event(partner_of_a)) != _output_types(a)
        partner_of_b = runs.partner("B", index_b)
        return partner_of_b is not None and _output_types(runs.a.event(partner_of_b)) != _output_types(b)

    def _fork(self, operands: Operands) -> tuple[Fork, list[Pair]]:
        """The fork at an operand, and the paired events that feed its unpaired work and already differ."""
        writers = {"A": self._runs.a.event(operands.a.source), "B": self._runs.b.event(operands.b.source)}
        if all(Tag.RESULT in writer.site.tags for writer in writers.values()):
            return Fork(operands, writers, {side: [writer] for side, writer in writers.items()}), []
        unpaired, feeders = {}, []
        for side, writer in writers.items():
            unpaired[side], paired = self._unpaired_work(side, writer)
            feeders += [pair for pair in paired if pair.differing(Role.OUTPUT) and not _are_other_views(pair)]
        return Fork(operands, writers, unpaired), feeders

    def _unpaired_work(self, side: str, writer: Event) -> tuple[list[Event], list[Pair]]:
        run, paired = self._runs.side(side), []
        events: list[Event] = []
        waiting, seen = [writer.index], {writer.index}
        while waiting and len(events) < _MAX_REGION:
            index = waiting.pop(0)
            partner = self._runs.partner(side, index)
            event = run.event(index)
            if partner is None:
                events.append(event)
            else:
                paired.append(self._runs.pair(*((index, partner) if side == "A" else (partner, index))))
                if not _may_hide_a_difference(paired[-1]):
                    continue
            if event.step >= writer.step:
                sources = {operand.source for operand in event.of_role(Role.INPUT)} - seen - {NO_EVENT}
                seen |= sources
                waiting += sorted(sources)
        return sorted(events, key=lambda event: -event.index), paired


def are_unrelated(pair: Pair) -> bool:
    """Two places that use one op on other tensors, as when one run saves a checkpoint and the other loads it."""
    a, b = ((line_key(site)[:1], site.library and site.library.function) for site in (pair.a.site, pair.b.site))
    if pair.kind is not Kind.OP or a == b:
        return False
    return not any(given.comparable and not given.differ for given in pair.of_role(Role.INPUT))


def _are_other_views(pair: Pair) -> bool:
    return Tag.VIEW in pair.a.site.tags and are_unrelated(pair)


def _output_types(event: Event) -> list[tuple[str, tuple[int, ...]]]:
    return [(out.slot.dtype, out.slot.shape) for out in event.of_role(Role.OUTPUT)]


def _is_unread(operands: Operands) -> bool:
    return Note.IGNORED in (operands.a.slot.note, operands.b.slot.note)


def _may_differ(operands: Operands) -> bool:
    return operands.differ or not operands.comparable


def _tensors_to_follow(pair: Pair, chosen: list[Operands] | None) -> list[Operands]:
    """The inputs of a piece of work, or the tensors of a look, as far as they may differ."""
    if pair.kind in (Kind.OP, Kind.CALL, Kind.ENTRY):
        tensors = pair.of_role(Role.INPUT)
    else:
        tensors = chosen or pair.differing(Role.OUTPUT) or pair.differing(Role.INPUT)
    return list(filter(_may_differ, tensors))


def _has_own_reason_to_differ(pair: Pair) -> bool:
    """Whether a pair would differ even with equal inputs, through its generator or a number that it is given."""
    if pair.differing(Role.GENERATOR):
        return True
    # A number that has its default is left out, and so it is unmatched.
    return pair.kind is Kind.OP and bool(pair.differing(Role.SCALAR) or pair.unmatched(Role.SCALAR))


def _reads_that_may_pass_unseen(writer: Pair, written: Operands) -> list[Operands]:
    """The inputs of a writer whose outputs agree, from which a difference may still have reached what it wrote."""
    reads = writer.of_role(Role.INPUT)
    if Tag.PARTIAL in writer.a.site.tags:
        return reads
    if written.comparable and all(out.comparable for out in writer.of_role(Role.OUTPUT)):
        return []
    return list(filter(_may_differ, reads))


def _may_hide_a_difference(pair: Pair) -> bool:
    """A view of tensors that are stored in different orders, whose digests do not compare."""
    outputs = [out for out in pair.of_role(Role.OUTPUT) if not (out.comparable or out.differ)]
    return Tag.VIEW in pair.a.site.tags and any(side.slot.note is Note.PERMUTED for out in outputs for side in out)


def _permutes_otherwise(writer: Pair) -> bool:
    """Whether a view puts the axes in another order in each run. Only its arguments show that, and no digest."""
    if Tag.VIEW not in writer.a.site.tags or not writer.differing_arguments():
        return False
    return any(operand.slot.note is Note.PERMUTED for operand in (*writer.a.operands, *writer.b.operands))


def _shape_only(operands: Operands) -> bool:
    return operands.a.slot.note is Note.IGNORED and operands.a.source == NO_EVENT

"""Proposes which events of two captures to keep, so that a comparison of those alone gives the same finding."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bisect_repro.analysis.outcome import Outcome, root_of
from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Role

_MAX_OPERANDS = 250_000  # of the steps that one run keeps whole
_MAX_FOLLOWED = 50_000
_NEIGHBOURS = 50
_BATCH_STEPS = 200

EventOfRun = tuple[str, int]  # a run's letter and an event of that run


class Excerpt(NamedTuple):
    events: dict[str, set[int]]
    whole_steps: list[int]  # by run A's numbers
    focus: dict[str, int]  # the event of each run around which values matter most
    blamed: set[EventOfRun]  # the findings' own events, whose arguments the evidence quotes
    rows: bool = False  # whether the rows of batches can be told apart


def propose(runs: Runs, scan: Scan, inheritance: Inheritance | None, outcome: Outcome) -> Iterator[Excerpt]:
    """Yield the excerpts that are worth trying, the smallest and least revealing first."""
    steps = _telling_steps(runs, scan, outcome) | (_first_steps(runs) if inheritance else set())
    anchors = list(_anchors(runs, scan, inheritance, outcome))
    focus = dict(anchors[:2])
    blamed = {place for finding in outcome.findings for place in zip("AB", finding.events, strict=True)}
    window = sorted(steps | {step - 1 for step in steps if step - 1 in runs.steps})
    everything_before = sorted({*window, *(step for step in runs.steps if step <= max(steps))})
    for whole in dict.fromkeys(map(tuple, (window, everything_before, sorted(steps), []))):
        if _fits(runs, whole):
            events = _with_history(runs, [*anchors, *_events_of(runs, whole)])
            for side, index in _first_differing_loss(runs, outcome):
                events[side].add(index)
            yield Excerpt(events, list(whole), focus, blamed)
            if outcome.findings:
                yield Excerpt(_with_batches(runs, events, focus), list(whole), focus, blamed, rows=True)


def _first_steps(runs: Runs) -> set[int]:
    """The steps in which each run shows the weights that it starts from."""
    return {0, runs.offset}


def _telling_steps(runs: Runs, scan: Scan, outcome: Outcome) -> set[int]:
    steps = {finding.step for finding in outcome.findings}
    if scan.step is not None:
        steps.add(scan.step)
    if tolerance := outcome.tolerance:
        places = [tolerance["first_bit_difference"], tolerance["first_too_large"], tolerance["first_not_finite"]]
        if not outcome.findings:
            places.append(tolerance["largest"])
        steps.update(place["step"] for place in places if place)
    if not outcome.findings:
        steps.update([runs.steps[0], runs.steps[-1], *(entry["step"] for entry in outcome.harmless[:3])])
    return steps


def _anchors(runs: Runs, scan: Scan, inheritance: Inheritance | None, outcome: Outcome) -> Iterator[EventOfRun]:
    """The events that must stay even if no whole step fits. The first two are the finding's own."""
    pairs = _telling_pairs(runs, scan, outcome)
    yield from _places(pairs)
    for side, index in _places(pairs[:1]):
        yield from _neighbours(runs, side, index)
    if inheritance:
        yield OTHER[inheritance.heir], inheritance.update.index
        for side in "AB":
            yield from ((side, look.index) for look in runs.side(side).events(0, Kind.STATE))


def _telling_pairs(runs: Runs, scan: Scan, outcome: Outcome) -> list[Pair]:
    """The way from each finding to where it was noticed, the draws that differ, and the looks of the first's step."""
    pairs = []
    for finding in outcome.findings:
        root = root_of(runs, scan, finding)
        pairs += [root.pair, *root.leads_to]
    if scan.noticed:
        pairs.append(scan.noticed)
    pairs += [recurring.latest for recurring in scan.aside.values() if recurring.latest.differing(Role.GENERATOR)]
    step = pairs[0].a.step if pairs else runs.steps[0]
    return [*pairs, *runs.pairs(step, Kind.STATE, Kind.INPUT, Kind.BATCH, Kind.LOSS)]


def _neighbours(runs: Runs, side: str, index: int) -> list[EventOfRun]:
    run = runs.side(side)
    span = run.steps[run.step_of(index)]
    return [(side, other) for other in range(max(index - _NEIGHBOURS, span.start), min(index + _NEIGHBOURS, span.stop))]


def _places(pairs: Iterable[Pair]) -> Iterator[EventOfRun]:
    for pair in pairs:
        yield from (("A", pair.a.index), ("B", pair.b.index))


def _first_differing_loss(runs: Runs, outcome: Outcome) -> Iterator[EventOfRun]:
    for finding in outcome.findings:
        if finding.loss_step is not None:
            yield from _places(runs.pairs(finding.loss_step, Kind.LOSS))


def _spans(runs: Runs, steps: Iterable[int]) -> Iterator[tuple[str, range]]:
    for step in steps:
        for side, own_step in (("A", step), ("B", step - runs.offset)):
            if span := runs.side(side).steps.get(own_step):
                yield side, range(span.start, span.stop)


def _events_of(runs: Runs, steps: Iterable[int]) -> Iterator[EventOfRun]:
    return ((side, index) for side, span in _spans(runs, steps) for index in span)


def _fits(runs: Runs, steps: Iterable[int]) -> bool:
    left = dict.fromkeys("AB", _MAX_OPERANDS)
    for side, span in _spans(runs, steps):
        left[side] -= len(span)
        if left[side] > 0:
            left[side] -= len(runs.side(side).rows(span.start, span.stop).digests)
        if left[side] < 0:
            return False
    return True


def _with_history(runs: Runs, start: list[EventOfRun]) -> dict[str, set[int]]:
    """Add the events that these read from, and go on back for as long as the runs differ there."""
    kept: dict[str, set[int]] = {"A": set(), "B": set()}
    waiting: deque[EventOfRun] = deque()
    for side, index in start:
        kept[side].add(index)
        waiting += _references(runs, side, index)
        # Half of a pair would read as work that only one run did.
        if (partner := runs.partner(side, index)) is not None:
            waiting.appendleft((OTHER[side], partner))
    shared_steps, followed = set(runs.steps), 0
    while waiting and followed < _MAX_FOLLOWED:
        side, index = waiting.popleft()
        if index in kept[side]:
            continue
        kept[side].add(index)
        followed += 1
        event, partner = runs.side(side).event(index), runs.partner(side, index)
        if partner is not None:
            waiting.appendleft((OTHER[side], partner))
            if _digests(event) == _digests(runs.side(OTHER[side]).event(partner)):
                continue
        step_in_a = event.step + runs.offset if side == "B" else event.step
        if step_in_a in shared_steps:
            waiting += _references(runs, side, index)
        else:
            waiting += _earlier_draws(side, event)
    return kept


def _digests(event: Event) -> list[int]:
    return [operand.digest for operand in event.operands]


def _earlier_draws(side: str, event: Event) -> list[EventOfRun]:
    """The events that left this one's generators in the state that it found."""
    return [(side, state.source) for state in event.of_role(Role.GENERATOR) if state.source != NO_EVENT]


def _references(runs: Runs, side: str, index: int) -> list[EventOfRun]:
    rows = runs.side(side).rows(index, index + 1)
    return [(side, other) for other in (*rows.sources.tolist(), int(rows.links[0])) if 0 <= other < index]


def _with_batches(runs: Runs, events: dict[str, set[int]], focus: dict[str, int]) -> dict[str, set[int]]:
    """Add the batches of nearby steps, in which a comparison looks for rows that moved to another batch."""
    events = {side: set(indices) for side, indices in events.items()}
    root = runs.a.event(focus["A"])
    for step in sorted(runs.steps, key=lambda step: abs(step - root.step))[:_BATCH_STEPS]:
        pairs = runs.pairs(step, Kind.BATCH, Kind.INPUT, Kind.ENTRY)
        batches = [pair for pair in pairs if pair.kind is not Kind.ENTRY or pair.a.site.stack == root.site.stack]
        for side, index in _places(batches[:_NEIGHBOURS]):
            events[side].add(index)
    return events

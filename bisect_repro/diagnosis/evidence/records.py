"""Questions about what a script recorded itself. No op ties its records together, but equal digests do."""

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.arguments import real_changes
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import NO_EVENT, Event, Kind, Look, Role, Stack, Tag
from bisect_repro.trace.reader import Reader

_STEPS_SEARCHED = 50
_EVENTS_SEARCHED = 100


def last_records(symptom: Symptom) -> dict[str, Event]:
    """For state or a named input: in each run, the latest record that gave the values that it now has."""
    operands = symptom.operands
    if not symptom.by_hand or operands is None or symptom.op in (Look.UPDATE, Look.GRADIENTS):
        return {}
    if symptom.state is None and operands.a.slot.role is not Role.INPUT:
        return {}
    sources = {"A": operands.a.source, "B": operands.b.source}
    return {side: symptom.run(side).event(source) for side, source in sources.items() if source != NO_EVENT}


def extra_writer(symptom: Symptom) -> tuple[str, Event] | None:
    """The run, and its record, if the values come from work that the other run did not do."""
    for side, record in last_records(symptom).items():
        if record.site.kind is not Kind.STATE and symptom.is_extra(side, record):
            return side, record
    return None


def extra_record_since(symptom: Symptom, side: str, step: int) -> Event | None:
    """The latest record before the root that only this run made."""
    run, root = symptom.run(side), symptom.event_in(side)
    for each in range(root.step, max(step, root.step - 1) - 1, -1):
        for record in reversed(list(run.events(each, Kind.RECORD, Kind.LAYER))):
            if record.index < root.index and symptom.is_extra(side, record):
                return record
    return None


def earlier_look(symptom: Symptom) -> Event | None:
    """The last time that the state which differs was recorded, and still agreed."""
    root = symptom.event
    for step in range(root.step, max(root.step - _STEPS_SEARCHED, -1), -1):
        for look in reversed(list(symptom.run().events(step, Kind.STATE))):
            held = [(slot.name, slot.holds) for slot in look.site.slots]
            if look.index < root.index and symptom.state in held:
                return look
    return None


def differing_configs(symptom: Symptom) -> list[Pair]:
    """The calls of `run.config` whose values differ, the latest first."""
    pairs = [pair for pair, _ in work.recent_differences(symptom.scan, symptom.pair)]
    return [pair for pair in reversed(pairs) if pair.a.site.op == Look.OPTIMIZER and real_changes(pair)]


def snapshots_just_before(run: Reader, root: Event) -> list[Event]:
    """The generators that were found to have moved when this record was made."""
    found = []
    for index in range(root.index - 1, -1, -1):
        event = run.event(index)
        if Tag.SNAPSHOT not in event.site.tags:
            break
        found.append(event)
    return found


def line_of_record_before(run: Reader, snapshot: Event) -> Stack:
    for index in range(snapshot.index - 1, max(snapshot.index - _EVENTS_SEARCHED, -1), -1):
        site = run.event(index).site
        if site.kind is not Kind.DRAW:
            return site.stack
    return ()

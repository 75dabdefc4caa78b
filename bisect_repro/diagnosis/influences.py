"""Which of the settings and facts that differ between the runs can change a given op."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.findings import Cause
from bisect_repro.trace.events import Event, Kind, Setting, Tag
from bisect_repro.trace.reader import Reader


class Influence(NamedTuple):
    fact: str
    cause: Cause
    a: Setting
    b: Setting
    fix: str


def device_of(event: Event) -> str:
    devices = {slot.device.partition(":")[0] for slot in event.site.slots if slot.device}
    return min(devices - {"cpu"}, default="cpu")


def influences(runs: Runs, events_a: list[Event], events_b: list[Event]) -> list[Influence]:
    """The adapter that wrote the capture declared what each fact can reach."""
    events = [event for event in (*events_a, *events_b) if Tag.EXACT not in event.site.tags]
    found = []
    for entry in runs.a.advice.get("influences", []):
        fact = str(entry["fact"])
        values = _value(runs.a, events_a, fact), _value(runs.b, events_b, fact)
        from_environment = fact in runs.a.environment or fact in runs.b.environment
        if (
            values[0] != values[1]
            and entry["cause"] in set(Cause)
            and (from_environment or None not in values)
            and any(_reaches(entry, e) for e in events)
        ):
            # Only the two placeholders are filled in: a format string from a file could read attributes.
            fix = str(entry["fix"]).replace("{!r}", repr(values[0])).replace("{}", str(values[0]))
            found.append(
                Influence(fact, Cause(entry["cause"]), *values, fix or f"Give {fact} the same value in both runs.")
            )
    return found


def _value(run: Reader, events: Iterable[Event], fact: str) -> Setting:
    values = (value for event in events if (value := event.setting(fact)) is not None)
    return next(values, run.environment.get(fact))


def _reaches(entry: dict[str, Any], event: Event) -> bool:
    site = event.site
    if entry["device"] and entry["device"] != device_of(event):
        return False
    if entry["cause"] == Cause.THREADS and Tag.RANDOM in site.tags and site.kind is Kind.OP:
        return False
    unknown_inside = site.kind is not Kind.OP and not site.tags
    return entry["tags"] is None or unknown_inside or not site.tags.isdisjoint(entry["tags"])

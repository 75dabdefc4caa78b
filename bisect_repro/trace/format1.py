"""Reads a capture of format 1 as one of today's. Format 1 left to names what is now said in fields of its own."""

from typing import Any

from bisect_repro.trace.events import Look, Site, Tag
from bisect_repro.trace.facts import Fact

_OPTIONS_AS_TEXT = ("True", "False", "None")


def upgrade_site(site: Site) -> Site:
    """Adds only tags and settings, which no digest covers, so an old step still equals a new one."""
    tags = set(site.tags)
    if Tag.COLLECTIVE in tags and "send" in site.op:
        tags.add(Tag.SENDS)
    if Tag.COLLECTIVE in tags and "recv" in site.op:
        tags.add(Tag.RECEIVES)
    if ("transposed", "True") in site.arguments:
        tags.add(Tag.TRANSPOSED)
    settings = site.settings
    if site.op == Look.OPTIMIZER and Tag.BY_HAND not in tags:
        settings = (*settings, (Fact.LABELS, "\n".join(_labels(site))))
    return site._replace(tags=frozenset(tags), settings=settings)


def _labels(site: Site) -> list[str]:
    texts = [name for name, value in site.arguments if isinstance(value, str) and value not in _OPTIONS_AS_TEXT]
    starting_rates = [slot.name for slot in site.slots if slot.name.endswith("initial_lr")]
    return [name.rpartition(".")[2] for name in (*texts, *starting_rates) if name != "optimizer"]


def upgrade_note(what: str, note: Any) -> Any:
    if what == "reach" and isinstance(note, dict):
        return {"weakly": [], "exported": True, "returned": False} | note
    if what == "advice" and isinstance(note, dict):
        return _upgrade_advice(note)
    return note


def _upgrade_advice(note: dict[str, Any]) -> dict[str, Any]:
    influences = note.get("influences")
    for entry in influences if isinstance(influences, list) else ():
        if isinstance(entry, dict) and entry.get("fact") == "CPU capability":
            entry["chosen by"] = "ATEN_CPU_CAPABILITY"
    return {"statistics": ["running_", "moving_"]} | note

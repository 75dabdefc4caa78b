"""The events near a finding: those that ran around it, and those through which the difference travelled."""

from itertools import islice
from typing import Any

import numpy as np

from bisect_repro.comparison.histories import find_parting
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Indices, Runs
from bisect_repro.comparison.scan import counted_operands
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import Finding, frames_to_json
from bisect_repro.reports.events import event_to_json
from bisect_repro.trace.events import Event, Role, Stack, Tag

_NEIGHBOURS = 5
_MAX_UNPAIRED = 4
_MAX_LINKS = 6
_MAX_FOLLOWED = 500


def ops_around(runs: Runs, centre: Pair) -> list[dict[str, Any]]:
    """One row for each pair of events, and for each event between them that only one run has."""
    aligned = runs.aligned(centre.a.step)
    at = int(np.searchsorted(aligned.a, centre.a.index))
    rows = []
    for place in range(max(at - _NEIGHBOURS, 0), min(at + _NEIGHBOURS + 1, len(aligned.a))):
        for side, paired, only in (("A", aligned.a, aligned.only_a), ("B", aligned.b, aligned.only_b)):
            rows += _unpaired_rows(
                runs, side, only[(only < paired[place]) & (only > (paired[place - 1] if place else -1))]
            )
        pair = runs.pair(int(aligned.a[place]), int(aligned.b[place]))
        rows.append(_row(event_to_json(pair.a), event_to_json(pair.b), _differences(pair), pair == centre))
    return rows


def _unpaired_rows(runs: Runs, side: str, indices: Indices) -> list[dict[str, Any]]:
    shown = [event_to_json(runs.side(side).event(index)) for index in indices[-_MAX_UNPAIRED:].tolist()]
    if len(indices) > len(shown):
        skipped = wording.count(len(indices) - len(shown), "more event")
        shown.insert(0, {"op": f"({skipped})", "module": None, "outputs": "", "stack": []})
    sides = [(event, None) if side == "A" else (None, event) for event in shown]
    return [_row(a, b, f"only in run {side}", False) for a, b in sides]


def _row(a: dict[str, Any] | None, b: dict[str, Any] | None, differs: str, finding: bool) -> dict[str, Any]:
    return {"a": a, "b": b, "differs": differs, "finding": finding}


def _differences(pair: Pair) -> str:
    parts = {
        "generator": pair.differing(Role.GENERATOR),
        "arguments": pair.differing_arguments(),
        "inputs": pair.differing(Role.INPUT),
        "outputs": pair.differing(Role.OUTPUT),
    }
    names = [name for name, differing in parts.items() if differing]
    return f"{wording.listing(names)} {'differs' if names == ['generator'] else 'differ'}" if names else ""


def chain_to_origin(runs: Runs, root: Root, finding: Finding) -> list[dict[str, Any]]:
    """From where the model shows the difference, back to where it arose."""
    reaches_model = any(map(counted_operands, (root.pair, *root.leads_to[-1:])))
    whole_way = root.leads_to if reaches_model else _way_to_model(runs, root.pair) or root.leads_to
    way = [pair for pair in whole_way if Tag.VIEW not in pair.a.site.tags]
    links = [_link("carries it", pair.a) for pair in way]
    if links:
        links[-1]["role"] = "shows it"
    if len(links) > _MAX_LINKS:
        skipped = _place("carry it", wording.count(len(links) - _MAX_LINKS + 1, "more op"), ())
        links[_MAX_LINKS - 2 : -1] = [skipped]
    links = [*reversed(links), _link("first difference", root.pair.a), *_behind(runs, root)]
    origin = frames_to_json(finding.origin[:1])
    if origin and links[-1]["stack"] != origin:
        links.append(_place("origin", finding.summary, finding.origin))
    return links


def _way_to_model(runs: Runs, start: Pair) -> list[Pair]:
    """Follow the data forward, for a difference that was noticed before any layer or gradient showed it."""
    ways: dict[int, list[Pair]] = {start.a.index: []}
    later = (pair for pair in runs.pairs(start.a.step, differing=True) if pair.a.index > start.a.index)
    for pair in islice(later, _MAX_FOLLOWED):
        sources = (operands.a.source for operands in pair.operands if operands.differ)
        way = next((ways[source] for source in sources if source in ways), None)
        if way is not None:
            ways[pair.a.index] = [*way, pair]
            if counted_operands(pair):
                return ways[pair.a.index]
    return []


def _behind(runs: Runs, root: Root) -> list[dict[str, Any]]:
    if root.fork:
        writers = sorted(root.fork.writers.items(), key=lambda item: bool(root.fork and root.fork.unpaired[item[0]]))
        return [_link(f"last writer in run {side}", writer) for side, writer in writers]
    links = []
    for states in root.pair.differing(Role.GENERATOR)[:1]:
        for side, history in find_parting(runs, root.pair, states).sides():
            extra = (draw for draw in history.draws if runs.partner(side, draw.index) is None)
            if history.seed:
                links.append(_link(f"seeding in run {side}", history.seed))
            elif draw := next(extra, None):
                links.append(_link(f"extra draw in run {side}", draw))
    return links


def _link(role: str, event: Event) -> dict[str, Any]:
    return {"role": role, "step": event.step, **event_to_json(event)}


def _place(role: str, what: str, stack: Stack) -> dict[str, Any]:
    return {"role": role, "step": None, "op": what, "module": None, "outputs": "", "stack": frames_to_json(stack[:1])}

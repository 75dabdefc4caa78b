"""Says why a generator differs when its draws were not seen, only its state at each record."""

from bisect_repro.comparison.histories import find_parting
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation, Suspect
from bisect_repro.diagnosis.resume import generator_lost
from bisect_repro.trace.events import Event, Kind, Role, Seeding, Stack
from bisect_repro.trace.reader import Reader


def explain_snapshot(case: Case, draw: Pair) -> Explanation:
    runs = case.runs
    parting = find_parting(runs, draw, draw.differing(Role.GENERATOR)[0])
    name = parting.generator
    if case.resumed:
        return generator_lost(case, parting)
    paired = [
        runs.pair(event.index, partner)
        for event in (*parting.a.draws, draw.a)
        if (partner := runs.partner("A", event.index)) is not None
    ]
    first = next(pair for pair in paired if pair.differing(Role.GENERATOR))
    opening = f"Both runs drew from {name} {since_last_record(runs.a, draw.a)}, and left it in different states."
    if not _agreed_before(runs, first, name):
        evidence = [opening, "Its state has differed ever since it was first seen."]
        summary = f"{name} is unseeded, or seeded differently"
        suspects = [Suspect(name, (), Seeding.UNKNOWN)]
        return Explanation(Cause.RNG, summary, evidence, case.fix(f"seed {name}"), subject=name, suspects=suspects)
    extra = [
        (side, event)
        for side, history in parting.sides()
        for event in history.draws
        if runs.partner(side, event.index) is None and event.index < (first.a if side == "A" else first.b).index
    ]
    if extra:
        side, event = extra[0]
        summary, origin = f"an extra draw in run {side} shifted {name}", event.site.stack
        how = f"Only run {side} drew from it or seeded it {since_last_record(runs.side(side), event)}"
    else:
        event, summary, origin = (
            first.a,
            f"the runs drew different amounts from {name}, or seeded it apart",
            first.a.site.stack,
        )
        how = f"Its state agreed until then, and parted {since_last_record(runs.a, event)}"
    fix = ["Give any draw that only one run makes there a generator of its own, and use the same seeds in both runs."]
    return Explanation(Cause.RNG, summary, [opening, f"{how}, in step {event.step}."], fix, origin, subject=name)


def _agreed_before(runs: Runs, first: Pair, name: str) -> bool:
    earlier = [_earlier_states(run, event, name) for run, event in ((runs.a, first.a), (runs.b, first.b))]
    return not earlier[0].isdisjoint(earlier[1])


def _earlier_states(run: Reader, draw: Event, name: str, most: int = 1_000) -> set[object]:
    states: set[object] = {note["state"] for note in run.notes("first state") if note["name"] == name}
    while len(states) < most and (source := draw.of_role(Role.GENERATOR)[0].source) >= 0:
        draw = run.event(source)
        states.add(draw.of_role(Role.GENERATOR)[0].digest)
    return states


def since_last_record(run: Reader, draw: Event) -> str:
    before: Stack = ()
    for index in range(draw.index - 1, max(draw.index - 100, -1), -1):
        if (site := run.event(index).site).kind is not Kind.DRAW:
            before = site.stack
            break
    if before and before[:1] != draw.site.stack[:1]:
        return f"between {wording.line(before)} and {wording.line(draw.site.stack)}"
    return f"before {wording.line(draw.site.stack)}"

"""What the rules share about a compiled call: its shadow run, and the values that were compiled into it."""

from dataclasses import replace

from bisect_repro.comparison.outlines import first_change
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.shadows import shadow_of
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws, link_between
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.definitions import decode_stack
from bisect_repro.trace.events import Event, Kind, Phase, Role, Setting, Stack, Tag

LOOK_INSIDE = "Capture both runs with --inside, or use check, to see the op and the layer."


def is_whole_call(case: Case) -> bool:
    pair = case.pair
    outlined = pair.kind is Kind.CALL and pair.a.setting("program") is not None
    return outlined and not (case.fork or case.root.untraced or pair.differing(Role.INPUT))


def enclosing_call(case: Case) -> Pair | None:
    """The real call, for a root in its shadow run."""
    if Tag.SHADOW not in case.pair.a.site.tags:
        return None
    later = (call for call in case.runs.pairs(case.pair.a.step, Kind.CALL) if call.a.index > case.pair.a.index)
    return next(later, None)


def lines_of_inner_op(case: Case, op: Setting) -> Stack:
    """Where the user wrote an op that the adapter found in a graph."""
    notes = (note for note in case.runs.a.notes("inner op") if note["op"] == op)
    return next((decode_stack(note["stack"]) for note in notes), ())


def unless_drawn(case: Case, found: Explanation, stack: Stack) -> Explanation:
    """Python runs once, while the function is traced, so a number drawn then is compiled in."""
    if found.cause is Cause.PRECISION:
        return found
    draws = [each.first for each in case.scan.aside.values() if each.first.differing(Role.GENERATOR)]
    tied = [draw for draw in draws if link_between(case.runs.a, draw.a.site.stack, stack) >= Link.REACHES]
    candidates = differing_draws(case)
    tied += [candidate.draw for candidate in candidates if candidate.link >= Link.REACHES]
    if not tied:
        rival = bool(candidates) and found.cause is not Cause.RNG
        return replace(found, alternatives=[*found.alternatives, *[Cause.RNG] * rival])
    drawn = explain_draw(case, tied[0])
    return replace(drawn, evidence=found.evidence + drawn.evidence)


def located(case: Case) -> Event:
    """The root's event. A call that was traced into two programs gets the pass and layer where they part."""
    pair = case.pair
    traced_otherwise = is_whole_call(case) and pair.differing_setting("program")
    change = first_change(case.runs.a, pair.a, case.runs.b, pair.b) if traced_otherwise else None
    if change is None or change.shown.phase not in list(Phase):
        return pair.a
    return replace(pair.a, site=pair.a.site._replace(phase=Phase(change.shown.phase), module=change.shown.module))


def whereabouts(case: Case) -> list[str]:
    """What a shadow run adds to any finding."""
    if call := enclosing_call(case):
        return [
            f"This is inside the compiled call {call.a.site.op}, whose real results differ. "
            "It was found by comparing a shadow run of each, op by op."
        ]
    if only_the_real_call_differs(case):
        return [
            "Run again op by op, it gives those results alike in both runs. "
            "So the difference is inside the compiled step, in the code that the compiler made of it."
        ]
    return []


def only_the_real_call_differs(case: Case) -> bool:
    pair = case.pair
    shadow = shadow_of(case.runs, pair) if case.same_inputs else None
    if shadow is None or case.unseen_inputs or pair.differing_arguments():
        return False
    agreed = {result.name for result in shadow.of_role(Role.INPUT) if result.comparable and not result.differ}
    return all(result.name in agreed for result in pair.differing(Role.OUTPUT))

"""A compiled call got the same tensors in both runs, and something else that it depends on differs."""

from dataclasses import replace

from bisect_repro.comparison.roots import Root
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.compiled import enclosing_call, is_whole_call, unless_drawn
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import differing_draws
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Role

_TRAINED = (Holds.PARAMETER, Holds.BUFFER, Holds.OPTIMIZER)


def arguments(case: Case) -> Explanation | None:
    call = case.pair if is_whole_call(case) else enclosing_call(case)
    changes = call.differing_arguments() if call else []
    if call and call is not case.pair and not case.fork:  # only those that are this op's own differing numbers
        numbers = {(a, b) for _, a, b in case.pair.differing_arguments()}
        changes = [change for change in changes if change[1:] in numbers]
    elif call and case.fork:  # only a static argument can change which ops there are
        changes = [change for change in changes if change[0] in dict(call.a.site.arguments)]
    if call is None or not changes:
        return None
    stack, names = call.a.site.stack, wording.listing(name for name, _, _ in changes)
    evidence = [f"The argument {name} of {call.a.site.op} is {wording.both(a, b)}." for name, a, b in changes[:6]]
    fix = case.fix(f"argument {changes[0][0].rpartition('.')[2]}") or [
        f"Give {call.a.site.op} the same {names} in both runs at {wording.line(stack)}."
    ]
    found = Explanation(Cause.CONFIG, f"an argument of {call.a.site.op} differs", evidence, fix, stack, subject=names)
    return unless_drawn(case.about(Root(call)), found, stack)


def drawn_for_call(case: Case) -> Explanation | None:
    """Below the ops level nothing leads back from a tensor, but a call still names the draws that it used."""
    if case.runs.traced or case.pair.kind is not Kind.CALL:
        return None
    for given in case.pair.differing(Role.INPUT):
        if NO_EVENT not in (given.a.source, given.b.source):
            draw = case.runs.pair(given.a.source, given.b.source)
            if draw.differing(Role.GENERATOR):
                return explain_draw(case, draw)
    return None


def other_variables(case: Case) -> Explanation | None:
    pair = case.pair
    if pair.a.setting("jit_compile") is None or case.fork or pair.differing(Role.INPUT):
        return None
    alone = [(side, read.slot.name) for side, read in pair.unmatched(Role.INPUT) if read.slot.holds in _TRAINED]
    if not alone:
        return None
    evidence = [
        f"Only in run {side} does {pair.a.site.op} use {wording.listing(names)}."
        for side in "AB"
        if (names := [name for reader, name in alone if reader == side])
    ]
    fix = ["Use the same layers and optimizer in both runs. Compiling a model again starts a fresh optimizer."]
    return Explanation(Cause.CONFIG, "the runs use different variables", evidence, fix, uncertain=True)


def unseen_input(case: Case) -> Explanation | None:
    """Equal inputs say little if the call also reads what was not recorded."""
    unseen = case.unseen_inputs
    if case.pair.kind is not Kind.CALL or not (unseen and case.same_inputs):
        return None
    evidence = [
        wording.sentence(
            f"{wording.work(case.pair.a)} gave different outputs. Its recorded inputs were identical, "
            f"but it also depends on {wording.listing(unseen)}, which could not be observed"
        )
    ]
    if draws := differing_draws(case):
        drawn = explain_draw(case, draws[0].draw)
        return replace(drawn, evidence=evidence + drawn.evidence, alternatives=[Cause.DATA])
    fix = [f"Move the {wording.listing(unseen)} out of the compiled call, and capture both runs again."]
    summary = "the call depends on values that were not observed"
    return Explanation(Cause.UNEXPLAINED, summary, evidence, fix, alternatives=[Cause.RNG, Cause.DATA])

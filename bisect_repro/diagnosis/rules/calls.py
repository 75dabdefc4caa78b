"""A compiled call was given the same tensors and returned different ones, and only its outside was recorded."""

from dataclasses import replace

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.definitions import decode_stack
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Note, Role, Setting, Stack

_LOOK_INSIDE = "Capture both runs with --inside, or use check, to see the op and the layer."
_TRAINED = (Holds.PARAMETER, Holds.BUFFER, Holds.OPTIMIZER)


def lines_of_inner_op(case: Case, op: Setting) -> Stack:
    """Where the user wrote an op that the adapter found in a graph."""
    notes = (note for note in case.runs.a.notes("inner op") if note["op"] == op)
    return next((decode_stack(note["stack"]) for note in notes), ())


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


def other_graph(case: Case) -> Explanation | None:
    pair = case.pair
    if pair.kind is not Kind.CALL or not case.same_inputs:
        return _other_variables(case)
    opening = wording.sentence(f"{wording.work(pair.a)} had identical inputs in both runs and gave different outputs")
    if types := pair.differing_setting("graph types"):
        evidence = [opening, f"Its graph computes in {wording.both(*types)}."]
        fix = ["Use the same dtype or mixed-precision policy in both runs, or compare with --tolerant."]
        return Explanation(Cause.PRECISION, "the runs compute in different types", evidence, fix, subject="dtype")
    if pair.differing_setting("jit_compile"):
        return None
    if pair.differing_setting("graph ops"):
        evidence = [opening, "The runs traced it into graphs with different ops."]
        return Explanation(
            Cause.CONTROL_FLOW, "the runs execute different ops", evidence, [_LOOK_INSIDE], uncertain=True
        )
    if not pair.differing_setting("graph constants"):
        return None
    evidence = [opening, "Its graph has the same ops in both runs, and other constants: values from Python or NumPy."]
    draws = differing_draws(case)
    if draws and draws[0].link >= Link.REACHES:
        drawn = explain_draw(case, draws[0].draw)
        return replace(drawn, evidence=evidence + drawn.evidence, alternatives=[Cause.CONFIG])
    summary = "a value that was fixed when the function was traced differs"
    return Explanation(Cause.CONFIG, summary, evidence, [_LOOK_INSIDE], alternatives=[Cause.RNG] * bool(draws))


def _other_variables(case: Case) -> Explanation | None:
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
    unseen = [given.name for given in case.pair.of_role(Role.INPUT) if given.a.slot.note is Note.UNSEEN]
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
    return Explanation(Cause.UNEXPLAINED, "no known cause fits the evidence", evidence, fix, alternatives=[Cause.DATA])


def parallel_stage(case: Case) -> Explanation | None:
    """A seed does not help a pipeline whose threads take turns in no fixed order."""
    pair = case.pair
    if pair.kind is not Kind.BATCH or any(draw.link >= Link.REACHES for draw in differing_draws(case)):
        return None
    opening, fix = "The batch differs.", case.fix("parallel stage")
    if op := pair.a.setting("parallel draw"):
        stack = lines_of_inner_op(case, op)
        evidence = [
            opening,
            f"A parallel stage of its dataset runs {op} at {wording.line(stack)} from several threads, "
            "so which element gets which random numbers varies, even with a seed.",
        ]
        fix = [*fix, "Or drop num_parallel_calls there, or use a stateless random op with a seed for each element."]
        summary = "threads of the data pipeline share one generator"
        return Explanation(
            Cause.RNG, summary, evidence, fix, stack, alternatives=[Cause.DATA], subject="parallel stage"
        )
    if pair.a.setting("deterministic") is False:
        evidence = [
            opening,
            "Its dataset has a parallel stage and deterministic=False, so elements arrive as they finish.",
        ]
        summary = "the data pipeline yields its elements in no fixed order"
        return Explanation(
            Cause.DATA, summary, evidence, [*fix, "Or drop deterministic=False."], subject="parallel stage"
        )
    return None

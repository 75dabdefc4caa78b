"""The runs traced one function into different programs."""

from dataclasses import replace

from bisect_repro.comparison.outlines import Equation, ProgramChange, first_change
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.compiled import LOOK_INSIDE, enclosing_call, is_whole_call, unless_drawn
from bisect_repro.diagnosis.findings import Cause, Explanation, Suspect
from bisect_repro.diagnosis.influences import influences
from bisect_repro.diagnosis.rules.kernels import state_influence
from bisect_repro.diagnosis.rules.precision import SAME_PRECISION
from bisect_repro.trace.events import Kind, Seeding, Stack

_SHAPE_PROGRAMS = (Cause.PRECISION, Cause.CONFIG, Cause.PLATFORM)


def other_program(case: Case) -> Explanation | None:
    """A root in a shadow run can be an op with a body of its own, such as `shard_map`, that holds the change."""
    opaque = case.same_inputs and not case.pair.differing_arguments()
    pair, runs = case.pair if is_whole_call(case) else enclosing_call(case) if opaque else None, case.runs
    if pair is None or not pair.differing_setting("program"):
        return None
    change = first_change(runs.a, pair.a, runs.b, pair.b)
    within_root = change and change.a and {*case.pair.a.site.stack} <= {*change.a.stack, *pair.a.site.stack}
    if pair is not case.pair and not within_root:
        return None
    opening = f"{case.pair.a.site.op} had identical inputs in both runs, but was traced into different programs."
    if change is None:
        summary = "the runs compile different programs"
        return Explanation(Cause.CONFIG, summary, [opening], [LOOK_INSIDE], alternatives=[Cause.CONTROL_FLOW])
    stack = (*change.shown.stack, *pair.a.site.stack)
    found = _explain_change(change, stack)
    facts = [each for each in influences(runs, [pair.a], [pair.b]) if each.cause in _SHAPE_PROGRAMS]
    rivals = [cause for cause in dict.fromkeys(each.cause for each in facts) if cause is not found.cause]
    evidence = [opening, *found.evidence, *map(state_influence, facts)]
    fix = [each.fix for each in facts if each.cause is found.cause] or found.fix
    return unless_drawn(case, replace(found, evidence=evidence, fix=fix, origin=stack, alternatives=rivals), stack)


def _explain_change(change: ProgramChange, stack: Stack) -> Explanation:
    a, b, line = change.a, change.b, wording.line(stack)
    if a is None or b is None or a.op != b.op:
        narrowed = a and b and a.types != b.types and "convert" in change.shown.op
        evidence = [f"Where they first differ, run A has {_named(a)} and run B has {_named(b)}."]
        if narrowed:
            return Explanation(Cause.PRECISION, "the runs compute in different types", evidence, [SAME_PRECISION])
        fix = [f"Find why the runs take different paths to {line} when the function is traced."]
        return Explanation(Cause.CONTROL_FLOW, "the runs execute different ops", evidence, fix, uncertain=True)
    names = [name for name in a.arguments | b.arguments if a.arguments.get(name) != b.arguments.get(name)]
    if a.types != b.types or "precision" in names:
        values = (a.types[0], b.types[0]) if a.types != b.types else [e.arguments.get("precision") for e in (a, b)]
        evidence = [f"The precision of {_named(a)} is {wording.both(*values)}."]
        return Explanation(Cause.PRECISION, "the runs compute in different types", evidence, [SAME_PRECISION])
    if a.numbers != b.numbers:
        evidence = [f"A constant of {_named(a)} is {wording.both(', '.join(a.numbers), ', '.join(b.numbers))}."]
    else:
        shown = wording.both(a.arguments.get(names[0]), b.arguments.get(names[0]))
        evidence = [f"The argument {names[0]} of {_named(a)} is {shown}."]
    if a.random and a.numbers != b.numbers and a.types[0].startswith("key"):
        fix = [f"Make the key at {line} from the same numbers in both runs."]
        suspects = [Suspect("a random key", stack, Seeding.SEEDED)]
        return Explanation(
            Cause.RNG, "a random key is made from a value that differs", evidence, fix, suspects=suspects
        )
    what = "the optimizer's learning rate and other settings" if a.phase == "optimizer" else f"the value used at {line}"
    summary = "a value that was fixed when the function was traced differs"
    return Explanation(Cause.CONFIG, summary, evidence, [f"Make {what} the same in both runs."], subject=a.op)


def _named(equation: Equation | None) -> str:
    if equation is None:
        return "nothing more"
    within = " in the optimizer" if equation.phase == "optimizer" else ""
    within = f" in layer {equation.module}" if equation.module else within
    return f"{equation.op}{within}" + (f" at {wording.line(equation.stack)}" if equation.stack else "")


def other_graph(case: Case) -> Explanation | None:
    """Of some programs there is no outline, only digests of their types, ops and constants."""
    pair = case.pair
    if pair.kind is not Kind.CALL or not case.same_inputs:
        return None
    opening = wording.same_inputs(pair.a)
    if types := pair.differing_setting("graph types"):
        evidence = [opening, f"Its graph computes in {wording.both(*types)}."]
        fix = ["Use the same dtype or mixed-precision policy in both runs, or compare with --tolerant."]
        return Explanation(Cause.PRECISION, "the runs compute in different types", evidence, fix, subject="dtype")
    if pair.differing_setting("jit_compile"):
        return None
    if pair.differing_setting("graph ops"):
        evidence = [opening, "The runs traced it into graphs with different ops."]
        return Explanation(
            Cause.CONTROL_FLOW, "the runs execute different ops", evidence, [LOOK_INSIDE], uncertain=True
        )
    if not pair.differing_setting("graph constants"):
        return None
    evidence = [opening, "Its graph has the same ops in both runs, and other constants: values from Python or NumPy."]
    summary = "a value that was fixed when the function was traced differs"
    found = Explanation(Cause.CONFIG, summary, evidence, [LOOK_INSIDE])
    drawn = unless_drawn(case, found, pair.a.site.stack)
    return replace(drawn, alternatives=[Cause.CONFIG]) if drawn.cause is Cause.RNG else drawn  # no constant is known

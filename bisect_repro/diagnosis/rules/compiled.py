"""A compiled call got the same tensors in both runs. Its other arguments, or the program itself, may differ."""

from dataclasses import replace

from bisect_repro.comparison.outlines import Equation, ProgramChange, first_change
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.shadows import shadow_of
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation, Suspect
from bisect_repro.diagnosis.influences import influences
from bisect_repro.diagnosis.outside import Link, differing_draws, link_between
from bisect_repro.diagnosis.rules.kernels import state_influence
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.events import Event, Kind, Phase, Role, Seeding, Stack, Tag

LOOK_INSIDE = "Capture both runs with --inside, or use check, to see the op and the layer."
_SAME_PRECISION = "Use the same dtype and matmul precision in both runs, or compare with --tolerant."
_SHAPE_PROGRAMS = (Cause.PRECISION, Cause.CONFIG, Cause.PLATFORM)


def enclosing_call(case: Case) -> Pair | None:
    """The real call, for a root in its shadow run."""
    if Tag.SHADOW not in case.pair.a.site.tags:
        return None
    later = (call for call in case.runs.pairs(case.pair.a.step, Kind.CALL) if call.a.index > case.pair.a.index)
    return next(later, None)


def _is_whole_call(case: Case) -> bool:
    pair = case.pair
    outlined = pair.kind is Kind.CALL and pair.a.setting("program") is not None
    return outlined and not (case.fork or case.root.untraced or pair.differing(Role.INPUT))


def arguments(case: Case) -> Explanation | None:
    call = case.pair if _is_whole_call(case) else enclosing_call(case)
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
    return _unless_drawn(case.about(Root(call)), found, stack)


def precision_argument(case: Case) -> Explanation | None:
    changes = case.pair.differing_arguments() if case.pair.kind is Kind.OP and not case.fork else []
    if [name for name, _, _ in changes] != ["precision"]:
        return None
    evidence = [f"The precision of {wording.work(case.pair.a)} is {wording.both(*changes[0][1:])}."]
    summary = "the op computes in another precision"
    return Explanation(Cause.PRECISION, summary, evidence, [_SAME_PRECISION], subject="precision")


def other_program(case: Case) -> Explanation | None:
    """A root in a shadow run can be an op with a body of its own, such as `shard_map`, that holds the change."""
    opaque = case.same_inputs and not case.pair.differing_arguments()
    pair, runs = case.pair if _is_whole_call(case) else enclosing_call(case) if opaque else None, case.runs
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
    return _unless_drawn(case, replace(found, evidence=evidence, fix=fix, origin=stack, alternatives=rivals), stack)


def _explain_change(change: ProgramChange, stack: Stack) -> Explanation:
    a, b, line = change.a, change.b, wording.line(stack)
    if a is None or b is None or a.op != b.op:
        narrowed = a and b and a.types != b.types and "convert" in change.shown.op
        evidence = [f"Where they first differ, run A has {_named(a)} and run B has {_named(b)}."]
        if narrowed:
            return Explanation(Cause.PRECISION, "the runs compute in different types", evidence, [_SAME_PRECISION])
        fix = [f"Find why the runs take different paths to {line} when the function is traced."]
        return Explanation(Cause.CONTROL_FLOW, "the runs execute different ops", evidence, fix, uncertain=True)
    names = [name for name in a.arguments | b.arguments if a.arguments.get(name) != b.arguments.get(name)]
    if a.types != b.types or "precision" in names:
        values = (a.types[0], b.types[0]) if a.types != b.types else [e.arguments.get("precision") for e in (a, b)]
        evidence = [f"The precision of {_named(a)} is {wording.both(*values)}."]
        return Explanation(Cause.PRECISION, "the runs compute in different types", evidence, [_SAME_PRECISION])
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


def _unless_drawn(case: Case, found: Explanation, stack: Stack) -> Explanation:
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


def callback(case: Case) -> Explanation | None:
    """Equal inputs say little of a call that also asks Python for values."""
    if not (_is_whole_call(case) and case.pair.a.setting("calls back")):
        return None
    evidence = [
        f"{case.pair.a.site.op} had identical inputs in both runs and gave different outputs.",
        "It calls back into Python, and what the callback returned was not observed.",
    ]
    fix = ["Make the callback return the same values in both runs, or pass them in as an argument."]
    rivals = [Cause.RNG, Cause.DATA]
    return Explanation(Cause.UNEXPLAINED, "values from a callback may differ", evidence, fix, alternatives=rivals)


def located(case: Case) -> Event:
    """The root's event. A call that was traced into two programs gets the pass and layer where they part."""
    pair = case.pair
    traced_otherwise = _is_whole_call(case) and pair.differing_setting("program")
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
    if shadow is None or pair.a.setting("calls back") or pair.differing_arguments():
        return False
    agreed = {result.name for result in shadow.of_role(Role.INPUT) if result.comparable and not result.differ}
    return all(result.name in agreed for result in pair.differing(Role.OUTPUT))

"""A generator's state differs at a draw."""

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.events import Event, Holds, Kind, Look, Phase, Role, bare_path


def differing_state(case: Case) -> Explanation | None:
    if case.fork or not case.pair.differing(Role.GENERATOR):
        return None
    return explain_draw(case, case.pair)


def draw_inside_layer(case: Case) -> Explanation | None:
    """Without ops, a draw is known only to have happened between two looks."""
    root = case.pair
    initial = (
        root.a.site.op == Look.MODEL and root.a.step == 0 and case.state and case.state.holds is not Holds.ATTRIBUTE
    )
    if case.runs.traced or not (root.kind is Kind.LAYER or initial):
        return None
    layer = bare_path(root.a.site.module)
    for draw in reversed(_draws_before(case)):
        inside = draw.a.site.model is not None and (
            not case.same_inputs or bare_path(draw.a.site.module) == layer or case.runs.level == "steps"
        )
        if draw.draws_differ and (inside or initial):
            return explain_draw(case, draw)
    return None


def _draws_before(case: Case) -> list[Pair]:
    runs, root = case.runs, case.pair
    if runs.a.level == runs.b.level and runs.a.level != "ops":
        return [draw for draw in runs.pairs(root.a.step, Kind.DRAW) if draw.a.index < root.a.index]
    # One run has its draws as ops. The first in each layer found the same state as a poll would have.
    firsts: list[dict[object, Event]] = [{}, {}]
    for first, run, last in zip(firsts, (runs.a, runs.b), (root.a, root.b), strict=True):
        for event in run.events(last.step, Kind.DRAW, Kind.OP, Kind.CALL):
            if event.index < last.index and (states := event.of_role(Role.GENERATOR)):
                place = event.site.model is None if runs.level == "steps" else bare_path(event.site.module)
                first.setdefault((states[0].slot.name, place), event)
    return [Pair(event, firsts[1][key]) for key, event in firsts[0].items() if key in firsts[1]]


def redrawn_in_backward(case: Case) -> Explanation | None:
    """Activation checkpointing runs a forward pass again, and must give its draws the state that they first had."""
    for side, event in case.fork.events() if case.fork else ():
        if event.site.phase is not Phase.BACKWARD or not (states := event.of_role(Role.GENERATOR)):
            continue
        earlier = [
            draw
            for draw in case.runs.side(side).events(event.step, Kind.OP)
            if draw.site.phase is Phase.FORWARD
            and (draw.site.op, draw.site.module) == (event.site.op, event.site.module)
        ]
        if earlier and all(state.digest != states[0].digest for d in earlier for state in d.of_role(Role.GENERATOR)):
            name, stack = states[0].slot.name, earlier[0].site.stack
            evidence = [
                f"Run {side} runs {wording.work(event)} of {wording.line(stack)} again in the backward pass, and finds "
                f"{name} in another state than the forward pass did. So its gradients belong to other random numbers."
            ]
            summary = f"run {side} draws anew when it recomputes the forward pass"
            return Explanation(Cause.RNG, summary, evidence, case.fix("recomputation"), stack, subject=name)
    return None

"""The runs compute one tensor with different ops."""

from bisect_repro.comparison.roots import Fork
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.influences import influences
from bisect_repro.diagnosis.outside import Link, differing_draws, link_between
from bisect_repro.diagnosis.rules.kernels import state_influence
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.events import Event, Kind, Tag

_HAS_BACKENDS = (Tag.ATTENTION, Tag.RNN, Tag.CONVOLUTION)


def compiled_against_eager(case: Case) -> Explanation | None:
    runs = case.runs
    if case.fork:
        compiled = {side for side, event in case.fork.events() if event.site.kind is Kind.CALL}
        if not all(case.fork.unpaired.values()):  # an extra compiled call, with no eager work in its place
            return None
    elif not runs.traced and case.pair.kind is Kind.LAYER:
        compiled = {
            side
            for side, event in (("A", case.pair.a), ("B", case.pair.b))
            if any(runs.side(side).events(event.step, Kind.CALL))
        }
    else:
        return None
    if len(compiled) != 1:
        return None
    evidence = [
        f"Only run {compiled.pop()} is compiled here. Fused kernels round differently, and draw other random numbers."
    ]
    fix = ["Compile both runs or neither, or compare with --tolerant."]
    return Explanation(
        Cause.KERNEL_CHOICE, "one run is compiled and the other is not", evidence, fix, subject="compiler"
    )


def other_backend(case: Case) -> Explanation | None:
    """One line of the user's code dispatches to different ops."""
    fork = case.fork
    if fork is None or not all(fork.unpaired.values()):
        return None
    a, b = ([event for event in fork.unpaired[side] if event.site.kind in (Kind.OP, Kind.CALL)] for side in "AB")
    same_line = {event.site.stack[:1] for event in a} & {event.site.stack[:1] for event in b}
    switches = influences(case.runs, a, b)
    switches = [influence for influence in switches if influence.cause is Cause.KERNEL_CHOICE]
    fused = any(not event.site.tags.isdisjoint(_HAS_BACKENDS) for event in (*a, *b))
    modes = fork.writers["A"].setting("deterministic algorithms"), fork.writers["B"].setting("deterministic algorithms")
    if not same_line or not (switches or fused or modes[0] != modes[1]):
        return None
    evidence = [f"The same line ran {_ops(a)} in run A, and {_ops(b)} in run B.", *map(state_influence, switches)]
    fix = [influence.fix for influence in switches] or [
        "Select the same back end in both runs, or compare with --tolerant."
    ]
    return Explanation(
        Cause.KERNEL_CHOICE, "another back end runs this line", evidence, fix, a[0].site.stack, subject="backend"
    )


def control_flow(case: Case) -> Explanation | None:
    fork = case.fork
    if fork is None:
        return None
    evidence = [_what_ran(fork, side) for side in "AB"]
    first = first_unpaired(fork)
    stack = first[1].site.stack if first else ()
    for candidate in differing_draws(case):
        # The draw feeds a condition, and the condition's body holds the extra work.
        if (
            candidate.link >= Link.REACHES
            or link_between(case.runs.a, candidate.draw.a.site.stack, stack) >= Link.REACHES
        ):
            drawn = explain_draw(case, candidate.draw)
            return Explanation(
                drawn.cause,
                drawn.summary,
                evidence + drawn.evidence,
                drawn.fix,
                drawn.origin,
                subject=drawn.subject,
                suspects=drawn.suspects,
            )
    fix = [f"Find why the runs take different paths to {wording.line(stack or case.pair.a.site.stack)}."]
    return Explanation(Cause.CONTROL_FLOW, "the runs execute different ops", evidence, fix, stack)


def first_unpaired(fork: Fork) -> tuple[str, Event] | None:
    """Where the paths part: the first real work on the longer one."""
    side = max("BA", key=lambda name: len(fork.unpaired[name]))
    events = [event for event in fork.unpaired[side] if event.step == fork.writers[side].step]
    real = [event for event in events if event.site.kind is not Kind.ENTRY and Tag.VIEW not in event.site.tags]
    return (side, (real or events)[-1]) if events else None


def _what_ran(fork: Fork, side: str) -> str:
    events, writer = fork.unpaired[side], fork.writers[side]
    if not events:
        return f"Run {side} takes the tensor from {wording.work(writer)} at {wording.line(writer.site.stack)}."
    if all(event.site.kind is Kind.ENTRY for event in events):
        return f"In run {side} no op computed the tensor. It enters at {wording.line(writer.site.stack)}."
    return (
        f"Only run {side} ran {_ops(events)}, "
        f"at {wording.listing((wording.line(event.site.stack) for event in reversed(events)), 3)}."
    )


def _ops(events: list[Event]) -> str:
    ops = [event for event in events if event.site.kind is not Kind.ENTRY]
    real = [event for event in ops if Tag.VIEW not in event.site.tags] or ops
    return wording.listing(event.site.op for event in reversed(real))

"""State that earlier work left behind."""

from itertools import pairwise

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case, NamedState
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Phase, Role, Tag

_START_FRESH = "Build the model and the optimizer anew for each run, and remove any checkpoint that the last run left."
_RESTORE = {
    Holds.OPTIMIZER: ("the optimizer's state (its moments and step count)", "restore optimizer"),
    Holds.SCALER: ("the gradient scaler", "restore scaler"),
}


def inherited(case: Case) -> Explanation | None:
    """One run starts from weights that the other arrived at."""
    inheritance, state = case.inheritance, case.state
    if inheritance is None or case.resumed or case.pair.a.step or not _comes_from_outside(case):
        return None
    heir, other = inheritance.heir, wording.OTHER[inheritance.heir]
    final = inheritance.updates == case.runs.side(other).last_step
    when = "ended with" if final else f"had after {wording.count(inheritance.updates, 'update')}"
    stack = inheritance.update.site.stack
    evidence = [
        f"Run {heir} starts from the very weights that run {other} {when}"
        + (f", {state} among them." if state else "."),
        f"Their last writer is the update at {wording.lines(stack)}, in step {inheritance.update.step} of run {other}.",
    ]
    loads = [event for side, event in (case.fork.events() if case.fork else ()) if side == heir and event.site.stack]
    if loads and case.runs.side(heir).run.get("from start"):
        stack = loads[0].site.stack
        evidence.append(f"Only run {heir} loads them, at {wording.lines(stack)}, as from a checkpoint.")
    return Explanation(
        Cause.STATE_REUSE,
        f"run {heir} starts from run {other}'s trained weights",
        evidence,
        [_START_FRESH],
        stack,
        subject="weights",
    )


def _comes_from_outside(case: Case) -> bool:
    if case.fork:
        return any(event.site.kind is Kind.ENTRY for _, event in case.fork.events()) and case.state is not None
    untraced = not case.runs.traced or Tag.BY_HAND in case.pair.a.site.tags
    return case.state is not None and (case.pair.kind is Kind.ENTRY or untraced)


def not_restored(case: Case) -> Explanation | None:
    side, state = case.resumed, _missing_optimizer_state(case) or case.state or _differing_scale(case)
    if side is None or state is None or state.holds is Holds.GRADIENT or case.pair.a.step > case.runs.steps[0] + 1:
        return None
    what, key = _RESTORE.get(state.holds, (str(state), ""))
    evidence = [f"Run {side} was resumed, and {state} is not what run {wording.OTHER[side]} had at this step."]
    fix = case.fix(key or "restore state") or [
        f"Save {state.name} in the checkpoint and load it. A tensor joins state_dict() if it is a buffer."
    ]
    return Explanation(Cause.CONFIG, f"the checkpoint did not restore {what}", evidence, fix, subject=what)


def _missing_optimizer_state(case: Case) -> NamedState | None:
    look = case.look(Look.OPTIMIZER) if case.pair.a.site.phase is Phase.OPTIMIZER else None
    if look is None:
        return None
    slots = [operand.slot for _, operand in look.unmatched(Role.OUTPUT)] + [
        held.a.slot for held in look.differing(Role.OUTPUT)
    ]
    return next((NamedState(slot.name, slot.holds) for slot in slots if slot.holds is Holds.OPTIMIZER), None)


def _differing_scale(case: Case) -> NamedState | None:
    look = case.look(Look.SCALER) if case.pair.kind is Kind.LOSS else None
    return NamedState("scale", Holds.SCALER) if look and look.differing(Role.OUTPUT) else None


def stale_gradients(case: Case) -> Explanation | None:
    fork = case.fork
    if fork is None or case.pair.a.site.phase not in (Phase.BACKWARD, Phase.OPTIMIZER):
        return None
    stale = {side: _from_earlier_pass(case, side, event) for side, event in (("A", case.pair.a), ("B", case.pair.b))}
    found = [(side, event) for side, event in stale.items() if event]
    if len(found) != 1:  # with gradient accumulation, both runs add to an earlier pass
        found = [(side, loss) for side in "AB" if (loss := _extra_pass(case, side))]
    if len(found) != 1:
        return None
    side, writer = found[0]
    what = str(case.state) if case.state else "a parameter's gradient"
    evidence = [
        f"In run {side}, {what} still holds the result of an earlier backward pass, and the new one is added to it.",
        f"Its last writer is the backward pass at {wording.lines(writer.site.stack)}, in step {writer.step}.",
    ]
    return Explanation(
        Cause.STATE_REUSE,
        f"run {side} has stale gradients",
        evidence,
        case.fix("stale gradients"),
        writer.site.stack,
        subject="gradients",
    )


def _extra_pass(case: Case, side: str) -> Event | None:
    """The start of a backward pass that only this run made, and whose result a later pass adds to."""
    assert case.fork is not None
    run, writer = case.runs.side(side), case.fork.writers[side]
    losses = [loss for loss in run.events(writer.step, Kind.LOSS) if loss.index < writer.index]
    backward = [event.index for event in case.fork.unpaired[side] if event.site.phase is Phase.BACKWARD]
    for loss, following in pairwise(losses):
        if case.runs.partner(side, loss.index) is None and any(
            loss.index < each < following.index for each in backward
        ):
            return loss
    return None


def _from_earlier_pass(case: Case, side: str, reader: Event) -> Event | None:
    """The start of a backward pass, before the current one, whose result is still in the gradient."""
    run, fork = case.runs.side(side), case.fork
    assert fork is not None
    losses = [loss for loss in run.events(reader.step, Kind.LOSS) if loss.index < reader.index]
    if not losses:
        return None
    adders = [event for event in fork.unpaired[side] if event.index > losses[-1].index and event.site.op.endswith("_")]
    targets = [
        run.event(event.operands[0].source)
        for event in adders
        if event.operands and event.operands[0].source != NO_EVENT
    ]
    for event in (fork.writers[side], *targets):
        if (event.index < losses[-1].index and event.site.derived and Phase.BACKWARD is event.site.phase) or (
            event in targets and event.index < losses[-1].index
        ):
            return next(
                (loss for loss in reversed(list(run.events(event.step, Kind.LOSS))) if loss.index < event.index), event
            )
    return None


def left_by_other_work(case: Case) -> Explanation | None:
    fork, state = case.fork, case.state
    if fork is None or (state and state.holds is Holds.GRADIENT):
        return None
    readers = {"A": case.pair.a, "B": case.pair.b}
    carried = any(writer.site.derived and writer.step < readers[side].step for side, writer in fork.writers.items())
    carried = carried or any(_changed_by_extra_call(case, side, readers[side]) for side in "AB")
    if not carried and (state is None or case.pair.a.site.op == Look.UPDATE or _being_initialised(case)):
        return None
    # The writer that the other run lacks did the damage. If neither lacks it, the later one did.
    side = max("AB", key=lambda each: _guilt(case, each, readers[each]))
    writer = fork.writers[side]
    other = fork.writers[wording.OTHER[side]]
    what = str(state) if state else f"a {wording.tensor_type(fork.operands.a.slot)} tensor that is carried over"
    evidence = [
        wording.sentence(f"{what} differs when it is read here"),
        f"In run {side} its last writer is {wording.work(writer)} at "
        f"{wording.lines(writer.site.stack)}, in step {writer.step}"
        + (f". Run {wording.OTHER[side]} did not do that work." if fork.unpaired[side] else "."),
        f"In run {wording.OTHER[side]} it was last written at {wording.lines(other.site.stack)}, in step {other.step}.",
    ]
    return Explanation(
        Cause.STATE_REUSE,
        f"earlier work in run {side} changed {what}",
        evidence,
        _fix(case, state),
        writer.site.stack,
        subject=what,
    )


def _guilt(case: Case, side: str, reader: Event) -> tuple[int, ...]:
    assert case.fork is not None
    writer = case.fork.writers[side]
    return bool(case.fork.unpaired[side]), _changed_by_extra_call(case, side, reader), writer.step, writer.site.derived


def _changed_by_extra_call(case: Case, side: str, reader: Event) -> bool:
    """A model call that only this run made wrote in place to a tensor, as in a cache, that a later call reads."""
    assert case.fork is not None
    writer = case.fork.writers[side]
    if not (writer.site.op.endswith("_") and writer.site.phase is Phase.FORWARD):
        return False
    calls = [call for step in {writer.step, reader.step} for call in case.runs.side(side).events(step, Kind.INPUT)]
    own = max((call.index for call in calls if call.index < writer.index), default=None)
    later = any(writer.index < call.index < reader.index for call in calls)
    return later and own is not None and case.runs.partner(side, own) is None


def _being_initialised(case: Case) -> bool:
    return case.fork is not None and all(writer.site.phase is Phase.SETUP for writer in case.fork.writers.values())


def _fix(case: Case, state: NamedState | None) -> list[str]:
    if state and state.holds is Holds.BUFFER and ("running_" in state.name or "moving_" in state.name):
        return case.fix("running statistics")
    return [
        (
            f"Run the extra work on a copy of the model, or save {state.name if state else 'the tensor'} "
            "and whatever else that work changes, and put them back after."
        )
    ]


def seen_between_looks(case: Case) -> Explanation | None:
    """Without ops there is no last writer, but looks show which state differed, and who made an extra call."""
    if case.runs.traced:
        return None
    state = (
        case.state
        if case.state and case.state.holds is Holds.BUFFER
        else _differing_attribute(case) or _missing_optimizer_state(case)
    )
    calls = [(side, call) for side, call in _extra_calls(case)]
    if state is None or not (calls or state.holds is Holds.OPTIMIZER):
        return None
    evidence = [wording.sentence(f"{state} already differs before this point")]
    if calls:
        side, call = calls[-1]
        evidence.append(f"Only run {side} called the model at {wording.lines(call.site.stack)}, in step {call.step}.")
    origin = calls[-1][1].site.stack if calls else ()
    return Explanation(
        Cause.STATE_REUSE, f"earlier work changed {state}", evidence, _fix(case, state), origin, subject=str(state)
    )


def _differing_attribute(case: Case) -> NamedState | None:
    look = case.look(Look.MODEL) if case.pair.kind is Kind.LAYER else None
    held = look.differing(Role.OUTPUT) if look else []
    return NamedState(held[0].name, held[0].a.slot.holds) if held else None


def _extra_calls(case: Case) -> list[tuple[str, Event]]:
    return [
        (side, call)
        for side, root in (("A", case.pair.a), ("B", case.pair.b))
        for step in (root.step - 1, root.step)
        for call in case.runs.side(side).events(step, Kind.INPUT)
        if call.index < root.index and case.runs.partner(side, call.index) is None
    ]


def _drawn_in_set_up(case: Case) -> bool:
    """Weights that the script makes with NumPy enter from outside too, though it made them inside the capture."""
    return case.pair.a.site.phase is Phase.SETUP and any(each.link >= Link.REACHES for each in differing_draws(case))


def differed_at_start(case: Case) -> Explanation | None:
    """The model's state entered from outside: loaded from a file, or made before the recording began."""
    state, runs = case.state, case.runs
    first_look = not runs.traced and case.pair.a.site.op == Look.MODEL and case.pair.a.step == runs.steps[0]
    if state is None or not (case.pair.kind is Kind.ENTRY or first_look):
        return None
    if case.pair.a.step and case.pair.a.step - 1 not in runs.steps:
        evidence = [
            wording.sentence(
                f"{state} already differs in step {case.pair.a.step}, and the steps before it were not recorded"
            )
        ]
        return Explanation(
            Cause.UNEXPLAINED, "the runs parted before the recorded steps", evidence, ["Capture the earlier steps too."]
        )
    if runs.a.run.get("from start") or _drawn_in_set_up(case):
        return None
    evidence = [wording.sentence(f"{state} already differs when the captures begin")]
    if state.holds is not Holds.PARAMETER:
        return Explanation(
            Cause.STATE_REUSE, f"{state} is left from earlier work", evidence, [_START_FRESH], subject=str(state)
        )
    evidence.append("It may have been initialised without a seed, trained earlier, or loaded from another file.")
    fix = ["Build the model inside the capture, so that its initialisation is recorded."]
    return Explanation(
        Cause.UNEXPLAINED,
        "the weights differ before the captures begin",
        evidence,
        fix,
        alternatives=[Cause.RNG, Cause.STATE_REUSE, Cause.DATA],
    )

"""State and weights that a script recorded itself. Equal digests show which record, if any, last gave their values."""

from bisect_repro.comparison.pairs import Operands
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Operand, Role

_STEPS_SEARCHED = 50


def changed_in_one_run(case: Case) -> Explanation | None:
    """One run still holds what both had recorded, or holds the result of work that the other did not do."""
    operands = case.operands
    if operands is None or case.pair.a.site.op in (Look.UPDATE, Look.GRADIENTS):
        return None
    if not (case.state or operands.a.slot.role is Role.INPUT):
        return None
    if any(draw.link >= Link.REACHES for draw in differing_draws(case)):
        return None  # a draw may have decided whether it changed
    writers = {
        side: case.runs.side(side).event(operand.source)
        for side, operand in zip("AB", operands, strict=True)
        if operand.source != NO_EVENT
    }
    for side, writer in writers.items():
        if writer.site.kind is not Kind.STATE and case.runs.partner(side, writer.index) is None:
            return _written_by_extra_work(case, operands, side, writer)
    if not writers or (len(writers) == 2 and case.runs.partner("A", writers["A"].index) == writers["B"].index):
        return None
    # Of two records that both runs made, the later is what the value should still be.
    side, writer = max(writers.items(), key=lambda item: item[1].index)
    reader = case.pair.a if side == "A" else case.pair.b
    if not (case.state or writer.site.kind is Kind.STATE or writer.step < reader.step):
        return None
    return _changed_since(case, operands, side, writer)


def _name(case: Case, operands: Operands) -> str:
    if case.state and case.state.holds is Holds.BUFFER:
        return f"the state {operands.name}"
    return str(case.state) if case.state else f"the input {operands.name} of {wording.work(case.pair.a)}"


def _keep_apart(operands: Operands) -> list[str]:
    return [f"Save {operands.name} before the extra work and put it back after, or do that work on a copy."]


def _written_by_extra_work(case: Case, operands: Operands, side: str, writer: Event) -> Explanation:
    what, stack = _name(case, operands), writer.site.stack
    evidence = [
        f"In run {side}, {what} holds what {wording.work(writer)} gave at {wording.lines(stack)}, "
        f"in step {writer.step}. Run {wording.OTHER[side]} did not do that work."
    ]
    if not case.state:
        fix = [f"Find why only run {side} reaches {wording.line(stack)}."]
        summary = f"only run {side} computes {writer.site.op} here"
        return Explanation(Cause.CONTROL_FLOW, summary, evidence, fix, stack, [Cause.STATE_REUSE])
    summary = f"earlier work in run {side} changed {what}"
    return Explanation(Cause.STATE_REUSE, summary, evidence, _keep_apart(operands), stack, subject=what)


def _changed_since(case: Case, operands: Operands, kept: str, writer: Event) -> Explanation:
    what, side = _name(case, operands), wording.OTHER[kept]
    evidence = [
        f"In run {kept}, {what} still holds the values recorded at {wording.lines(writer.site.stack)}, "
        f"in step {writer.step}.",
        f"In run {side} it does not: something changed it before {wording.line(case.pair.a.site.stack)}.",
    ]
    extra = _extra_work(case, side, writer.step)
    if extra:
        evidence.append(_only_did(side, extra))
    origin = extra.site.stack if extra else ()
    summary = f"earlier work in run {side} changed {what}"
    return Explanation(Cause.STATE_REUSE, summary, evidence, _keep_apart(operands), origin, subject=what)


def differs(case: Case) -> Explanation | None:
    """Neither run's values were recorded before, so the work that made them was not seen."""
    operands, held = case.operands, case.state
    if operands is None or held is None or case.pair.a.site.op != Look.MODEL:
        return None
    what, earlier = _name(case, operands), _earlier_look(case, operands.a)
    if earlier is None:
        return _differs_at_first_look(case, what, held.holds)
    evidence = [
        wording.sentence(
            f"{what} agreed at {wording.line(earlier.site.stack)} in step {earlier.step}, and differs here"
        )
    ]
    for side in "AB":
        if extra := _extra_work(case, side, earlier.step):
            evidence.append(_only_did(side, extra))
            summary = f"earlier work in run {side} changed {what}"
            return Explanation(
                Cause.STATE_REUSE, summary, evidence, _keep_apart(operands), extra.site.stack, subject=what
            )
    if held.holds is Holds.PARAMETER:
        fix = ["Record the gradients, and pass the updated weights when the step ends, to see which part differs."]
        alternatives = [Cause.CONFIG, Cause.STATE_REUSE]
        return Explanation(Cause.UNEXPLAINED, "the weights were updated differently", evidence, fix, (), alternatives)
    evidence.append("Everything recorded in between agrees, so work that was not recorded changed it.")
    fix = [f"Look for work that only one run does on {held.name}, such as an evaluation. Record it after each change."]
    return Explanation(Cause.STATE_REUSE, f"earlier work changed {what}", evidence, fix, uncertain=True, subject=what)


def _differs_at_first_look(case: Case, what: str, holds: Holds) -> Explanation:
    evidence = [wording.sentence(f"{what} already differs when it is first recorded")]
    fix = ["Build it anew for each run, from a seeded generator, and remove any checkpoint that the last run left."]
    if holds is Holds.PARAMETER:
        evidence.append("It may come from a generator that was not observed, from earlier training, or from a file.")
        alternatives = [Cause.RNG, Cause.STATE_REUSE, Cause.DATA]
        return Explanation(Cause.UNEXPLAINED, "the weights differ from the start", evidence, fix, (), alternatives)
    return Explanation(
        Cause.STATE_REUSE, f"{what} is left from earlier work", evidence, fix, (), [Cause.RNG, Cause.DATA], subject=what
    )


def _earlier_look(case: Case, operand: Operand) -> Event | None:
    step = case.pair.a.step
    for each in range(step, max(step - _STEPS_SEARCHED, -1), -1):
        for look in reversed(list(case.runs.a.events(each, Kind.STATE))):
            held = ((slot.name, slot.holds) for slot in look.site.slots)
            if look.index < case.pair.a.index and (operand.slot.name, operand.slot.holds) in held:
                return look
    return None


def _extra_work(case: Case, side: str, since: int) -> Event | None:
    """The latest record before the root that only this run made."""
    root = case.pair.a if side == "A" else case.pair.b
    extra = [
        event
        for step in range(max(since, root.step - 1), root.step + 1)
        for event in case.runs.side(side).events(step, Kind.RECORD, Kind.LAYER)
        if event.index < root.index and case.runs.partner(side, event.index) is None
    ]
    return extra[-1] if extra else None


def _only_did(side: str, work: Event) -> str:
    return f"Only run {side} computed {wording.work(work)} at {wording.lines(work.site.stack)}, in step {work.step}."

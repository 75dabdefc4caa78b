"""A generator whose state is a value that the script passes around, as JAX's keys are."""

from dataclasses import replace
from itertools import pairwise, takewhile

from bisect_repro.comparison.roots import Fork
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation, Suspect
from bisect_repro.diagnosis.outside import Link, differing_draws
from bisect_repro.diagnosis.seeding import explain_draw
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Role, Seeding, Tag

_NAME = "a random key"


def differing_key(case: Case) -> Explanation | None:
    if not (_is_about_a_key(case) or _becomes_a_key(case)):
        return None
    if case.fork:
        explanation = _other_history(case, case.fork)
    elif case.root.untraced:
        evidence = [f"{wording.work(case.pair.a)} was given a different {case.root.untraced.name} in each run."]
        fix = ["Capture both runs with --level ops to see where the key comes from."]
        explanation = Explanation(Cause.RNG, f"{_NAME} differs", evidence, fix, subject=_NAME)
    else:
        explanation = _made_differently(case)
    return replace(explanation, evidence=explanation.evidence + _first_use(case))


def _is_about_a_key(case: Case) -> bool:
    pair = case.pair
    if case.fork or case.root.untraced:
        return case.operands is not None and case.operands.a.slot.holds is Holds.KEY
    made = pair.differing(Role.OUTPUT) if pair.kind is not Kind.CALL else []
    changed = pair.kind is Kind.ENTRY or pair.differing_arguments()
    return bool(changed) and any(each.a.slot.holds is Holds.KEY for each in (*pair.differing(Role.SCALAR), *made))


def _becomes_a_key(case: Case) -> bool:
    """A counter or a seed is converted, sliced or incremented on its way into a key."""
    if not (case.fork or case.pair.kind is Kind.ENTRY or case.pair.differing_arguments()):
        return False
    for writer, reader in pairwise((case.pair, *case.root.leads_to)):
        if writer.kind is Kind.CALL or any(is_inexact(out.a.slot.dtype) for out in writer.of_role(Role.OUTPUT)):
            break
        reads = [read for read in reader.differing(Role.INPUT) if read.a.source == writer.a.index]
        if any(each.a.slot.holds is Holds.KEY for each in (*reads, *writer.differing(Role.OUTPUT))):
            return True
    return False


def _made_differently(case: Case) -> Explanation:
    pair = case.pair
    stack, changes = pair.a.site.stack, pair.differing_arguments()
    line, seeds = wording.line(stack), pair.kind is Kind.OP and any(name == "seed" for name, _, _ in changes)
    evidence = [
        f"{wording.work(pair.a)} was given {'the seed' if seeds else 'a number that is'} {wording.both(a, b)}."
        for _, a, b in changes[:1]
    ] or [f"The values that a key is made from enter at {line}, and differ."]
    draws = differing_draws(case)
    if draws and draws[0].link >= Link.REACHES:
        drawn = explain_draw(case, draws[0].draw)
        return replace(drawn, evidence=[*evidence, "That was itself drawn.", *drawn.evidence])
    if seeds:
        suspects = [Suspect(_NAME, stack, Seeding.SEEDED)]
        fix = [f"Pass the same seed in both runs at {line}."]
        return Explanation(Cause.RNG, f"{_NAME} was seeded differently", evidence, fix, subject=line, suspects=suspects)
    fix = [f"Make the key at {line} from values that are the same in both runs, such as a fixed seed and the step."]
    return Explanation(Cause.RNG, f"{_NAME} is made from a value that differs", evidence, fix, subject=line)


def _other_history(case: Case, fork: Fork) -> Explanation:
    extra = {side: events for side, events in fork.unpaired.items() if events}
    opening = f"{wording.work(case.pair.a)} at {wording.line(case.pair.a.site.stack)} gets a different key in each run."
    if len(extra) != 1:
        places = [f"{wording.line(writer.site.stack)} (step {writer.step})" for writer in fork.writers.values()]
        stack = fork.writers["B"].site.stack
        fix = ["Derive the key in the same way in both runs."]
        evidence = [opening, f"It comes from {wording.both(*places)}."]
        return Explanation(Cause.RNG, "the runs use keys of different origin", evidence, fix, stack, subject=_NAME)
    ((side, events),) = extra.items()
    work = next((event for event in events if Tag.RANDOM in event.site.tags), events[0])
    work = _really_extra(case, side, work)
    evidence = [
        opening,
        f"Only run {side} advanced it, with {wording.work(work)} at {wording.lines(work.site.stack)}, "
        f"in step {work.step}. That shifts every later draw.",
    ]
    fix = ["Give that work a key of its own, and leave the one used for training as it is."]
    summary = f"an extra draw in run {side} shifted {_NAME}"
    return Explanation(Cause.RNG, summary, evidence, fix, work.site.stack, subject=_NAME)


def _really_extra(case: Case, side: str, unpaired: Event) -> Event:
    """An extra split does to the key just what the other run's next split does, so those two get paired.

    The extra one is then the paired one, if its partner is from the line of the split that was left over.
    """
    found = event = unpaired
    while (source := _source_of_key(event)) != NO_EVENT and (other := case.runs.partner(side, source)) is not None:
        event, partner = case.runs.side(side).event(source), case.runs.side("A" if side == "B" else "B").event(other)
        if _frames_shared(partner, unpaired) <= _frames_shared(event, unpaired):
            break
        found = event if Tag.RANDOM in event.site.tags else found
    return found


def _source_of_key(event: Event) -> int:
    return next((read.source for read in event.of_role(Role.INPUT) if read.slot.holds is Holds.KEY), NO_EVENT)


def _frames_shared(one: Event, other: Event) -> int:
    """From the innermost outwards, and by their text, since the script may have been edited between the runs."""
    frames = zip(one.site.stack, other.site.stack, strict=False)
    return sum(1 for _ in takewhile(lambda both: both[0].source == both[1].source, frames))


def _first_use(case: Case) -> list[str]:
    """Where the key stops being only a key."""
    for pair in case.root.leads_to:
        made = pair.of_role(Role.OUTPUT) if pair.kind in (Kind.OP, Kind.CALL) else []
        reads_key = any(read.a.slot.holds is Holds.KEY for read in pair.differing(Role.INPUT))
        if reads_key and any(out.a.slot.holds is not Holds.KEY for out in made):
            return [f"{wording.work(pair.a)} at {wording.lines(pair.a.site.stack)} draws from it."]
    return []

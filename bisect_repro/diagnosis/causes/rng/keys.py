"""A generator whose state is a value that the script passes around, as a random key is."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands
from bisect_repro.comparison.roots import Fork
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.draws import blame_draw
from bisect_repro.diagnosis.causes.rng.seeds import seed_remedies
from bisect_repro.diagnosis.evidence.arguments import Change, changes_of
from bisect_repro.diagnosis.evidence.draws import draws_through_python, has_traced_draw
from bisect_repro.diagnosis.evidence.programs import Traced
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support, Suspect
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Role, Seeding, Stack, Tag
from bisect_repro.trace.facts import Argument

_KEY = "a random key"


@rule(*AT_A_ROOT)
def key_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    if not (_is_about_a_key(symptom) or _becomes_a_key(symptom)):
        return
    if symptom.just_resumed and symptom.state:  # the checkpoint should have held it
        return
    if symptom.fork:
        yield _other_history(symptom, symptom.fork)
    elif symptom.untraced:
        yield Hypothesis(Cause.RNG, Support.OBSERVED, GivenOtherKey(symptom.untraced.name), subject=_KEY)
    else:
        yield _made_differently(symptom)


def _is_about_a_key(symptom: Symptom) -> bool:
    pair = symptom.pair
    if symptom.fork or symptom.untraced:
        return symptom.operands is not None and _is_key(symptom.operands)
    if pair.kind is not Kind.ENTRY and not pair.differing_arguments():
        return False
    made = [] if pair.kind is Kind.CALL else pair.differing(Role.OUTPUT)
    return any(map(_is_key, (*pair.differing(Role.SCALAR), *made)))


def _is_key(operands: Operands) -> bool:
    return operands.a.slot.holds is Holds.KEY


def _becomes_a_key(symptom: Symptom) -> bool:
    """Whether a counter or a seed is only converted, sliced or incremented on its way into a key."""
    root = symptom.pair
    if not (symptom.fork or root.kind is Kind.ENTRY or root.differing_arguments()):
        return False
    for writer, reader in pairwise((root, *symptom.root.leads_to)):
        if writer.kind is Kind.CALL or any(is_inexact(out.a.slot.dtype) for out in writer.of_role(Role.OUTPUT)):
            return False
        passed_on = [read for read in reader.differing(Role.INPUT) if read.a.source == writer.a.index]
        if any(map(_is_key, (*passed_on, *writer.differing(Role.OUTPUT)))):
            return True
    return False


def _first_use(symptom: Symptom) -> list[str]:
    """Says where the key stops being only a key."""
    for pair in symptom.root.leads_to:
        if pair.kind not in (Kind.OP, Kind.CALL) or not any(map(_is_key, pair.differing(Role.INPUT))):
            continue
        if not all(map(_is_key, pair.of_role(Role.OUTPUT))):
            return [f"{wording.work(pair.a)} at {wording.lines(pair.a.site.stack)} draws from it."]
    return []


class GivenOtherKey(NamedTuple):
    argument: str

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"{wording.work(symptom.event)} was given a different {self.argument} in each run."]
        fix = wording.record_ops(symptom.advice, "where the key comes from")
        return Story(f"{_KEY} differs", evidence + _first_use(symptom), fix)


class MadeDifferently(NamedTuple):
    number: Change | None  # None if it is made from an array
    is_seed: bool

    def tell(self, symptom: Symptom) -> Story:
        line = wording.line(symptom.stack)
        if self.number is None:
            seen = f"The values that a key is made from enter at {line}, and differ."
        else:
            what = "the seed" if self.is_seed else "a number that is"
            seen = f"{wording.work(symptom.event)} was given {what} {wording.both(self.number.a, self.number.b)}."
        evidence = [seen, *_first_use(symptom)]
        if self.is_seed:
            return Story(f"{_KEY} was seeded differently", evidence, [f"Pass the same seed in both runs at {line}."])
        fix = f"Make the key at {line} from values that are the same in both runs, such as a fixed seed and the step."
        return Story(f"{_KEY} is made from a value that differs", evidence, [fix])


def _made_differently(symptom: Symptom) -> Hypothesis:
    drawn = draws_through_python(symptom, [symptom.stack])
    if drawn and drawn[0].link >= Link.TRACED:
        # That the key differs is seen. Only that its number comes from this draw may be a guess.
        by_name = drawn[0].link is Link.TRACED
        return replace(blame_draw(symptom, drawn[0]), support=Support.OBSERVED, partial=by_name)
    changes = changes_of(symptom.pair)
    is_seed = symptom.kind is Kind.OP and any(change.name == Argument.SEED for change in changes)
    facts = MadeDifferently(changes[0] if changes else None, is_seed)
    hypothesis = Hypothesis(Cause.RNG, Support.OBSERVED, facts, subject=wording.line(symptom.stack))
    return _seeded_at(symptom, hypothesis, symptom.stack) if is_seed else hypothesis


def _seeded_at(symptom: Symptom, hypothesis: Hypothesis, stack: Stack) -> Hypothesis:
    suspects = (Suspect(_KEY, stack, Seeding.SEEDED),)
    return replace(hypothesis, suspects=suspects, remedies=seed_remedies(symptom, suspects), independent=True)


def _gets_another_key(symptom: Symptom) -> str:
    return f"{wording.work(symptom.event)} at {wording.line(symptom.stack)} gets a different key in each run."


class OtherOrigins(NamedTuple):
    a: Event
    b: Event

    def tell(self, symptom: Symptom) -> Story:
        origins = wording.both(wording.line_and_step(self.a), wording.line_and_step(self.b))
        evidence = [_gets_another_key(symptom), f"It comes from {origins}.", *_first_use(symptom)]
        fix = "Derive the key in the same way in both runs."
        return Story("the runs use keys of different origin", evidence, [fix])


class ExtraSplit(NamedTuple):
    side: str
    split: Event

    def tell(self, symptom: Symptom) -> Story:
        where = f"{wording.lines(self.split.site.stack)}, in step {self.split.step}"
        advanced = f"Only run {self.side} advanced it, with {wording.work(self.split)} at {where}."
        evidence = [_gets_another_key(symptom), f"{advanced} That shifts every later draw.", *_first_use(symptom)]
        fix = "Give that work a key of its own, and leave the one used for training as it is."
        return Story(f"an extra draw in run {self.side} shifted {_KEY}", evidence, [fix])


def _other_history(symptom: Symptom, fork: Fork) -> Hypothesis:
    sides = [side for side, events in fork.unpaired.items() if events]
    if len(sides) != 1:
        origins = OtherOrigins(fork.writers["A"], fork.writers["B"])
        return Hypothesis(Cause.RNG, Support.OBSERVED, origins, origins.b.site.stack, _KEY)
    side, events = sides[0], fork.unpaired[sides[0]]
    left_over = next((event for event in events if Tag.RANDOM in event.site.tags), events[0])
    split = _really_extra(symptom.runs, side, left_over)
    return Hypothesis(Cause.RNG, Support.OBSERVED, ExtraSplit(side, split), split.site.stack, _KEY)


def _really_extra(runs: Runs, side: str, left_over: Event) -> Event:
    """An extra split does to the key just what the other run's next split does, so those two get paired.

    The extra one is then the paired one, if its partner is from the line of the split that was left over.
    """
    extra = event = left_over
    while (source := _source_of_key(event)) != NO_EVENT:
        partner_index = runs.partner(side, source)
        if partner_index is None:
            break
        event, partner = runs.side(side).event(source), runs.side(OTHER[side]).event(partner_index)
        if _frames_shared(partner, left_over) <= _frames_shared(event, left_over):
            break
        if Tag.RANDOM in event.site.tags:
            extra = event
    return extra


def _source_of_key(event: Event) -> int:
    return next((read.source for read in event.of_role(Role.INPUT) if read.slot.holds is Holds.KEY), NO_EVENT)


def _frames_shared(one: Event, other: Event) -> int:
    """From the innermost outwards, and by their text, since the script may have been edited between the runs."""
    shared = 0
    for own, others in zip(one.site.stack, other.site.stack, strict=False):
        if own.source != others.source:
            break
        shared += 1
    return shared


class KeyFromOtherConstant(NamedTuple):
    made_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        fix = f"Make the key at {wording.line(self.made_at)} from the same numbers in both runs."
        return Story(f"{_KEY} is made from a value that differs", opening(symptom), [fix])


@rule(Shape.OTHER_PROGRAM)
def key_compiled_in(symptom: Symptom) -> Iterator[Hypothesis]:
    """A key is made inside a compiled function, from a number that was fixed when the function was traced."""
    program = symptom.program
    if program is None or program.what is not Traced.KEY:
        return
    if not has_traced_draw(symptom):
        hypothesis = Hypothesis(Cause.RNG, Support.OBSERVED, KeyFromOtherConstant(program.stack), program.stack)
        yield _seeded_at(symptom, hypothesis, program.stack)


RULES = (key_differs, key_compiled_in)

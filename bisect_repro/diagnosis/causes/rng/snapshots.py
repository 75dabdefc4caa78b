"""A generator whose draws were not seen, only its state at each of a script's own records."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.histories import Parting
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.reasons import Reason
from bisect_repro.diagnosis.evidence import records, work
from bisect_repro.diagnosis.evidence.seeding import parting_of
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support, Suspect
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import NO_EVENT, Event, Role, Seeding
from bisect_repro.trace.reader import Reader

_MAX_STATES = 1_000


def _since_last_record(run: Reader, snapshot: Event) -> str:
    before, here = records.line_of_record_before(run, snapshot), snapshot.site.stack
    if before and before[:1] != here[:1]:
        return f"between {wording.line(before)} and {wording.line(here)}"
    return f"before {wording.line(here)}"


def _left_in_two_states(runs: Runs, generator: str, snapshot: Pair) -> str:
    when = _since_last_record(runs.a, snapshot.a)
    return f"Both runs drew from {generator} {when}, and left it in different states."


class NeverAgreed(NamedTuple):
    generator: str
    snapshot: Pair

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            _left_in_two_states(symptom.runs, self.generator, self.snapshot),
            "Its state has differed ever since it was first seen.",
        ]
        fix = symptom.advice.fix(Topic.SEED, self.generator)
        return Story(f"{self.generator} is unseeded, or seeded differently", evidence, fix)


class Parted(NamedTuple):
    generator: str
    snapshot: Pair
    side: str | None  # the run that drew more, if only one drew there
    at: Event

    def tell(self, symptom: Symptom) -> Story:
        when = f"{_since_last_record(symptom.run(self.side or 'A'), self.at)}, in step {self.at.step}"
        if self.side:
            summary = f"an extra draw in run {self.side} shifted {self.generator}"
            parted = f"Only run {self.side} drew from it or seeded it {when}."
        else:
            summary = f"the runs drew different amounts from {self.generator}, or seeded it apart"
            parted = f"Its state agreed until then, and parted {when}."
        fix = "Give any draw that only one run makes there a generator of its own, and use the same seeds in both runs."
        return Story(summary, [_left_in_two_states(symptom.runs, self.generator, self.snapshot), parted], [fix])


def reason_for_snapshot(runs: Runs, snapshot: Pair) -> Reason:
    parting = parting_of(runs, snapshot)
    generator = parting.generator
    first = _first_differing(runs, parting) or snapshot
    if _earlier_states(runs.a, first.a, generator).isdisjoint(_earlier_states(runs.b, first.b, generator)):
        return Reason(NeverAgreed(generator, snapshot), generator, suspect=Suspect(generator, (), Seeding.UNKNOWN))
    for side, history in parting.sides():
        for event in history.draws:
            if work.is_extra(runs, side, event) and event.index < work.event_of(first, side).index:
                return Reason(Parted(generator, snapshot, side, event), generator, event.site.stack)
    return Reason(Parted(generator, snapshot, None, first.a), generator, first.a.site.stack)


def _first_differing(runs: Runs, parting: Parting) -> Pair | None:
    for event in parting.a.draws:
        partner = runs.partner("A", event.index)
        if partner is not None and (pair := runs.pair(event.index, partner)).differing(Role.GENERATOR):
            return pair
    return None


def _earlier_states(run: Reader, snapshot: Event, generator: str) -> set[int]:
    states = run.noted.first_states(generator)
    state = snapshot.of_role(Role.GENERATOR)[0]
    while len(states) < _MAX_STATES and state.source != NO_EVENT:
        state = run.event(state.source).of_role(Role.GENERATOR)[0]
        states.add(state.digest)
    return states


class MovedJustBefore(NamedTuple):
    side: str
    snapshot: Event
    in_one_run: bool

    def tell(self, symptom: Symptom) -> Story:
        generator = self.snapshot.operands[0].slot.name
        when = _since_last_record(symptom.run(self.side), self.snapshot)
        if self.in_one_run:
            seen = f"Only run {self.side} drew from {generator} {when}."
        else:
            seen = f"A draw from {generator} {when} differs too."
        return Story(f"{generator} moved just before this record", [seen])


@rule(*AT_A_ROOT)
def moved_just_before(symptom: Symptom) -> Iterator[Hypothesis]:
    """Name, as an alternative, a generator that moved differently just before a script's own record.

    A draw that only one run made, or that has long differed to no effect, is a doubt and no more.
    """
    if not symptom.by_hand:
        return
    runs = symptom.runs
    for side in "AB":
        for snapshot in records.snapshots_just_before(runs.side(side), symptom.event_in(side)):
            partner = runs.partner(side, snapshot.index)
            if (
                partner is None
                or runs.side(OTHER[side]).event(partner).operands[0].digest != snapshot.operands[0].digest
            ):
                yield Hypothesis(Cause.RNG, Support.REMOTE, MovedJustBefore(side, snapshot, partner is None))
                return


RULES = (moved_just_before,)

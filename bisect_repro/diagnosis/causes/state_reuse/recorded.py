"""State that a script recorded itself. Equal digests show which record, if any, last gave its values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import records
from bisect_repro.diagnosis.evidence.draws import has_traced_draw
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import holds_result_of, name_of_record
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.events import Event, Holds, Kind, Stack


def _keep_apart(symptom: Symptom) -> list[str]:
    assert symptom.operands is not None
    return [f"Save {symptom.operands.name} before the extra work and put it back after, or do that work on a copy."]


def _changed_in(symptom: Symptom, side: str) -> str:
    return f"earlier work in run {side} changed {name_of_record(symptom)}"


def _only_did(side: str, record: Event) -> str:
    where = f"{wording.lines(record.site.stack)}, in step {record.step}"
    return f"Only run {side} computed {wording.work(record)} at {where}."


def _propose(symptom: Symptom, facts: Facts, origin: Stack, support: Support) -> Hypothesis:
    """Make a hypothesis of reused state. It is weaker beside a differing draw, which may have decided the change."""
    if has_traced_draw(symptom):
        support = Support.BARE
    return Hypothesis(Cause.STATE_REUSE, support, facts, origin, name_of_record(symptom))


class HoldsExtraResult(NamedTuple):
    side: str
    record: Event

    def tell(self, symptom: Symptom) -> Story:
        evidence = [holds_result_of(symptom, self.side, self.record)]
        return Story(_changed_in(symptom, self.side), evidence, _keep_apart(symptom))


class ChangedSinceRecord(NamedTuple):
    unchanged_in: str
    record: Event
    extra: Event | None

    def tell(self, symptom: Symptom) -> Story:
        side = OTHER[self.unchanged_in]
        recorded = f"the values recorded at {wording.lines(self.record.site.stack)}, in step {self.record.step}"
        evidence = [
            f"In run {self.unchanged_in}, {name_of_record(symptom)} still holds {recorded}.",
            f"In run {side} it does not: something changed it before {wording.line(symptom.stack)}.",
        ]
        if self.extra:
            evidence.append(_only_did(side, self.extra))
        return Story(_changed_in(symptom, side), evidence, _keep_apart(symptom))


@rule(*AT_A_ROOT)
def changed_in_one_run(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect recorded state that holds the result of work that only one run did."""
    if symptom.arguments:
        return
    if extra_writer := records.extra_writer(symptom):
        if symptom.state:
            side, record = extra_writer
            yield _propose(symptom, HoldsExtraResult(side, record), record.site.stack, Support.CONSISTENT)
        return
    if unchanged := _record_still_held(symptom):
        side, record = unchanged
        extra = records.extra_record_since(symptom, OTHER[side], record.step)
        origin = extra.site.stack if extra else ()
        yield _propose(symptom, ChangedSinceRecord(side, record, extra), origin, Support.CONSISTENT)


def _record_still_held(symptom: Symptom) -> tuple[str, Event] | None:
    last = records.last_records(symptom)
    if not last or (len(last) == 2 and symptom.runs.partner("A", last["A"].index) == last["B"].index):
        return None
    # Of two records that both runs made, the later is what the value should still be.
    side, record = max(last.items(), key=lambda item: item[1].index)
    from_earlier_step = record.step < symptom.event_in(side).step
    is_carried = symptom.state is not None or record.site.kind is Kind.STATE or from_earlier_step
    return (side, record) if is_carried else None


class ChangedSinceLook(NamedTuple):
    look: Event
    extra: tuple[str, Event] | None

    def tell(self, symptom: Symptom) -> Story:
        name = name_of_record(symptom)
        agreed = f"{name} agreed at {wording.line(self.look.site.stack)} in step {self.look.step}"
        evidence = [wording.sentence(f"{agreed}, and differs here")]
        if self.extra:
            side, record = self.extra
            return Story(_changed_in(symptom, side), [*evidence, _only_did(side, record)], _keep_apart(symptom))
        evidence.append("Everything recorded in between agrees, so work that was not recorded changed it.")
        fix = "Look for work that only one run does on it, such as an evaluation. Record it after each change."
        return Story(f"earlier work changed {name}", evidence, [fix])


class DiffersAtFirstLook:
    def tell(self, symptom: Symptom) -> Story:
        name = name_of_record(symptom)
        evidence = [wording.sentence(f"{name} already differs when it is first recorded")]
        fix = "Build it anew for each run, from a seeded generator, and remove any checkpoint that the last run left."
        return Story(f"{name} is left from earlier work", evidence, [fix])


@rule(Shape.CARRIED_STATE)
def recorded_state_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect recorded state that unrecorded work changed. For weights, that work may be the update itself."""
    if not symptom.by_hand or symptom.state is None:
        return
    is_weights = symptom.state.holds is Holds.PARAMETER
    look = records.earlier_look(symptom)
    if look is None:
        if not is_weights:
            hypothesis = _propose(symptom, DiffersAtFirstLook(), (), Support.BARE)
            yield replace(hypothesis, also_fits=(Cause.RNG, Cause.DATA))
        return
    for side in "AB":
        if extra := records.extra_record_since(symptom, side, look.step):
            yield _propose(symptom, ChangedSinceLook(look, (side, extra)), extra.site.stack, Support.BARE)
            return
    if not is_weights:
        yield replace(_propose(symptom, ChangedSinceLook(look, None), (), Support.BARE), partial=True)


RULES = (changed_in_one_run, recorded_state_differs)

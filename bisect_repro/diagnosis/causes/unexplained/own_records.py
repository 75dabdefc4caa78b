"""No cause fits a difference in what a script recorded itself."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.unexplained.recorded_work import MADE_BEFORE, NOTHING_FITS
from bisect_repro.diagnosis.evidence import records
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import missing_parts
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.events import Holds, Kind, Look, Role


class Missing(Enum):
    """What a script has left out of its own records."""

    PARTS = auto()
    FIRST_WEIGHTS = auto()
    UPDATE_BETWEEN_LOOKS = auto()
    COMPUTATION = auto()
    SOURCE_OF_INPUT = auto()
    BACKWARD_PASS = auto()
    UPDATE = auto()
    INPUTS = auto()


_COULD_BE = {
    Missing.FIRST_WEIGHTS: MADE_BEFORE,
    Missing.UPDATE_BETWEEN_LOOKS: (Cause.CONFIG, Cause.STATE_REUSE),
    Missing.SOURCE_OF_INPUT: (Cause.DATA, Cause.STATE_REUSE),
}


@rule(*AT_A_ROOT)
def nothing_in_the_records_fits(symptom: Symptom) -> Iterator[Hypothesis]:
    if not symptom.by_hand:
        return
    missing = _missing_from_records(symptom)
    is_rounding = symptom.size is not None and symptom.size.is_rounding()
    also_fits = (Cause.ATOMIC_REDUCTION,) if is_rounding else _COULD_BE.get(missing, ())
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, UnexplainedRecord(missing, is_rounding), also_fits=also_fits)


def _missing_from_records(symptom: Symptom) -> Missing:
    site, state = symptom.pair.a.site, symptom.state
    if symptom.operands is None:
        return Missing.PARTS
    if symptom.shape is Shape.CARRIED_STATE:
        return Missing.UPDATE_BETWEEN_LOOKS if records.earlier_look(symptom) else Missing.FIRST_WEIGHTS
    if symptom.shape is Shape.SAME_INPUTS:
        return Missing.COMPUTATION
    if symptom.operands.a.slot.role is Role.INPUT:
        return Missing.SOURCE_OF_INPUT
    if site.kind is Kind.GRADIENT or (state and state.holds is Holds.GRADIENT):
        return Missing.BACKWARD_PASS
    return Missing.UPDATE if site.op == Look.UPDATE else Missing.INPUTS


# For each thing that can be missing: the summary, what was seen, and what to record.
_WORDS = {
    Missing.FIRST_WEIGHTS: (
        "the weights differ from the start",
        "{what} already differs when it is first recorded. It may come from a generator that was not observed, "
        "from earlier training, or from a file",
        "Build it anew for each run, from a seeded generator, and remove any checkpoint that the last run left.",
    ),
    Missing.UPDATE_BETWEEN_LOOKS: (
        "the weights were updated differently",
        "{what} agreed when it was last recorded, and differs here",
        "Record the gradients, and pass the updated weights when the step ends, to see which part differs.",
    ),
    Missing.COMPUTATION: (
        NOTHING_FITS,
        "the named inputs of {work} are identical in both runs, and its result is not",
        "Look at the code that computes it, above {line}, and for an input that is not named there.",
    ),
    Missing.SOURCE_OF_INPUT: (
        NOTHING_FITS,
        "the input {name} of {work} differs, and no earlier record does",
        "Record {name} where it is made: as data, as state, or with its own inputs.",
    ),
    Missing.BACKWARD_PASS: (
        NOTHING_FITS,
        "{what} differs, and nothing recorded before it does",
        "Look at the loss and the backward pass before {line}, and for gradients left from earlier work.",
    ),
    Missing.UPDATE: (
        NOTHING_FITS,
        "{what} differs, and nothing recorded before it does",
        "Record the gradients, the optimizer's state and its hyperparameters before {line}.",
    ),
    Missing.INPUTS: (
        NOTHING_FITS,
        "{what} differs, and nothing recorded before it does",
        "Name its inputs at {line}, and record the data and the state that it depends on.",
    ),
}


class UnexplainedRecord(NamedTuple):
    missing: Missing
    is_rounding: bool

    def tell(self, symptom: Symptom) -> Story:
        pair, line = symptom.pair, wording.line(symptom.stack)
        if symptom.operands is None:
            fix = f"Find what decides the keys or the length of {pair.a.site.op} at {line}."
            return Story(f"{pair.a.site.op} has other parts in each run", missing_parts(symptom), [fix])
        what = wording.tensor(pair, symptom.operands)
        words = {"what": what, "work": wording.work(pair.a), "name": symptom.operands.name, "line": line}
        summary, seen, fix = _WORDS[self.missing]
        evidence = [wording.sentence(seen.format_map(words))]
        if self.is_rounding:
            evidence.append("The difference is of the size of rounding, as when a sum is taken in another order.")
        return Story(summary, evidence, [fix.format_map(words)])


RULES = (nothing_in_the_records_fits,)

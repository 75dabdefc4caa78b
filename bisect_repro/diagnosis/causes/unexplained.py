"""No cause fits. What is left is to say exactly what was seen, and what would show more."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.custom_kernels import kernel_differs
from bisect_repro.diagnosis.evidence import records, work
from bisect_repro.diagnosis.evidence.estimators import is_estimator_call
from bisect_repro.diagnosis.evidence.programs import differs_only_when_compiled, unseen_inputs
from bisect_repro.diagnosis.evidence.settings import differing_settings
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import cudnn_not_involved
from bisect_repro.diagnosis.openings import missing_parts, opening
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.events import Holds, Kind, Look, Note, Role
from bisect_repro.trace.facts import Fact

INFO = CauseInfo(Cause.UNEXPLAINED, "something that was not recorded", may_follow=True)
_SUMMARY = "no known cause fits the evidence"
_MADE_BEFORE = (Cause.RNG, Cause.STATE_REUSE, Cause.DATA)


def whatever_is_left(symptom: Symptom) -> Iterator[Hypothesis]:
    """Always proposes one hypothesis, so that failing to explain a difference never hides it."""
    facts, also_fits = _about_a_record(symptom) if symptom.by_hand else _about_recorded_work(symptom)
    yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, facts, also_fits=also_fits)


def _about_recorded_work(symptom: Symptom) -> tuple[Facts, tuple[Cause, ...]]:
    if symptom.shape is Shape.BEFORE_RECORDING:
        if work.follows_unrecorded_steps(symptom.runs, symptom.pair.a):
            return PartedInUnrecordedSteps(), ()
        return WeightsDifferBeforehand(), _MADE_BEFORE
    if is_estimator_call(symptom.pair.a):
        unread = unseen_inputs(symptom.pair)
        return WithinEstimator(unread), (Cause.RNG, Cause.DATA) if unread else ()
    if symptom.pair.kind is Kind.CALL and (unseen := unseen_inputs(symptom.pair)):
        return UnseenInputs(unseen), (Cause.RNG, Cause.DATA)
    if symptom.in_result and symptom.shape is Shape.UNTRACED:
        return OnlyTheResultDiffers(), ()
    return NothingFits(differs_only_when_compiled(symptom.runs, symptom.root)), ()


class PartedInUnrecordedSteps:
    def tell(self, symptom: Symptom) -> Story:
        seen = f"{symptom.state} already differs in step {symptom.pair.a.step}"
        evidence = [wording.sentence(f"{seen}, and the steps before it were not recorded")]
        return Story("the runs parted before the recorded steps", evidence, ["Capture the earlier steps too."])


class WeightsDifferBeforehand:
    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            wording.sentence(f"{symptom.state} already differs when the captures begin"),
            "It may have been initialised without a seed, trained earlier, or loaded from another file.",
        ]
        fix = "Build the model inside the capture, so that its initialisation is recorded."
        return Story("the weights differ before the captures begin", evidence, [fix])


class OnlyTheResultDiffers:
    def tell(self, symptom: Symptom) -> Story:
        what = wording.tensor(symptom.pair, symptom.operands) if symptom.operands else wording.work(symptom.pair.a)
        evidence = [
            wording.sentence(f"{what} differs, and nothing recorded before it does"),
            "Work outside the model and the optimizer can do that: averaging, pruning, or loading other weights.",
        ]
        if symptom.stack and symptom.pair.a.site.op in (Look.FINAL, Look.COPY):
            evidence.append(f"{wording.line(symptom.stack)} is where that model was made.")
        if symptom.runs.traced:
            fix = "Look for code that computes or writes it with NumPy, in plain Python or in another thread."
        else:
            fix = "Capture both runs with --level ops to see that work."
        return Story("a result differs, though the recorded training agrees", evidence, [fix])


class UnseenInputs(NamedTuple):
    names: list[str]

    def tell(self, symptom: Symptom) -> Story:
        fix = f"Move the {wording.listing(self.names)} out of the compiled call, and capture both runs again."
        return Story("the call depends on values that were not observed", opening(symptom), [fix])


class WithinEstimator(NamedTuple):
    unread: list[str]

    def tell(self, symptom: Symptom) -> Story:
        call = symptom.pair.a
        if self.unread:
            fix = f"Record the values behind {wording.listing(self.unread)} with run.data, to see whether they differ."
            return Story("the call depends on values that were not observed", opening(symptom), [fix])
        if call.setting(Fact.WORKERS) != 1:
            fix = "Capture both runs with n_jobs=1 there, to see the calls and the draws within it."
        elif call.setting(Fact.PACKAGE) is None:
            fix = f"Look in {call.site.op} for what else it reads: a set, the clock, a file or a global variable."
        else:
            fix = "Look at any function that it was given, and at its own settings for seeds and threads."
        return Story(_SUMMARY, opening(symptom), [fix])


class NothingFits(NamedTuple):
    only_when_compiled: bool

    def tell(self, symptom: Symptom) -> Story:
        evidence = self._evidence(symptom)
        if self.only_when_compiled:
            fix = "Split the compiled function into smaller ones, and capture again to see which of them differs."
            return Story("the difference is inside the compiled step", evidence, [fix])
        return Story(_SUMMARY, evidence, _how_to_see_more(symptom))

    def _evidence(self, symptom: Symptom) -> list[str]:
        pair, evidence = symptom.pair, opening(symptom)
        if symptom.shape is not Shape.SAME_INPUTS:
            evidence.append("Nothing that was recorded before it accounts for that.")
        elif not differing_settings(symptom.runs, [pair.a], [pair.b]):
            racing = ", and it is not known to race" if pair.kind is Kind.OP else ""
            evidence.append(f"No recorded setting that can affect it differs{racing}.")
        if symptom.shape is Shape.SAME_INPUTS:
            evidence += cudnn_not_involved(symptom)
        if any(operand.slot.note is Note.UNSEEN for operand in pair.a.operands):
            evidence.append("One of its tensors could not be read.")
        return evidence


def _how_to_see_more(symptom: Symptom) -> list[str]:
    runs, step = symptom.runs, symptom.pair.a.step
    if symptom.pair.kind is Kind.CALL:
        if symptom.advice.looks_inside and not (runs.a.looked_inside and runs.b.looked_inside):
            return [wording.LOOK_INSIDE]
        return ["The difference arises inside compiled code. Capture both runs uncompiled to see its ops."]
    if not runs.traced:
        return [f"Capture both runs with --level ops --steps {max(step - 1, 0)}:{step + 1} to see the ops."]
    return []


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


def _about_a_record(symptom: Symptom) -> tuple[Facts, tuple[Cause, ...]]:
    missing = _missing_from_records(symptom)
    rounding = symptom.size is not None and symptom.size.is_rounding()
    also_fits = {
        Missing.FIRST_WEIGHTS: _MADE_BEFORE,
        Missing.UPDATE_BETWEEN_LOOKS: (Cause.CONFIG, Cause.STATE_REUSE),
        Missing.SOURCE_OF_INPUT: (Cause.DATA, Cause.STATE_REUSE),
    }
    return UnexplainedRecord(missing, rounding), (Cause.ATOMIC_REDUCTION,) if rounding else also_fits.get(missing, ())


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
        _SUMMARY,
        "the named inputs of {work} are identical in both runs, and its result is not",
        "Look at the code that computes it, above {line}, and for an input that is not named there.",
    ),
    Missing.SOURCE_OF_INPUT: (
        _SUMMARY,
        "the input {name} of {work} differs, and no earlier record does",
        "Record {name} where it is made: as data, as state, or with its own inputs.",
    ),
    Missing.BACKWARD_PASS: (
        _SUMMARY,
        "{what} differs, and nothing recorded before it does",
        "Look at the loss and the backward pass before {line}, and for gradients left from earlier work.",
    ),
    Missing.UPDATE: (
        _SUMMARY,
        "{what} differs, and nothing recorded before it does",
        "Record the gradients, the optimizer's state and its hyperparameters before {line}.",
    ),
    Missing.INPUTS: (
        _SUMMARY,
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


RULES = (whatever_is_left, kernel_differs)

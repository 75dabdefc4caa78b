"""No cause fits a difference in the work of a framework."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.programs import differs_only_when_compiled, unseen_inputs
from bisect_repro.diagnosis.evidence.settings import settings_at
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import cudnn_not_involved
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.events import Kind, Look, Note
from bisect_repro.trace.facts import Fact

NOTHING_FITS = "no known cause fits the evidence"
MADE_BEFORE = (Cause.RNG, Cause.STATE_REUSE, Cause.DATA)


@rule(*AT_A_ROOT)
def nothing_in_the_work_fits(symptom: Symptom) -> Iterator[Hypothesis]:
    if not symptom.by_hand:
        facts, also_fits = _about_recorded_work(symptom)
        yield Hypothesis(Cause.UNEXPLAINED, Support.BARE, facts, also_fits=also_fits)


def _about_recorded_work(symptom: Symptom) -> tuple[Facts, tuple[Cause, ...]]:
    if symptom.shape is Shape.BEFORE_RECORDING:
        if work.follows_unrecorded_steps(symptom.runs, symptom.event):
            return PartedInUnrecordedSteps(), ()
        return WeightsDifferBeforehand(), MADE_BEFORE
    if symptom.is_estimator_call:
        unread = unseen_inputs(symptom.pair)
        return WithinEstimator(unread), (Cause.RNG, Cause.DATA) if unread else ()
    if symptom.kind is Kind.CALL and (unseen := unseen_inputs(symptom.pair)):
        return UnseenInputs(unseen), (Cause.RNG, Cause.DATA)
    if symptom.in_result and symptom.shape is Shape.UNTRACED:
        return OnlyTheResultDiffers(), ()
    return NothingFits(differs_only_when_compiled(symptom.runs, symptom.root)), ()


class PartedInUnrecordedSteps:
    def tell(self, symptom: Symptom) -> Story:
        seen = f"{symptom.state} already differs in step {symptom.step}"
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
        what = wording.tensor(symptom.pair, symptom.operands) if symptom.operands else wording.work(symptom.event)
        evidence = [
            wording.sentence(f"{what} differs, and nothing recorded before it does"),
            "Work outside the model and the optimizer can do that: averaging, pruning, or loading other weights.",
        ]
        if symptom.stack and symptom.op in (Look.FINAL, Look.COPY):
            evidence.append(f"{wording.line(symptom.stack)} is where that model was made.")
        if symptom.has_ops:
            fix = ["Look for code that computes or writes it with NumPy, in plain Python or in another thread."]
        else:
            fix = wording.record_ops(symptom.advice, "that work")
        return Story("a result differs, though the recorded training agrees", evidence, fix)


class UnseenInputs(NamedTuple):
    names: list[str]

    def tell(self, symptom: Symptom) -> Story:
        fix = f"Move the {wording.listing(self.names)} out of the compiled call, and capture both runs again."
        return Story("the call depends on values that were not observed", opening(symptom), [fix])


class WithinEstimator(NamedTuple):
    unread: list[str]

    def tell(self, symptom: Symptom) -> Story:
        call = symptom.event
        if self.unread:
            fix = f"Record the values behind {wording.listing(self.unread)} with run.data, to see whether they differ."
            return Story("the call depends on values that were not observed", opening(symptom), [fix])
        if call.setting(Fact.WORKERS) != 1:
            fix = "Capture both runs with n_jobs=1 there, to see the calls and the draws within it."
        elif call.setting(Fact.PACKAGE) is None:
            fix = f"Look in {call.site.op} for what else it reads: a set, the clock, a file or a global variable."
        else:
            fix = "Look at any function that it was given, and at its own settings for seeds and threads."
        return Story(NOTHING_FITS, opening(symptom), [fix])


class NothingFits(NamedTuple):
    only_when_compiled: bool

    def tell(self, symptom: Symptom) -> Story:
        evidence = self._evidence(symptom)
        if self.only_when_compiled:
            fix = "Split the compiled function into smaller ones, and capture again to see which of them differs."
            return Story("the difference is inside the compiled step", evidence, [fix])
        return Story(NOTHING_FITS, evidence, _how_to_see_more(symptom))

    def _evidence(self, symptom: Symptom) -> list[str]:
        pair, evidence = symptom.pair, opening(symptom)
        if symptom.shape is not Shape.SAME_INPUTS:
            evidence.append("Nothing that was recorded before it accounts for that.")
        elif not settings_at(symptom):
            racing = ", and it is not known to race" if pair.kind is Kind.OP else ""
            evidence.append(f"No recorded setting that can affect it differs{racing}.")
        if symptom.shape is Shape.SAME_INPUTS:
            evidence += cudnn_not_involved(symptom)
        if any(operand.slot.note is Note.UNSEEN for operand in pair.a.operands):
            evidence.append("One of its tensors could not be read.")
        return evidence


def _how_to_see_more(symptom: Symptom) -> list[str]:
    runs, step = symptom.runs, symptom.step
    if symptom.kind is Kind.CALL:
        if symptom.advice.looks_inside and not (runs.a.looked_inside and runs.b.looked_inside):
            return [wording.LOOK_INSIDE]
        return ["The difference arises inside compiled code. Capture both runs uncompiled to see its ops."]
    if not runs.traced:
        return wording.record_ops(symptom.advice, "the ops", steps=f"{max(step - 1, 0)}:{step + 1}")
    return []


RULES = (nothing_in_the_work_fits,)

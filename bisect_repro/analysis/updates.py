"""Blames the update, where grafts have cleared the layers and a later step is still too far off."""

from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, describe
from bisect_repro.diagnosis.excess_openings import excess_of, how_large
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.observe import observe_excess
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Event, Look, Phase
from bisect_repro.trace.reader import Reader


class OtherUpdates(NamedTuple):
    cleared: int  # the step that was grafted
    weights_were_measured: bool
    updates: dict[str, Event]  # the last of each run

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"In step {self.cleared}, no layer adds more than rounding.", *how_large(excess_of(symptom))[:1]]
        if self.weights_were_measured:
            evidence.append("By then the weights are further apart than rounding moves them.")
        evidence += [f"Run {side} updates at {wording.line(each.site.stack)}." for side, each in self.updates.items()]
        fix = "Compare the optimizers: their formulas, rates, schedules, decay and clipping."
        return Story("the runs update their weights differently", evidence, [fix])


def at_the_update(finding: Finding, cleared: int, *, weights_were_measured: bool) -> Finding:
    """The finding as it is, if it already names a setting or there is no update before it."""
    symptom = case_of(finding).symptom
    if finding.cause is Cause.CONFIG or symptom.excess is None:
        return finding
    beyond = symptom.excess.measured.pair.a.step
    updates = {side: update for side in "AB" if (update := _last_update(symptom.run(side), beyond))}
    if len(updates) < 2:
        return finding
    support = Support.OBSERVED if weights_were_measured else Support.GUESSED
    hypothesis = Hypothesis(Cause.CONFIG, support, OtherUpdates(cleared, weights_were_measured, updates))
    told = describe(Case(observe_excess(symptom.runs, symptom.excess.drift), (hypothesis,)))
    last = updates["B"]
    return replace(
        told, step=last.step, phase=str(Phase.OPTIMIZER), op=str(Look.UPDATE), module=None, stack=last.site.stack
    )


def _last_update(run: Reader, before: int) -> Event | None:
    return next(reversed(list(run.looks(before - 1, Look.UPDATE))), None)

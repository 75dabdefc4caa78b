"""A layer that is given the other run's inputs is still wrong, and has another argument, mode or weight."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments
from bisect_repro.diagnosis.evidence.departures import quantised_in_one_run
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening, last_op
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import argument_lines
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import OwnError, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Setting
from bisect_repro.trace.facts import Fact


class OtherArgument(NamedTuple):
    changed: ChangedArguments

    def tell(self, symptom: Symptom) -> Story:
        names, op = wording.listing(self.changed.names), self.changed.work.b.site
        fix = f"Give {wording.layer(op.module)} the same {'value' if names == 'other' else names} in both runs."
        return Story(
            f"an argument of {op.op} differs", [*argument_lines(self.changed), *excess_opening(symptom)], [fix]
        )


@rule(Shape.ERROR_JUMPS)
def same_ops_with_another_argument(symptom: Symptom) -> Iterator[Hypothesis]:
    own = excess_of(symptom).own
    if own and own.departure.changed and not own.departure.has_lone_ops:
        changed = own.departure.changed[0]
        op = changed.work.b
        yield Hypothesis(
            Cause.CONFIG,
            Support.OBSERVED,
            OtherArgument(changed),
            subject=op.site.op,
            changes=changed.changes,
            shown_at=op,
            side="B",
        )


class InOtherMode(NamedTuple):
    modes: tuple[Setting, Setting]

    def tell(self, symptom: Symptom) -> Story:
        mode = wording.sentence(f"the mode of {wording.layer(symptom.layer)} is {wording.both(*self.modes)}")
        fix = "Call model.eval() in both runs, or model.train() in both."
        return Story("one run is in train mode and the other in eval mode", [mode, *excess_opening(symptom)], [fix])


@rule(Shape.ERROR_JUMPS)
def other_work_in_another_mode(symptom: Symptom) -> Iterator[Hypothesis]:
    own, modes = excess_of(symptom).own, symptom.differing_setting(Fact.MODE)
    if own and modes and own.departure.exists and not quantised_in_one_run(own.departure.ops):
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, InOtherMode(modes), subject=Fact.MODE, sign=Sign.NAMED_SETTING)


class OtherWeights(NamedTuple):
    own: OwnError

    def tell(self, symptom: Symptom) -> Story:
        sizes = [
            wording.sentence(f"in {wording.tensor(each.pair, each.operands)}, {wording.size(each.gap)}")
            for each in self.own.weights
            if each.gap
        ]
        fix = "Give both runs the same weights: seed them alike, or check how each loads or converts these."
        return Story("the runs begin with different weights", [*sizes, *excess_opening(symptom)], [fix])


@rule(Shape.ERROR_JUMPS)
def same_ops_on_other_weights(symptom: Symptom) -> Iterator[Hypothesis]:
    own = excess_of(symptom).own
    if own and own.weights and not own.departure.exists:
        facts = OtherWeights(own)
        yield Hypothesis(Cause.CONFIG, Support.CONSISTENT, facts, subject="weights", shown_at=last_op(own))


RULES = (same_ops_with_another_argument, other_work_in_another_mode, same_ops_on_other_weights)

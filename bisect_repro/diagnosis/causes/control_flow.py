"""The runs compute one tensor with different ops."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence import records, work
from bisect_repro.diagnosis.evidence.departures import Departure
from bisect_repro.diagnosis.evidence.programs import ProgramDifference, Traced
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import argument_lines, holds_result_of, opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.events import Event, Role, Stack

INFO = CauseInfo(Cause.CONTROL_FLOW, "another branch", may_follow=True)
_SUMMARY = "the runs execute different ops"


class OtherPath(NamedTuple):
    parts_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        fix = f"Find why the runs take different paths to {wording.line(self.parts_at or symptom.stack)}."
        return Story(_SUMMARY, opening(symptom), [fix])


class TradedWeights(NamedTuple):
    built_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"Both runs made both versions of {symptom.state}, and gave them to different layers."]
        built = f"They are built at {wording.line(self.built_at)}."
        fix = f"Build and call the layers in the same order in both runs. {built}"
        return Story("the layers are built or called in another order", evidence, [fix])


@rule(Shape.OTHER_WORK)
def other_ops(symptom: Symptom) -> Iterator[Hypothesis]:
    fork = symptom.fork
    if fork is None:
        return
    made_at = fork.writers["A"].site.stack
    if work.has_traded_weights(fork, symptom.state) and not fork.writers["A"].site.derived:
        yield Hypothesis(Cause.CONTROL_FLOW, Support.BARE, TradedWeights(made_at), made_at)
        return
    first = work.where_paths_part(fork)
    stack = first.site.stack if first else ()
    yield Hypothesis(Cause.CONTROL_FLOW, Support.BARE, OtherPath(stack), stack, shown_at=first)


class TracedOtherOps(NamedTuple):
    program: ProgramDifference

    def tell(self, symptom: Symptom) -> Story:
        if self.program.change is None:
            return Story(_SUMMARY, opening(symptom), [wording.LOOK_INSIDE])
        line = wording.line(self.program.stack)
        fix = f"Find why the runs take different paths to {line} when the function is traced."
        return Story(_SUMMARY, opening(symptom), [fix])


@rule(*AT_A_ROOT)
def traced_other_ops(symptom: Symptom) -> Iterator[Hypothesis]:
    program = symptom.program
    if program and symptom.shape is Shape.OTHER_PROGRAM and program.what is Traced.OPS:
        # The programs part here, but the ops that differ need not be those that change the result.
        yield Hypothesis(Cause.CONTROL_FLOW, Support.BARE, TracedOtherOps(program), program.stack, partial=True)


class ExtraRecord(NamedTuple):
    side: str
    record: Event

    def tell(self, symptom: Symptom) -> Story:
        site = self.record.site
        fix = f"Find why only run {self.side} reaches {wording.line(site.stack)}."
        evidence = [holds_result_of(symptom, self.side, self.record)]
        return Story(f"only run {self.side} computes {site.op} here", evidence, [fix])


@rule(*AT_A_ROOT)
def input_from_extra_record(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect a branch when an input that the script named holds what only one run recorded."""
    extra = None if symptom.state else records.extra_writer(symptom)
    if extra:
        side, record = extra
        facts = ExtraRecord(side, record)
        yield Hypothesis(Cause.CONTROL_FLOW, Support.BARE, facts, record.site.stack, also_fits=(Cause.STATE_REUSE,))


class OtherOpsInLayer(NamedTuple):
    departure: Departure
    last: Event

    def tell(self, symptom: Symptom) -> Story:
        evidence = [
            f"Only run {side} runs {wording.listing(map(_with_its_number, lone))}."
            for side in "AB"
            if (lone := self.departure.lone(side))
        ]
        evidence += [line for changed in self.departure.changed[:2] for line in argument_lines(changed)]
        where = "outside the model" if self.last.site.module is None else f"in {wording.layer(self.last.site.module)}"
        return Story(_SUMMARY, [*evidence, *excess_opening(symptom)], [f"Have both runs compute the same {where}."])


def _with_its_number(op: Event) -> str:
    numbers = [f"{each.number:g}" for each in op.of_role(Role.SCALAR) if each.slot.dtype == "float"]
    return f"{op.site.op} with {wording.listing(numbers)}" if numbers else op.site.op


@rule(Shape.ERROR_JUMPS)
def other_ops_add_an_error(symptom: Symptom) -> Iterator[Hypothesis]:
    own = excess_of(symptom).own
    if own is None or not own.departure.has_lone_ops:
        return
    departure = own.departure
    side = "B" if departure.lone("B") else "A"
    last = departure.lone(side)[-1]  # the nearest to the tensor. Earlier ones may only be written otherwise
    subject = " ".join(op.site.op for each in "AB" for op in departure.lone(each))
    facts = OtherOpsInLayer(departure, last)
    yield Hypothesis(Cause.CONTROL_FLOW, Support.CONSISTENT, facts, subject=subject, shown_at=last, side=side)


RULES = (other_ops_add_an_error, other_ops, traced_other_ops, input_from_extra_record)

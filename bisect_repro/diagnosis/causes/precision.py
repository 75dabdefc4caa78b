"""The same values are held or computed in another type."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.departures import quantised_in_one_run
from bisect_repro.diagnosis.evidence.programs import Traced
from bisect_repro.diagnosis.evidence.settings import DifferingSetting, differing_settings
from bisect_repro.diagnosis.excess_openings import excess_of, excess_opening, last_op, work_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.kernel_settings import blame_settings, remedies_for
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, BEYOND_THE_LIMIT, Shape, Symptom
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Event, Kind, Role, Setting, Tag
from bisect_repro.trace.facts import Argument, Fact

INFO = CauseInfo(Cause.PRECISION, "another precision", only_rounds=True, rounds_like="bfloat16")
_OTHER_TYPES = "the runs compute in different types"
_OTHER_PRECISION = "the work is done in another precision"
_SAME_PRECISION = "Use the same dtype and matmul precision in both runs, or compare with --tolerant."


@rule(*AT_A_ROOT)
def other_setting(symptom: Symptom) -> Iterator[Hypothesis]:
    yield from blame_settings(symptom, Cause.PRECISION, _OTHER_PRECISION)


class Cast(NamedTuple):
    side: str
    event: Event


class OtherType(NamedTuple):
    tensor: Operands | None  # None if both runs have converted back by the time that it is read
    cast: Cast | None
    autocast: tuple[Setting, Setting] | None

    def tell(self, symptom: Symptom) -> Story:
        evidence = []
        if self.tensor:
            types = wording.both(self.tensor.a.slot.dtype, self.tensor.b.slot.dtype)
            evidence.append(wording.sentence(f"{wording.tensor(symptom.pair, self.tensor)} is {types}"))
        if self.cast:
            side, event = self.cast
            dtype = event.of_role(Role.OUTPUT)[0].slot.dtype
            evidence.append(f"Only run {side} converts to {dtype} at {wording.line(event.site.stack)}.")
        if self.autocast:
            evidence.append(f"Autocast is {wording.both(*self.autocast)}.")
        what = "autocast setting" if self.autocast else "dtype"
        return Story(_OTHER_TYPES, evidence, [f"Use the same {what} in both runs, or compare with --tolerant."])


@rule(*AT_A_ROOT)
def other_dtype(symptom: Symptom) -> Iterator[Hypothesis]:
    """Blame precision when a tensor has another type in each run, or passed through one in only one run."""
    retyped = _tensor_of_two_types(symptom)
    cast = _first_cast(symptom)
    if retyped is None and (cast is None or symptom.state):
        return
    autocast = symptom.differing_setting(Fact.AUTOCAST)
    yield Hypothesis(
        Cause.PRECISION,
        Support.OBSERVED,
        OtherType(retyped, cast, autocast),
        origin=cast.event.site.stack if cast else (),
        subject=Fact.AUTOCAST if autocast else "dtype",
        settings=(Fact.AUTOCAST,) if autocast else (),
        # Another type is a difference in itself, and a narrow one can overflow.
        any_size=retyped is not None or autocast is not None,
    )


def _tensor_of_two_types(symptom: Symptom) -> Operands | None:
    if symptom.fork:
        tensors = [symptom.fork.operands]
    else:
        tensors = [*symptom.pair.of_role(Role.INPUT), *symptom.pair.of_role(Role.OUTPUT)]
    return next(filter(_has_two_float_types, tensors), None)


def _first_cast(symptom: Symptom) -> Cast | None:
    """The earliest conversion that only one run made."""
    latest_first = [Cast(side, event) for side, event in symptom.unpaired_work if _converts(event)]
    return latest_first[-1] if latest_first else None


def _has_two_float_types(tensor: Operands) -> bool:
    types = {tensor.a.slot.dtype, tensor.b.slot.dtype}
    return len(types) == 2 and all(map(is_inexact, types))


def _converts(event: Event) -> bool:
    if Tag.COPY not in event.site.tags or not event.of_role(Role.OUTPUT):
        return False
    types = {operand.slot.dtype for operand in event.operands if operand.slot.role is not Role.SCALAR}
    return len(types) > 1 and all(map(is_inexact, types))


class PrecisionArgument(NamedTuple):
    change: Change

    def tell(self, symptom: Symptom) -> Story:
        values = wording.both(self.change.a, self.change.b)
        evidence = [f"The precision of {wording.work(symptom.event)} is {values}."]
        return Story(_OTHER_PRECISION, evidence, [_SAME_PRECISION])


@rule(*AT_A_ROOT)
def precision_argument(symptom: Symptom) -> Iterator[Hypothesis]:
    arguments = symptom.arguments
    if arguments and symptom.kind is Kind.OP and arguments.names == [Argument.PRECISION]:
        facts = PrecisionArgument(arguments.changes[0])
        yield Hypothesis(Cause.PRECISION, Support.OBSERVED, facts, subject=Argument.PRECISION)


class TracedInOtherTypes(NamedTuple):
    settings: list[DifferingSetting]

    def tell(self, symptom: Symptom) -> Story:
        evidence = [*opening(symptom), *(setting.sentence() for setting in self.settings)]
        return Story(_OTHER_TYPES, evidence, [setting.fix() for setting in self.settings] or [_SAME_PRECISION])


@rule(Shape.OTHER_PROGRAM)
def traced_in_other_types(symptom: Symptom) -> Iterator[Hypothesis]:
    program = symptom.program
    if program is None:
        return
    settings = differing_settings(symptom.runs, [program.call.a], [program.call.b])
    settings = [setting for setting in settings if setting.cause is Cause.PRECISION]
    if program.what is not Traced.TYPES and not settings:
        return
    yield Hypothesis(
        Cause.PRECISION,
        Support.OBSERVED if program.what is Traced.TYPES else Support.REMOTE,
        TracedInOtherTypes(settings),
        origin=program.stack,
        subject="dtype",
        remedies=remedies_for(symptom, Cause.PRECISION, settings),
        settings=tuple(setting.fact for setting in settings),
        any_size=True,
    )


class Quantised(NamedTuple):
    side: str
    work: Event

    def tell(self, symptom: Symptom) -> Story:
        site = self.work.site
        ops = self.work.setting(Fact.QUANTISED) or site.op
        seen = f"Only run {self.side} computes {wording.layer(site.module)} on numbers of few bits, with {ops}."
        fix = "Leave the layers that add the most error unquantised, or set the error that you accept with --rtol."
        if symptom.shape in BEYOND_THE_LIMIT:
            measure = "`bisect-repro check` with both commands measures what each layer adds."
            return Story(f"run {self.side} is quantised", [seen, *excess_opening(symptom)], [fix, measure])
        return Story(f"run {self.side} is quantised", [seen], ["Compare with --tolerant, to rank the layers by error."])


@rule(*AT_A_ROOT)
def quantised_at_a_root(symptom: Symptom) -> Iterator[Hypothesis]:
    return _one_run_is_quantised(symptom)


@rule(Shape.ERROR_JUMPS, Shape.ERROR_GROWS)
def quantised_before_the_error(symptom: Symptom) -> Iterator[Hypothesis]:
    return _one_run_is_quantised(symptom)


def _one_run_is_quantised(symptom: Symptom) -> Iterator[Hypothesis]:
    if found := quantised_in_one_run(work_of(symptom)):
        side, work = found
        yield Hypothesis(
            Cause.PRECISION,
            Support.OBSERVED,
            Quantised(side, work),
            subject=Fact.QUANTISED,
            any_size=True,
            shown_at=work,
            side=side,
        )


class Overflows(NamedTuple):
    side: str

    def tell(self, symptom: Symptom) -> Story:
        fix = f"Compute that in float32 in run {self.side}, or use bfloat16, which has the range of float32."
        if symptom.run(self.side).scales_its_loss and symptom.kind in (Kind.GRADIENT, Kind.STATE):
            fix = f"The scaler of run {self.side} skips that update. Give it a lower init_scale for this comparison."
        return Story("float16 has too small a range for this", excess_opening(symptom), [fix])


@rule(Shape.ERROR_JUMPS)
def leaves_the_range_of_float16(symptom: Symptom) -> Iterator[Hypothesis]:
    excess = excess_of(symptom)
    side = excess.measured.gap.not_finite if excess.measured.gap else ""
    if excess.own is None or not side or excess.own.departure.exists:
        return
    ops = excess.own.departure.ops
    uses = {each: any(slot.dtype == "float16" for op in ops[each] for slot in op.site.slots) for each in "AB"}
    if uses[side] and not all(uses.values()):
        shown_at = last_op(excess.own)
        yield Hypothesis(
            Cause.PRECISION, Support.CONSISTENT, Overflows(side), subject="float16", any_size=True, shown_at=shown_at
        )


RULES = (
    quantised_at_a_root,
    quantised_before_the_error,
    leaves_the_range_of_float16,
    other_setting,
    other_dtype,
    precision_argument,
    traced_in_other_types,
)

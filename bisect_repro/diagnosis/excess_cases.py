"""Chooses between the case of an error that is beyond the limit, and those of the differing bits behind it."""

from collections.abc import Iterable
from dataclasses import replace

from bisect_repro.diagnosis.case import Case, open_case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Hypothesis, Support
from bisect_repro.diagnosis.symptom import Symptom

# Bits differ everywhere in a tolerant comparison, so these explain no jump.
_ROUNDING_CAUSES = (
    Cause.PLATFORM,
    Cause.THREADS,
    Cause.KERNEL_CHOICE,
    Cause.PRECISION,
    Cause.ATOMIC_REDUCTION,
    Cause.CUDNN_ALGORITHM,
)


def case_for_growth(growth: Symptom, first_bits: Case) -> Case:
    """An error that grew slowly comes from the first differing bits, unless a setting is found to feed it."""
    own = open_case(growth)
    if own.best.cause is Cause.UNEXPLAINED or first_bits.best.cause is own.best.cause:
        return replace(first_bits, symptom=replace(first_bits.symptom, excess=growth.excess))
    return own.with_hypothesis(Hypothesis(first_bits.best.cause, Support.BARE, first_bits.best.facts))


def case_for_jump(jump: Symptom, nearest_first: Iterable[Symptom]) -> Case:
    """A jump comes from the nearest differing bits that have a cause other than rounding, unless its own was seen."""
    own = open_case(jump)
    if own.best.support is Support.OBSERVED:
        return own
    ruled_out = set(_ROUNDING_CAUSES)
    if jump.excess and jump.excess.compiled:  # a compiled run always has other ops
        ruled_out.add(Cause.CONTROL_FLOW)
    for symptom in nearest_first:
        case = open_case(replace(symptom, excess=jump.excess))
        is_only_a_cast = case.best.cause is Cause.PRECISION and case.best.support is Support.OBSERVED
        case = replace(case, ruled_out=ruled_out)
        if not is_only_a_cast and _explains(case, jump):
            return case
    return own


def _explains(case: Case, jump: Symptom) -> bool:
    if case.best.cause is Cause.CONTROL_FLOW:
        # Other kernels are other ops too, so a different path counts only in the layer that jumps.
        return (case.symptom.step, case.symptom.layer) == (jump.step, jump.layer)
    return case.best.cause is not Cause.UNEXPLAINED

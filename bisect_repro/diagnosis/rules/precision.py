"""The same values are held or computed in another floating-point type."""

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Event, Kind, Role, Tag

SAME_PRECISION = "Use the same dtype and matmul precision in both runs, or compare with --tolerant."


def other_dtype(case: Case) -> Explanation | None:
    pair = case.pair
    tensors = [case.fork.operands] if case.fork else [*pair.of_role(Role.INPUT), *pair.of_role(Role.OUTPUT)]
    changed = [
        both
        for both in tensors
        if both.a.slot.dtype != both.b.slot.dtype and is_inexact(both.a.slot.dtype) and is_inexact(both.b.slot.dtype)
    ]
    casts = [(side, event) for side, event in (case.fork.events() if case.fork else ()) if _narrows(event)]
    if not changed and (not casts or case.state):
        return None
    evidence = [
        wording.sentence(f"{wording.tensor(pair, both)} is {wording.both(both.a.slot.dtype, both.b.slot.dtype)}")
        for both in changed[:1]
    ]
    if casts:
        side, cast = casts[-1]
        evidence.append(
            f"Only run {side} converts to {cast.of_role(Role.OUTPUT)[0].slot.dtype} at {wording.line(cast.site.stack)}."
        )
    autocast = pair.differing_setting("autocast")
    if autocast:
        evidence.append(f"Autocast is {wording.both(*autocast)}.")
    fix = [f"Use the same {'autocast setting' if autocast else 'dtype'} in both runs, or compare with --tolerant."]
    origin = casts[-1][1].site.stack if casts else ()
    return Explanation(
        Cause.PRECISION,
        "the runs compute in different types",
        evidence,
        fix,
        origin,
        subject="autocast" if autocast else "dtype",
    )


def _narrows(event: Event) -> bool:
    dtypes = {operand.slot.dtype for operand in event.operands if operand.slot.role is not Role.SCALAR}
    return (
        Tag.COPY in event.site.tags
        and len(dtypes) > 1
        and all(map(is_inexact, dtypes))
        and bool(event.of_role(Role.OUTPUT))
    )


def argument(case: Case) -> Explanation | None:
    changes = case.pair.differing_arguments() if case.pair.kind is Kind.OP and not case.fork else []
    if [name for name, _, _ in changes] != ["precision"]:
        return None
    evidence = [f"The precision of {wording.work(case.pair.a)} is {wording.both(*changes[0][1:])}."]
    summary = "the op computes in another precision"
    return Explanation(Cause.PRECISION, summary, evidence, [SAME_PRECISION], subject="precision")

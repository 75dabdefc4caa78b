"""A data pipeline's own threads make its batches differ."""

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.compiled import lines_of_inner_op
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws
from bisect_repro.trace.events import Kind


def parallel_stage(case: Case) -> Explanation | None:
    """A seed does not help a pipeline whose threads take turns in no fixed order."""
    pair = case.pair
    if pair.kind is not Kind.BATCH or any(draw.link >= Link.REACHES for draw in differing_draws(case)):
        return None
    opening, fix = "The batch differs.", case.fix("parallel stage")
    if op := pair.a.setting("parallel draw"):
        stack = lines_of_inner_op(case, op)
        evidence = [
            opening,
            f"A parallel stage of its dataset runs {op} at {wording.line(stack)} from several threads, "
            "so which element gets which random numbers varies, even with a seed.",
        ]
        fix = [*fix, "Or drop num_parallel_calls there, or use a stateless random op with a seed for each element."]
        summary = "threads of the data pipeline share one generator"
        return Explanation(
            Cause.RNG, summary, evidence, fix, stack, alternatives=[Cause.DATA], subject="parallel stage"
        )
    if pair.a.setting("deterministic") is False:
        evidence = [
            opening,
            "Its dataset has a parallel stage and deterministic=False, so elements arrive as they finish.",
        ]
        summary = "the data pipeline yields its elements in no fixed order"
        return Explanation(
            Cause.DATA, summary, evidence, [*fix, "Or drop deterministic=False."], subject="parallel stage"
        )
    return None

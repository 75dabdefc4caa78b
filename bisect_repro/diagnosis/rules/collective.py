"""A difference that reaches this rank as the result of a collective. Only the other ranks can show where it began."""

from bisect_repro.comparison.survey import arrival
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.influences import influences
from bisect_repro.diagnosis.rules.kernels import state_influence
from bisect_repro.trace.events import Role, Tag


def differing_result(case: Case) -> Explanation | None:
    result = arrival(case.root)
    if result is None:
        return None
    pair, op = case.pair, result.site.op
    if case.fork and not all(Tag.RESULT in writer.site.tags for writer in case.fork.writers.values()):
        return None  # only one run has the collective
    if not case.fork and pair.differing_arguments():
        return None
    if case.fork or any(out.a.slot.shape != out.b.slot.shape for out in pair.of_role(Role.OUTPUT)):
        summary, fix = "the values are packed into collectives differently", case.fix("buckets")
        evidence = [f"{op} gets buffers of other sizes in each run, which changes the order of the sum."]
    else:
        summary, fix = "a collective gives different results", case.fix("collective")
        evidence = [wording.sentence(f"{op} gave this rank different values, and nothing that the rank put in differs")]
    if "recv" in op:
        fix = ["Receive from each rank by its number, in a fixed order."]
    differing = [each for each in influences(case.runs, [result], [pair.b]) if each.cause is Cause.COLLECTIVE]
    if (ranks := (case.runs.a.ranks, case.runs.b.ranks))[0] != ranks[1]:
        evidence.append(f"The number of ranks is {wording.both(*ranks)}.")
        return Explanation(Cause.CONFIG, "the runs have different numbers of ranks", evidence, ["Use as many ranks."])
    evidence += map(state_influence, differing)
    return Explanation(Cause.COLLECTIVE, summary, evidence, [each.fix for each in differing] or fix, uncertain=True)

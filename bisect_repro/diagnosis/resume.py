"""Names what a checkpoint failed to restore."""

from bisect_repro.comparison.histories import Parting
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.trace.events import Seeding


def generator_lost(case: Case, parting: Parting) -> Explanation:
    name, side = parting.generator, case.resumed
    seed = (parting.a if side == "A" else parting.b).seed
    evidence = [
        (
            f"Run {side} was resumed, and {name} is not in the state "
            f"that run {wording.OTHER[side or 'B']} had at this step."
        )
    ]
    if seed and seed.site.op == Seeding.RESTORED:
        evidence.append(f"It was restored at {wording.line(seed.site.stack)}, but to a state from another moment.")
    elif seed and seed.site.stack:
        evidence.append(
            f"It was last {seed.site.op} at {wording.line(seed.site.stack)}, "
            "and its random state was not restored after that."
        )
    summary = f"the checkpoint did not restore {name}"
    return Explanation(
        Cause.CONFIG, summary, evidence, case.fix(f"restore {name}"), seed.site.stack if seed else (), subject=name
    )


def position_lost(case: Case, evidence: list[str]) -> Explanation:
    evidence = [
        *evidence,
        f"Run {case.resumed} was resumed, and its data position is not where the other run was at this step.",
    ]
    fix = ["Save the epoch and the position in it with the checkpoint, and skip the batches already used."]
    return Explanation(
        Cause.CONFIG, "the checkpoint did not restore the data position", evidence, fix, subject="data position"
    )

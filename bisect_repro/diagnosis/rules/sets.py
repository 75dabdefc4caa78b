"""The order of a set, which follows the string hash seed, decides the order of the work."""

from collections import Counter
from dataclasses import replace

from bisect_repro.comparison.keys import place_key
from bisect_repro.comparison.roots import Fork
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.outside import Link, differing_draws, set_orderings
from bisect_repro.trace.events import Frame, Kind, Role


def reordered_work(case: Case) -> Explanation | None:
    """As when layers are built, parameters grouped or losses added in a loop over a set."""
    fork = case.fork
    if not (case.state or any(event.site.derived for event in (fork.writers.values() if fork else [case.pair.a]))):
        return None  # the rows of data tell more
    frame = _reaching_set(case)
    if frame is None or not (_same_work(case.runs, fork) if fork else _same_arguments(case)):
        return None
    if any(draw.link >= Link.REACHES for draw in differing_draws(case)):
        return None  # that draw is known to differ, and the set's order is only supposed to
    evidence = [f"Both runs do the same work in another order, so {case.state or 'a tensor'} differs here."]
    explanation = blame_set(case, frame, "the work follows the order of a set", evidence)
    return replace(explanation, alternatives=[] if same_command(case) else [Cause.CONFIG])


def same_command(case: Case) -> bool:
    return case.runs.a.run.get("command") == case.runs.b.run.get("command")


def _reaching_set(case: Case) -> Frame | None:
    return next((frame for frame, link in set_orderings(case) if link >= Link.REACHES), None)


def _same_work(runs: Runs, fork: Fork) -> bool:
    """Whether the other run does each piece of the unpaired work as often, at another time."""
    if any(event.site.kind is Kind.ENTRY for _, event in fork.events()):
        return False
    wanted = {place_key(event.site) for _, event in fork.events()}
    counts: dict[str, Counter[object]] = {"A": Counter(), "B": Counter()}
    for step in {event.step + runs.offset * (side == "B") for side, event in fork.events()} & set(runs.steps):
        aligned = runs.aligned(step)
        for side, indices in (("A", aligned.only_a), ("B", aligned.only_b)):
            keys = (place_key(runs.side(side).event(index).site) for index in indices.tolist())
            counts[side].update(key for key in keys if key in wanted)
    return counts["A"] == counts["B"]


def _same_arguments(case: Case) -> bool:
    """Whether the root's line is given the same arguments in each run, in another order."""
    pair = case.pair
    if pair.kind is not Kind.OP or not pair.differing_arguments():
        return False
    place = place_key(pair.a.site)
    given = [
        Counter(
            (event.site.arguments, tuple(scalar.digest for scalar in event.of_role(Role.SCALAR)))
            for event in run.events(root.step, Kind.OP)
            if place_key(event.site) == place
        )
        for run, root in ((case.runs.a, pair.a), (case.runs.b, pair.b))
    ]
    return given[0] == given[1]


def with_doubt(case: Case, explanation: Explanation) -> Explanation:
    """One command that gives other arguments or paths each time may take them from a set."""
    vague = explanation.cause in (Cause.CONFIG, Cause.CONTROL_FLOW) and not case.resumed
    frame = _reaching_set(case) if vague and same_command(case) else None
    if frame is None:
        return explanation
    evidence = [*explanation.evidence, _puts_in_order(frame)]
    return replace(explanation, evidence=evidence, alternatives=[*explanation.alternatives, Cause.HASH_ORDER])


def _puts_in_order(frame: Frame) -> str:
    return f"{wording.line((frame,))} puts a set in order, and the runs have different string hash seeds."


def blame_set(case: Case, frame: Frame, summary: str, evidence: list[str]) -> Explanation:
    evidence = [*evidence, _puts_in_order(frame)]
    seeds = {str(run.environment.get("PYTHONHASHSEED")) for run in (case.runs.a, case.runs.b)}
    if len(seeds) == 1 and seeds.pop().isdecimal():
        evidence.append("PYTHONHASHSEED is set only after Python has started, which does nothing.")
    fix = [f"Wrap the set at {wording.line((frame,))} in sorted(), or start Python with PYTHONHASHSEED=0."]
    return Explanation(Cause.HASH_ORDER, summary, evidence, fix, (frame,), subject="hash seed")

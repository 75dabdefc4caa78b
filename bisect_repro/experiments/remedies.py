"""What `check` tries when a finding's own remedies do not help, and what it tells the user to paste."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of
from bisect_repro.diagnosis.evidence.needless import should_not_draw
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.knobs import knob_remedies, stops_a_draw
from bisect_repro.diagnosis.remedy import (
    FIXED_HASH_SEED,
    Paste,
    Remedy,
    Rewrite,
    SeedAt,
    Variable,
    from_recipe,
    global_seed,
)
from bisect_repro.plan import SEED_REQUEST
from bisect_repro.trace.advice import Advice, Topic

# Values from plain Python can differ for reasons that left no trace.
_WORTH_A_GUESS = (Cause.DATA, Cause.CONFIG, Cause.CONTROL_FLOW, Cause.UNEXPLAINED, Cause.HASH_ORDER, Cause.RNG)


def remedies_in_order(finding: Finding) -> list[Remedy]:
    """A draw that should not be made goes before any seed, and a library's own argument before a seed from outside."""
    knobs = knob_remedies(case_of(finding).symptom)
    from_outside = [each for each in finding.remedies if isinstance(each.change, SeedAt) and each.change.advice]
    own = [each for each in finding.remedies if each not in from_outside]
    return list(dict.fromkeys([*filter(stops_a_draw, knobs), *own, *knobs, *from_outside]))


def guesses_for(finding: Finding, advice: Advice) -> list[Remedy]:
    """Remedies that no rule proposed but that may help. They are tried together, and narrowed down if they do."""
    if finding.inside_one_op:  # no seed reaches in there
        return []
    symptom = case_of(finding).symptom
    if should_not_draw(symptom):
        return []
    is_worth_it = any(cause in _WORTH_A_GUESS for cause in (finding.cause, *finding.alternatives))
    if not symptom.run().is_of_python:
        return [global_seed(seed) for seed in advice.seeds.values() if is_worth_it and SEED_REQUEST in seed.module]
    if is_worth_it:
        return list(dict.fromkeys([FIXED_HASH_SEED, *map(global_seed, advice.seeds.values())]))
    if finding.cause is Cause.STATE_REUSE:  # work in another order passes for work that only one run does
        return [FIXED_HASH_SEED]
    return []


def general_remedies(finding: Finding, advice: Advice) -> list[Remedy]:
    """For work that gives other results on equal inputs, with no cause known: what removes any race."""
    if not (finding.same_inputs and finding.cause is Cause.UNEXPLAINED):
        return []
    return [from_recipe(Cause.ATOMIC_REDUCTION, recipe) for recipe in advice.recipes(Topic.RACE, finding.device)]


def variables_of(remedies: Sequence[Remedy]) -> dict[str, str]:
    return dict(remedy.change for remedy in remedies if isinstance(remedy.change, Variable))


def as_the_user_applies(remedy: Remedy) -> Remedy:
    """A remedy without the code that only an experiment adds."""
    if isinstance(remedy.change, Paste):
        return replace(remedy, change=remedy.change._replace(narrowing=None))
    if isinstance(remedy.change, Rewrite):
        return replace(remedy, change=replace(remedy.change, narrowing=None))
    return remedy


def lines_to_paste(remedies: Sequence[Remedy]) -> list[str]:
    """The imports come first."""
    lines: list[str] = []
    for remedy in remedies:
        if isinstance(remedy.change, Paste) and not remedy.edit():
            lines += remedy.change.snippet.code.splitlines()
    return sorted(dict.fromkeys(lines), key=lambda line: not line.startswith("import "))

"""How to give a generator a seed: the fix to advise, and the remedy to try."""

import re

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Suspect
from bisect_repro.diagnosis.remedy import Remedy, SeedAt, global_seed
from bisect_repro.trace.advice import Advice, Topic
from bisect_repro.trace.events import Seeding, Stack


def seed_remedies(advice: Advice, suspects: tuple[Suspect, ...]) -> tuple[Remedy, ...]:
    """A fixed seed at the line that made or seeded each generator or, if there is none, at the top of the script."""
    remedies = []
    for suspect in suspects:
        if suspect.made_at and suspect.seeding in (Seeding.ENTROPY, Seeding.SEEDED):
            name = f"a fixed seed at {wording.line(suspect.made_at)}"
            remedies.append(Remedy(Cause.RNG, name, SeedAt(suspect.made_at[0][:2])))
        elif suspect.generator in advice.seeds:
            remedies.append(global_seed(advice.seeds[suspect.generator]))
    return tuple(remedies)


def seed_fix(advice: Advice, generator: str, made_at: Stack) -> list[str]:
    """The usual code, unless the user's line makes the generator with another function than that code does."""
    code = advice.fix(Topic.SEED, generator)
    if not made_at:
        return code
    functions = {name for line in code for name in re.findall(r"\b[A-Z]\w+|\w+(?=\()", line)}
    if functions.isdisjoint(re.findall(r"\w+", made_at[0].source)):
        return [f"Use a fixed seed at {wording.line(made_at)}."]
    return code

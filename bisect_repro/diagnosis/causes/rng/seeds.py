"""How to give a generator a seed: the fix to advise, and the remedy to try."""

import re

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.libraries import own_seed_fix, own_seed_remedies
from bisect_repro.diagnosis.evidence.libraries import InLibrary, in_library
from bisect_repro.diagnosis.hypothesis import Suspect
from bisect_repro.diagnosis.remedy import Remedy, SeedAt, global_seed
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Frame, Seeding, Stack
from bisect_repro.trace.knobs import KNOBS, Turns

_SEED_WORDS = re.compile(r"seed|random_state", re.IGNORECASE)


def seed_remedies(symptom: Symptom, suspects: tuple[Suspect, ...], made_in: Frame | None = None) -> tuple[Remedy, ...]:
    """A fixed seed at the line that made or seeded each generator or, if there is none, at the top of the script.

    `made_in` is the line of a library, if that is where it was made.
    """
    remedies: list[Remedy] = []
    for suspect in suspects:
        if suspect.made_at and suspect.seeding in (Seeding.ENTROPY, Seeding.SEEDED):
            library = None if gives_a_seed(suspect.made_at) else in_library(symptom.run(), made_in)
            remedies += own_seed_remedies(library, suspect.made_at) if library else [_seed_at(symptom, suspect)]
        elif suspect.generator in symptom.advice.seeds:
            remedies.append(global_seed(symptom.advice.seeds[suspect.generator]))
    return tuple(remedies)


def _seed_at(symptom: Symptom, suspect: Suspect) -> Remedy:
    stack = suspect.made_at
    change = SeedAt(stack[0][:2], advice=" ".join(adapters_seed_fix(symptom, suspect.via, stack)))
    return Remedy(Cause.RNG, f"a fixed seed at {wording.line(stack)}", change)


def adapters_seed_fix(symptom: Symptom, via: str, made_at: Stack) -> list[str]:
    """The framework's own way to give a seed to the function that took none, if it has one."""
    return symptom.advice.fix_at(wording.line(made_at), Topic.GIVE_SEED, via)


def source_of_entropy(symptom: Symptom, via: str, line: str) -> list[str]:
    """The evidence on where a generator with no seed got one."""
    return symptom.advice.fix_at(line, Topic.SEED_SOURCE, via) or symptom.advice.fix_at(line, Topic.SEED_SOURCE)


def gives_a_seed(stack: Stack) -> bool:
    """Whether the user's line visibly passes a seed, as opposed to starting work that seeds on its way."""
    return bool(stack) and _SEED_WORDS.search(stack[0].source) is not None


def seeded_inside(symptom: Symptom, frame: Frame | None) -> list[str]:
    """The evidence that names the library which did the seeding, if one did."""
    library = in_library(symptom.run(), frame)
    if library is None:
        return []
    return [f"That happens inside {wording.release(library)}, at {wording.line((library.frame,))}."]


def seed_fix(symptom: Symptom, generator: str, made_at: Stack, made_in: Frame | None = None) -> list[str]:
    """A library's own way, or the usual code, unless the user's line makes the generator with another function."""
    if library := in_library(symptom.run(), made_in):
        return _for_its_threads(symptom, library) if not made_at and symptom.noted.thread else own_seed_fix(library)
    code = symptom.advice.fix(Topic.SEED, generator)
    if not made_at:
        return code
    functions = {name for line in code for name in re.findall(r"\b[A-Z]\w+|\w+(?=\()", line)}
    if functions.isdisjoint(re.findall(r"\w+", made_at[0].source)):
        return [f"Use a fixed seed at {wording.line(made_at)}."]
    return code


def _for_its_threads(symptom: Symptom, library: InLibrary) -> list[str]:
    """A library that seeds anew in its own thread, under no line of the user's, overrides any seed it was given."""
    started_at = symptom.noted.thread.stack if symptom.noted.thread else ()
    keywords = re.findall(r"(\w+)\s*=(?!=)", started_at[0].source) if started_at else []
    workers = [keyword for keyword in keywords if keyword in KNOBS and KNOBS[keyword].turns is Turns.WORKERS]
    how = f"Pass {workers[0]}=1" if workers else "Use one thread"
    return [f"{how} at {wording.line(started_at)}, since {library.distribution} seeds each of its threads anew."]

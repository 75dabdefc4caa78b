"""How to seed a generator that a library makes for itself, beyond the arguments that its calls take."""

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import SeedEnvironment
from bisect_repro.diagnosis.evidence.libraries import InLibrary
from bisect_repro.diagnosis.remedy import Remedy, SeedAt, rewrite
from bisect_repro.trace.events import Stack

# A seed as an argument of `reset` would start every episode alike, so the signature misleads here.
_ONCE = "Seed the environment and its action space once, before the training, as in:"


def own_seed_fix(library: InLibrary) -> list[str]:
    if library.package == "gymnasium":
        return [_ONCE, "env.reset(seed=0); env.action_space.seed(0)"]
    return [f"Give {library.distribution} a seed of its own. Look for an argument such as seed, rng or random_state."]


def own_seed_remedies(library: InLibrary, made_at: Stack) -> list[Remedy]:
    """The last puts a seed into the library's generator from outside, which proves the cause and is no fix."""
    line, advice = made_at[0][:2], " ".join(own_seed_fix(library))
    from_outside = f"a fixed seed in the generator that {library.distribution} makes during {wording.line(made_at)}"
    remedies = [Remedy(Cause.RNG, from_outside, SeedAt(line, advice=advice))]
    if library.package == "gymnasium":
        return [rewrite(Cause.RNG, "a seed for the environment", SeedEnvironment(line), advice), *remedies]
    return remedies

"""How to seed a generator that a library makes for itself. A test tries each line of code on its library."""

from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.edits import PassSeed, SeedEnvironment
from bisect_repro.diagnosis.evidence.libraries import InLibrary
from bisect_repro.diagnosis.remedy import Remedy, SeedAt, rewrite
from bisect_repro.trace.events import Stack


class OwnSeed(NamedTuple):
    how: str
    example: str
    calls: tuple[str, ...] = ()  # those that take seed=


OWN_SEEDS = {
    "albumentations": OwnSeed("Pass seed= to Compose", "A.Compose(transforms, seed=0)", ("Compose",)),
    "optuna": OwnSeed(
        "Give the study a seeded sampler",
        "optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))",
        ("TPESampler", "RandomSampler", "CmaEsSampler"),
    ),
    "datasets": OwnSeed(
        "Pass seed= to shuffle and train_test_split", "data.shuffle(seed=0)", ("shuffle", "train_test_split")
    ),
    "gymnasium": OwnSeed(
        "Seed the environment and its action space once, before the training",
        "env.reset(seed=0); env.action_space.seed(0)",
    ),
    "webdataset": OwnSeed(
        "Pass seed= to each shuffle, and to WebDataset for its shards",
        "data.shuffle(100, seed=0)",
        ("shuffle", "WebDataset"),
    ),
}
_SEED_THEIR_ENVIRONMENTS = ("PPO", "A2C", "DQN", "SAC", "TD3", "DDPG", "make_vec_env")  # of Stable-Baselines3


def own_seed_fix(library: InLibrary) -> list[str]:
    if own := OWN_SEEDS.get(library.package):
        return [f"{own.how}, as in:", own.example]
    return [f"Give {library.distribution} a seed of its own. Look for an argument such as seed, rng or random_state."]


def own_seed_remedies(library: InLibrary, made_at: Stack) -> list[Remedy]:
    """The library's own way, where the source allows it, and else a seed put into its generator from outside."""
    name, line = f"a seed for {library.distribution}", made_at[0][:2]
    advice = " ".join(own_seed_fix(library))
    remedies = []
    if library.package == "gymnasium":
        by_agent = PassSeed(line, _SEED_THEIR_ENVIRONMENTS, "seed", anywhere=True)
        remedies.append(rewrite(Cause.RNG, name, by_agent, "Pass seed=0 to the agent, which seeds its environments."))
        remedies.append(rewrite(Cause.RNG, f"{name}'s environment", SeedEnvironment(line), advice))
    elif own := OWN_SEEDS.get(library.package):
        remedies.append(rewrite(Cause.RNG, name, PassSeed(line, own.calls, "seed", anywhere=True), advice))
    from_outside = f"a fixed seed in the generator that {library.distribution} makes during {wording.line(made_at)}"
    return [*remedies, Remedy(Cause.RNG, from_outside, SeedAt(line, advice=advice))]

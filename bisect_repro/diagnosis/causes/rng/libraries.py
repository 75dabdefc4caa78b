"""How to seed a generator that a library makes for itself. A test tries each line of code on its library."""

from typing import NamedTuple

from bisect_repro.diagnosis.evidence.libraries import InLibrary


class OwnSeed(NamedTuple):
    how: str
    example: str


OWN_SEEDS = {
    "albumentations": OwnSeed("Pass seed= to Compose", "A.Compose(transforms, seed=0)"),
    "optuna": OwnSeed(
        "Give the study a seeded sampler", "optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))"
    ),
    "datasets": OwnSeed("Pass seed= to shuffle and train_test_split", "data.shuffle(seed=0)"),
    "gymnasium": OwnSeed(
        "Seed the environment and its action space once, before the training",
        "env.reset(seed=0); env.action_space.seed(0)",
    ),
    "webdataset": OwnSeed("Pass seed= to each shuffle, and to WebDataset for its shards", "data.shuffle(100, seed=0)"),
}


def own_seed_fix(library: InLibrary) -> list[str]:
    if own := OWN_SEEDS.get(library.package):
        return [f"{own.how}, as in:", own.example]
    return [f"Give {library.distribution} a seed of its own. Look for an argument such as seed, rng or random_state."]

"""The parameters by which libraries let a caller decide whether a result repeats."""

import re
from enum import Enum, auto
from typing import NamedTuple


class Turns(Enum):
    SEED = auto()
    WORKERS = auto()
    ORDER = auto()
    SHUFFLING = auto()


class Knob(NamedTuple):
    turns: Turns
    value: str  # the code that makes the result repeat. Empty for a seed, which is taken from the script


def _knobs(turns: Turns, value: str, names: str) -> dict[str, Knob]:
    return dict.fromkeys(names.split(), Knob(turns, value))


CHANCE = re.compile(r"sample|\brand|shuffle|uuid", re.IGNORECASE)  # in the name of a call, or in a query
KNOBS = (
    _knobs(Turns.SEED, "", "seed random_state random_seed rng")
    | _knobs(Turns.WORKERS, "1", "workers n_jobs n_workers num_workers max_workers processes num_proc")
    | _knobs(Turns.WORKERS, "1", "threads n_threads num_threads nthread nthreads thread_count")
    | _knobs(Turns.WORKERS, "False", "use_threads parallel")
    | _knobs(Turns.ORDER, "True", "maintain_order preserve_order keep_order ordered sort deterministic")
    | _knobs(Turns.SHUFFLING, "False", "shuffle")
)

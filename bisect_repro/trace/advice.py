"""What the adapters say about their frameworks, as the `advice` notes of a capture hold it."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import Any, NamedTuple

from bisect_repro.trace.events import Setting


class Topic(StrEnum):
    """A kind of fix that an adapter can word for its own framework."""

    SEED = "seed"  # about a generator
    RESTORE = "restore"  # about a generator
    ISOLATE = "isolate"  # about a generator
    EXTRA_DRAW = "extra draw in"  # about a library function
    RESEEDING = "seed in"  # about a library function
    ARGUMENT = "argument"  # about its name
    RESTORE_OPTIMIZER = "restore optimizer"
    RESTORE_SCHEDULE = "restore schedule"
    RESTORE_SCALER = "restore scaler"
    RESTORE_STATE = "restore state"
    RACE = "atomic-reduction"
    CUDNN = "cudnn-algorithm"
    AUTOTUNING = "autotuning by"  # about what does it
    UNINITIALIZED = "uninitialized"
    STALE_GRADIENTS = "stale gradients"
    RECOMPUTATION = "recomputation"
    RUNNING_STATISTICS = "running statistics"
    BUCKETS = "buckets"
    COLLECTIVE = "collective"
    COMPILERS_DRAWS = "compiler's draws"
    LAYOUT = "layout"
    MODE = "mode"
    PARALLEL_STAGE = "parallel stage"

    def about(self, subject: str) -> str:
        """The key of the fix for one generator, function or argument."""
        return f"{self} {subject}"


class Influence(NamedTuple):
    """A setting that can change what some ops compute."""

    fact: str
    cause: str
    tags: list[str] | None  # of the ops that it can change, or None for any op that rounds
    device: str
    fix: str  # {} and {!r} stand for the first run's value
    module: str  # if given, the fix is code that can run once this module is imported
    imports: str  # the line that this code needs
    chosen_by: str  # an environment variable that decides it
    values: Mapping[str, Setting] = MappingProxyType({})  # what the fix calls each value, if not the same


class Recipe(NamedTuple):
    """Code that removes a cause when it is pasted at the top of a script."""

    name: str
    module: str
    paste: str
    narrowing: str = ""  # runs in experiments only, so that the code cannot hide another cause
    sets: tuple[str, Setting] | None = None  # the setting and value that show that it took effect
    device: str = ""  # the only kind of device whose work it can change


# Python's and NumPy's generators are watched under every framework.
PYTHON_GLOBAL = "Python's random module"
PYTHON_PRIVATE = "a private random.Random"
NUMPY_GLOBAL = "NumPy's global generator"
NUMPY_PRIVATE = "a private NumPy generator"

_GENERAL: dict[str, Any] = {
    "fixes": {
        Topic.SEED.about(PYTHON_GLOBAL): ["random.seed(0)"],
        Topic.SEED.about(PYTHON_PRIVATE): ["random.Random(0)"],
        Topic.SEED.about(NUMPY_GLOBAL): ["numpy.random.seed(0)"],
        Topic.SEED.about(NUMPY_PRIVATE): ["numpy.random.default_rng(0)"],
        Topic.RESTORE.about(PYTHON_GLOBAL): [
            "Save random.getstate() in the checkpoint and pass it to random.setstate()."
        ],
        Topic.RESTORE.about(PYTHON_PRIVATE): [
            "Save the generator's getstate() in the checkpoint and pass it to setstate()."
        ],
        Topic.RESTORE.about(NUMPY_GLOBAL): [
            "Save numpy.random.get_state() in the checkpoint and pass it to set_state()."
        ],
        Topic.RESTORE.about(NUMPY_PRIVATE): [
            "Save the generator's bit_generator.state in the checkpoint and assign it back."
        ],
    },
    "seeds": {
        PYTHON_GLOBAL: {"module": "random", "paste": "import random\nrandom.seed(0)"},
        NUMPY_GLOBAL: {"module": "numpy.random", "paste": "import numpy.random\nnumpy.random.seed(0)"},
    },
}


class Advice:
    """All the advice of one capture. Where two adapters speak of one thing, the later wins."""

    def __init__(self, notes: Iterable[dict[str, Any]]) -> None:
        merged = _merge([_GENERAL, *notes])
        self.framework: str | None = merged.get("module")
        self.looks_inside = bool(merged.get("looks inside"))
        self.saves_ops = bool(merged.get("saves ops"))
        influences = map(_influence, merged.get("influences", []))
        self.influences = list({(each.fact, each.module): each for each in influences}.values())
        # Optimizer options that choose how an update is computed, not what it is.
        self.implementation_options: list[str] = merged.get("implementation options", [])
        # The parts of a buffer's name that mark it as a running statistic.
        self.statistics: list[str] = merged.get("statistics", [])
        self.seeds = {generator: _recipe(entry) for generator, entry in merged["seeds"].items()}
        self._fixes: dict[str, list[str]] = merged["fixes"]
        self._recipes: dict[str, list[Any]] = merged.get("remedies", {}) | merged.get("remedies for", {})

    def fix(self, topic: Topic, about: str | None = None) -> list[str]:
        """The framework's own fix, or nothing if it has none."""
        key = topic if about is None else topic.about(about)
        return list(self._fixes.get(key, []))

    def recipes(self, cause_or_topic: str, device: str = "") -> list[Recipe]:
        """What can be pasted against a cause, the narrowest change first. With a device, only what acts there."""
        recipes = map(_recipe, self._recipes.get(cause_or_topic, []))
        return [recipe for recipe in recipes if not device or recipe.device in ("", device)]


def _merge(notes: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for note in notes:
        for key, value in note.items():
            known = merged.get(key)
            if isinstance(known, dict) and isinstance(value, dict):
                value = known | value
            elif isinstance(known, list) and isinstance(value, list):
                value = known + value
            merged[key] = value
    return merged


def _influence(entry: dict[str, Any]) -> Influence:
    declared = entry["fact"], entry["cause"], entry["tags"], entry["device"], entry["fix"]
    return Influence(
        *declared,
        entry.get("module", ""),
        entry.get("imports", ""),
        entry.get("chosen by", ""),
        dict(entry.get("values", {})),
    )


def _recipe(entry: dict[str, Any]) -> Recipe:
    sets = entry.get("sets")
    return Recipe(
        name=entry.get("name", ""),
        module=entry["module"],
        paste=entry["paste"],
        narrowing=entry.get("narrowing", ""),
        sets=(sets[0], sets[1]) if sets else None,
        device=entry.get("device", ""),
    )

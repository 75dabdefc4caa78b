"""What the adapters say about their frameworks, as the `advice` notes of a capture hold it."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from bisect_repro.trace.generator_names import NUMPY_GLOBAL, NUMPY_PRIVATE, PYTHON_GLOBAL, PYTHON_PRIVATE
from bisect_repro.trace.notes import AdviceNote, Recipe


class Topic(StrEnum):
    """A kind of fix that an adapter can word for its own framework."""

    SEED = "seed"  # about a generator
    RESTORE = "restore"  # about a generator
    ISOLATE = "isolate"  # about a generator
    EXTRA_DRAW = "extra draw in"  # about a library function
    RESEEDING = "seed in"  # about a library function
    SEED_SOURCE = "seed source"  # no fix: where a generator with no seed got one. Also about what seeded it
    GIVE_SEED = "give a seed to"  # about what seeded it. In both, {} stands for the line
    PUT_BACK = "put back"  # about the last part of a buffer's name
    ARGUMENT = "argument"  # about its name
    RESTORE_OPTIMIZER = "restore optimizer"
    RESTORE_SCHEDULE = "restore schedule"
    RESTORE_SCALER = "restore scaler"
    RESTORE_STATE = "restore state"
    RACE = "atomic-reduction"
    CUDNN = "cudnn-algorithm"
    AUTOTUNING = "autotuning by"  # about what does it
    WAIT = "wait"
    WAIT_FOR_STREAM = "wait for a stream"
    WAIT_ON_HOST = "wait on the host"
    WAIT_FOR_COPY = "wait for a copy"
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


_GENERAL = AdviceNote(
    fixes={
        Topic.SEED_SOURCE: ["It took its seed from the operating system at {}."],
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
    seeds={
        PYTHON_GLOBAL: Recipe(module="random", paste="import random\nrandom.seed(0)"),
        NUMPY_GLOBAL: Recipe(module="numpy.random", paste="import numpy.random\nnumpy.random.seed(0)"),
    },
)


class Advice:
    """All the advice of one capture. Where two adapters speak of one thing, the later wins."""

    def __init__(self, notes: Iterable[AdviceNote]) -> None:
        notes = [_GENERAL, *notes]
        self.framework = next((note.module for note in reversed(notes) if note.module), None)
        self.has_ops = all(note.has_ops for note in notes)
        self.looks_inside = any(note.looks_inside for note in notes)
        self.saves_ops = any(note.saves_ops for note in notes)
        self.takes_grafts = any(note.takes_grafts for note in notes)
        influences = {(each.fact, each.module): each for note in notes for each in note.influences}
        self.influences = list(influences.values())
        self.implementation_options = [option for note in notes for option in note.implementation_options]
        self.statistics = [part for note in notes for part in note.statistics]
        self.seeds: dict[str, Recipe] = {}
        self._fixes: dict[str, Sequence[str]] = {}
        self._recipes: dict[str, Sequence[Recipe]] = {}
        for note in notes:
            self.seeds.update(note.seeds)
            self._fixes.update(note.fixes)
            self._recipes.update(note.remedies)
        for note in notes:
            self._recipes.update(note.remedies_for)

    def fix(self, topic: Topic, about: str | None = None) -> list[str]:
        """The framework's own fix, or nothing if it has none."""
        key = topic if about is None else topic.about(about)
        return list(self._fixes.get(key, []))

    def fix_at(self, line: str, topic: Topic, about: str | None = None) -> list[str]:
        """As `fix`, for a topic in which {} stands for a line."""
        return [sentence.replace("{}", line) for sentence in self.fix(topic, about)]

    def recipes(self, cause_or_topic: str, device: str = "") -> list[Recipe]:
        """What can be pasted against a cause, the narrowest change first. With a device, only what acts there."""
        recipes = self._recipes.get(cause_or_topic, [])
        return [recipe for recipe in recipes if not device or recipe.device in ("", device)]

"""What the capture tells a reader about Keras: the lines that fix a cause."""

from bisect_repro.recording.advice import Library
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.generator_names import PYTHON_GLOBAL
from bisect_repro.trace.notes import AdviceNote

INITIALIZER = "a Keras initializer"
SEED_GENERATOR = "a Keras SeedGenerator"
SEED_DRAW = "SeedGenerator.next"

_SEED = "keras.utils.set_random_seed(0)"
_SAVE_ALL = "Save the whole model with model.save() and resume with keras.models.load_model()."

ADVICE = AdviceNote(
    fixes={
        # Keras takes every default seed from Python's random module, which tf.random.set_seed does not reach.
        Topic.SEED.about(PYTHON_GLOBAL): [_SEED],
        Topic.SEED.about(INITIALIZER): [_SEED],
        Topic.SEED.about(SEED_GENERATOR): [_SEED],
        Topic.RESTORE.about(SEED_GENERATOR): [
            "Saved models leave out seed generators. Save model.variables, which holds them, and assign it back."
        ],
        Topic.ISOLATE.about(SEED_GENERATOR): ["with keras.StatelessScope(): ..."],
        Topic.RESTORE_OPTIMIZER: [_SAVE_ALL],
        Topic.RESTORE_SCHEDULE: [_SAVE_ALL],
        Topic.RESTORE_STATE: [_SAVE_ALL],
        Topic.RUNNING_STATISTICS: ["Pass training=False in the extra call."],
        Topic.MODE: ["Pass the same value of training in both runs."],
    },
    statistics=["moving_"],
    seeds={PYTHON_GLOBAL: Library("keras", "import keras").recipe("a seed", _SEED)},
)

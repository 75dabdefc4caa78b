"""What the capture tells a reader about Keras: the lines that fix a cause."""

from bisect_repro.recording import python_random

INITIALIZER = "a Keras initializer"
SEED_GENERATOR = "a Keras SeedGenerator"
SEED_DRAW = "SeedGenerator.next"

_SEED = "keras.utils.set_random_seed(0)"
_SAVE_ALL = "Save the whole model with model.save() and resume with keras.models.load_model()."

ADVICE = {
    "fixes": {
        # Keras takes every default seed from Python's random module, which tf.random.set_seed does not reach.
        f"seed {python_random.GLOBAL}": [_SEED],
        f"seed {INITIALIZER}": [_SEED],
        f"seed {SEED_GENERATOR}": [_SEED],
        f"restore {SEED_GENERATOR}": [
            "Saved models leave out seed generators. Save model.variables, which holds them, and assign it back."
        ],
        f"isolate {SEED_GENERATOR}": ["with keras.StatelessScope(): ..."],
        "restore optimizer": [_SAVE_ALL],
        "restore schedule": [_SAVE_ALL],
        "restore state": [_SAVE_ALL],
        "running statistics": ["Pass training=False in the extra call."],
        "mode": ["Pass the same value of training in both runs."],
    },
    "seeds": {python_random.GLOBAL: {"name": "a seed", "module": "keras", "paste": f"import keras\n{_SEED}"}},
}

"""What the capture tells a reader about TensorFlow: which facts can change which ops, and how to fix each cause."""

from bisect_repro.recording.advice import SAME_MACHINE, influence
from bisect_repro.trace.events import Tag

GLOBAL_GENERATOR = "TensorFlow's global generator"
EXPLICIT_GENERATOR = "a tf.random.Generator"
OP_GENERATOR = "the generator of an op with its own seed"
NAME_ORDER = "The alphabetical order of the graph's ops"

_DETERMINISM = "tf.config.experimental.enable_op_determinism()"
_SEED = "tf.random.set_seed(0)"
_THREADS = "tf.config.threading.set_intra_op_parallelism_threads({})"
_IMPORT = "import tensorflow as tf"


def _remedy(name: str, *lines: str) -> dict[str, str]:
    return {"name": name, "module": "tensorflow", "paste": "\n".join([_IMPORT, *lines])}


INFLUENCES = [
    influence("threads", "threads", _THREADS, device="cpu"),
    influence(
        "jit_compile", "kernel-choice", "Use the same jit_compile setting in both runs, or compare with --tolerant."
    ),
    influence(
        NAME_ORDER,
        "kernel-choice",
        "TensorFlow orders a graph's sums by name. Give the layers the same names in both runs: "
        "call keras.backend.clear_session() before building the model.",
    ),
    influence("op determinism", "kernel-choice", f"Call {_DETERMINISM} in both runs or in neither."),
    influence(
        "tensor_float_32",
        "precision",
        "tf.config.experimental.enable_tensor_float_32_execution({})",
        [Tag.MATMUL, Tag.CONVOLUTION, Tag.RNN],
        "cuda",
    ),
    influence("TF_ENABLE_ONEDNN_OPTS", "kernel-choice", "", None, "cpu"),
    influence("TF_XLA_FLAGS", "kernel-choice", ""),
    influence("ONEDNN_MAX_CPU_ISA", "platform", "", None, "cpu"),
    influence("cpu", "platform", SAME_MACHINE, None, "cpu"),
    influence("tensorflow", "platform", SAME_MACHINE),
]

ADVICE = {
    "module": "tensorflow",
    "imported as": {"tf": "tensorflow"},
    "looks inside": True,
    "influences": INFLUENCES,
    "fixes": {
        "atomic-reduction": [_DETERMINISM],
        "restore optimizer": [
            "Put the optimizer in the tf.train.Checkpoint, or save the whole model with model.save()."
        ],
        "restore schedule": ["Save and restore the optimizer with the model: the schedule follows its iterations."],
        "restore state": ["Put that variable in the checkpoint and restore it."],
        "mode": ["Pass the same value of training in both runs."],
    },
    "remedies": {
        "atomic-reduction": [
            _remedy("op determinism", _DETERMINISM),
            # With op determinism on, a random op with no seed raises.
            _remedy("op determinism and a seed", _DETERMINISM, _SEED),
            _remedy("one thread", _THREADS.format(1)),
        ],
    },
}

# Also true of a script that uses TensorFlow only to load data.
DATA_ADVICE = {
    "fixes": {
        f"seed {GLOBAL_GENERATOR}": [_SEED],
        f"seed {EXPLICIT_GENERATOR}": ["tf.random.Generator.from_seed(0)"],
        f"restore {GLOBAL_GENERATOR}": [
            "Its state cannot be saved. Draw from a tf.random.Generator in the checkpoint."
        ],
        f"restore {EXPLICIT_GENERATOR}": ["Put the generator in the tf.train.Checkpoint."],
        "parallel stage": [_DETERMINISM],
    },
    "remedies for": {"parallel stage": [_remedy("op determinism", _DETERMINISM)]},
    "seeds": {GLOBAL_GENERATOR: _remedy("a seed", _SEED)},
}

"""What the capture tells a reader about TensorFlow: which facts can change which ops, and how to fix each cause."""

from bisect_repro.recording.advice import SAME_MACHINE, Library, influence
from bisect_repro.recording.compiled.xla_flags import NO_AUTOTUNING, XLA
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Tag
from bisect_repro.trace.facts import Fact, Tuned
from bisect_repro.trace.notes import AdviceNote

GLOBAL_GENERATOR = "TensorFlow's global generator"
EXPLICIT_GENERATOR = "a tf.random.Generator"
OP_GENERATOR = "the generator of an op with its own seed"
NAME_ORDER = "The alphabetical order of the graph's ops"
GPU = "TensorFlow's GPU"
CUDA = "TensorFlow's CUDA"
CUDNN = "TensorFlow's cuDNN"
OWN_TUNER = "TensorFlow"

_DETERMINISM = "tf.config.experimental.enable_op_determinism()"
_SEED = "tf.random.set_seed(0)"
_THREADS = "tf.config.threading.set_intra_op_parallelism_threads({})"
_TF = Library("tensorflow", "import tensorflow as tf")
_OS = Library("tensorflow", "import os")
_NO_TIMING = 'os.environ["TF_CUDNN_USE_AUTOTUNE"] = "0"'
_UNTUNED = Fact.AUTOTUNED, Tuned.NOTHING

INFLUENCES = [
    _TF.switch("threads", "threads", _THREADS, device="cpu"),
    influence(
        Fact.FUSED, "kernel-choice", "Use the same jit_compile setting in both runs, or compare with --tolerant."
    ),
    influence(
        NAME_ORDER,
        "kernel-choice",
        "TensorFlow orders a graph's sums by name. Give the layers the same names in both runs: "
        "call keras.backend.clear_session() before building the model.",
    ),
    influence("op determinism", "kernel-choice", f"Call {_DETERMINISM} in both runs or in neither."),
    _TF.switch(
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
    influence("XLA_FLAGS", "kernel-choice", "", None, "cuda"),
    influence(GPU, "platform", SAME_MACHINE, None, "cuda"),
    influence(CUDA, "platform", SAME_MACHINE, None, "cuda"),
    influence(CUDNN, "platform", SAME_MACHINE, [Tag.CONVOLUTION, Tag.RNN], "cuda"),
]

ADVICE = AdviceNote(
    module="tensorflow",
    looks_inside=True,
    influences=INFLUENCES,
    fixes={
        Topic.RACE: [_DETERMINISM],
        Topic.AUTOTUNING.about(XLA): [NO_AUTOTUNING],
        Topic.AUTOTUNING.about(OWN_TUNER): [_NO_TIMING],
        Topic.RESTORE_OPTIMIZER: [
            "Put the optimizer in the tf.train.Checkpoint, or save the whole model with model.save()."
        ],
        Topic.RESTORE_SCHEDULE: ["Save and restore the optimizer with the model: the schedule follows its iterations."],
        Topic.RESTORE_STATE: ["Put that variable in the checkpoint and restore it."],
        Topic.MODE: ["Pass the same value of training in both runs."],
    },
    remedies={
        Topic.RACE: [
            _TF.recipe("op determinism", _DETERMINISM),
            # With op determinism on, a random op with no seed raises.
            _TF.recipe("op determinism and a seed", _DETERMINISM, _SEED),
            _TF.recipe("one thread", _THREADS.format(1), sets=(Fact.THREADS, 1), device="cpu"),
        ],
    },
    # Op determinism would end autotuning too, but it also ends races, and so would not tell the two apart.
    remedies_for={
        Topic.AUTOTUNING.about(XLA): [_OS.recipe("no autotuning", NO_AUTOTUNING, sets=_UNTUNED)],
        Topic.AUTOTUNING.about(OWN_TUNER): [_OS.recipe("no autotuning", _NO_TIMING, sets=_UNTUNED)],
    },
)

# Also true of a script that uses TensorFlow only to load data.
DATA_ADVICE = AdviceNote(
    fixes={
        Topic.SEED.about(GLOBAL_GENERATOR): [_SEED],
        Topic.SEED.about(EXPLICIT_GENERATOR): ["tf.random.Generator.from_seed(0)"],
        Topic.RESTORE.about(GLOBAL_GENERATOR): [
            "Its state cannot be saved. Draw from a tf.random.Generator in the checkpoint."
        ],
        Topic.RESTORE.about(EXPLICIT_GENERATOR): ["Put the generator in the tf.train.Checkpoint."],
        Topic.PARALLEL_STAGE: [_DETERMINISM],
    },
    remedies_for={Topic.PARALLEL_STAGE: [_TF.recipe("op determinism", _DETERMINISM)]},
    seeds={GLOBAL_GENERATOR: _TF.recipe("a seed", _SEED)},
)

"""What the capture tells a reader about JAX: which facts can change a result, and the lines that fix a cause."""

from bisect_repro.recording.advice import SAME_MACHINE, Library, influence
from bisect_repro.recording.compiled.xla_flags import NO_AUTOTUNING, XLA
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.facts import Fact, Tuned
from bisect_repro.trace.notes import AdviceNote, Influence

_JAX = Library("jax", "import jax")
_OS = Library("jax", "import os")
_SAME_MODE = "Put the model in the same mode in both runs: after model.eval(), call model.train() again."
_DETERMINISTIC = 'os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"'


def _option(name: str, cause: str) -> Influence:
    return _JAX.switch(name, cause, f'jax.config.update("{name}", {{!r}})')


ADVICE = AdviceNote(
    module="jax",
    looks_inside=True,
    influences=[
        _option("jax_enable_x64", "precision"),
        _option("jax_default_matmul_precision", "precision"),
        _option("jax_threefry_partitionable", "config"),
        _option("jax_default_prng_impl", "config"),
        influence("NVIDIA_TF32_OVERRIDE", "precision", "", device="cuda"),
        influence("XLA_FLAGS", "kernel-choice", ""),
        influence(
            "usable CPUs",
            "threads",
            "Let both runs use the same number of CPUs, for example with taskset.",
            device="cpu",
        ),
        influence("cpu", "platform", SAME_MACHINE, device="cpu"),
        *(influence(fact, "platform", SAME_MACHINE) for fact in ("jax", "jaxlib", "JAX device", "JAX device count")),
    ],
    fixes={
        Topic.RACE: [_DETERMINISTIC],
        Topic.AUTOTUNING.about(XLA): [NO_AUTOTUNING],
        Topic.ARGUMENT.about("deterministic"): [_SAME_MODE],
        Topic.ARGUMENT.about("use_running_average"): [_SAME_MODE],
        Topic.RESTORE_OPTIMIZER: [
            "Save the optimizer's state in the checkpoint, and go on from it and not from init()."
        ],
        Topic.RESTORE_STATE: ["Save it in the checkpoint, and load it with the parameters."],
    },
    remedies={Topic.RACE: [_OS.recipe("deterministic ops", _DETERMINISTIC)]},
    remedies_for={
        Topic.AUTOTUNING.about(XLA): [_OS.recipe("no autotuning", NO_AUTOTUNING, sets=(Fact.AUTOTUNED, Tuned.NOTHING))]
    },
)

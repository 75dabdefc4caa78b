"""What XLA_FLAGS says about autotuning on a GPU, and the advice that JAX and TensorFlow share."""

import os
from collections.abc import Collection

from bisect_repro.trace.events import Settings, Tag
from bisect_repro.trace.facts import Fact, Tuned

XLA = "XLA"
NO_AUTOTUNING = 'os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"'

_TAKE_THE_FIRST_KERNEL = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")


def autotunes() -> bool:
    """Whether XLA times kernels as it compiles for a GPU. With results from a file, it is taken not to."""
    pairs = (flag.removeprefix("--").partition("=") for flag in os.environ.get("XLA_FLAGS", "").split())
    flags = {name: value.lower() for name, _, value in pairs}
    if any(flags.get(name) in ("", "true", "1") for name in _TAKE_THE_FIRST_KERNEL):
        return False
    return flags.get("xla_gpu_autotune_level") != "0" and not flags.get("xla_gpu_load_autotune_results_from")


def autotuning(tags: Collection[str], *, is_on: bool, tuner: str = XLA) -> Settings:
    """The settings of work on a GPU that holds ops with these tags."""
    if Tag.CONVOLUTION in tags:
        tuned = Tuned.CONVOLUTIONS
    elif Tag.MATMUL in tags:
        tuned = Tuned.MATRIX_PRODUCTS
    else:
        return ()
    return (Fact.AUTOTUNER, tuner), (Fact.AUTOTUNED, tuned if is_on else Tuned.NOTHING)

"""The settings and facts that can change what a TensorFlow kernel computes."""

import os
from functools import cache

import tensorflow as tf

from bisect_repro.adapters.tensorflow import private
from bisect_repro.recording.machine.environment import usable_cpus
from bisect_repro.trace.events import Settings
from bisect_repro.trace.facts import Fact


@cache
def threads() -> int:
    """Slow to ask for, and fixed once the first op has run."""
    if chosen := int(tf.config.threading.get_intra_op_parallelism_threads()):
        return chosen
    text = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    if text.isdecimal() and int(text):
        return int(text)
    return usable_cpus()


def kernel_settings() -> Settings:
    return (
        (Fact.THREADS, threads()),
        ("op determinism", private.determinism_is_on()),
        ("tensor_float_32", tf.config.experimental.tensor_float_32_execution_enabled()),
    )


@cache
def device_name(full_name: str) -> str:
    """A device's name as the other adapters spell it, such as "cpu" or "cuda:0"."""
    kind, _, number = full_name.rpartition("device:")[2].lower().partition(":")
    return "cpu" if kind in ("cpu", "") else f"{'cuda' if kind == 'gpu' else kind}:{number}"

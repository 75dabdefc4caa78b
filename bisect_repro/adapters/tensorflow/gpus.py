"""What can change a result on a GPU: its model, the libraries beneath TensorFlow, and autotuning."""

import ctypes
import os
from collections.abc import Collection

import tensorflow as tf

from bisect_repro.adapters.tensorflow import advice, private
from bisect_repro.recording import xla_flags
from bisect_repro.trace.events import Setting, Settings, Tag

_CUDA_LIBRARIES = ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0")
_CUDNN_LIBRARIES = ("libcudnn.so.9", "libcudnn.so.8")


def describe() -> dict[str, Setting]:
    """Call this only once the script has used a GPU. It asks the driver about devices, and starts none."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    models = sorted({each.get("device_name", "unknown") for each in details})
    built_with = tf.sysconfig.get_build_info()
    facts = {
        advice.GPU: ", ".join(models),
        advice.CUDA: _loaded_cuda() or built_with.get("cuda_version"),
        advice.CUDNN: _loaded_cudnn() or built_with.get("cudnn_version"),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS"),
    }
    return {name: value for name, value in facts.items() if value}


def _loaded(names: Collection[str]) -> ctypes.CDLL | None:
    """The first of these libraries that the process has loaded already."""
    for name in names if hasattr(os, "RTLD_NOLOAD") else ():
        try:
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
    return None


def _loaded_cuda() -> str | None:
    library, version = _loaded(_CUDA_LIBRARIES), ctypes.c_int()
    if library is None or library.cudaRuntimeGetVersion(ctypes.byref(version)):
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _loaded_cudnn() -> str | None:
    """The version of the loaded cuDNN, as one number such as 90300, which is how TensorFlow logs it."""
    library = _loaded(_CUDNN_LIBRARIES)
    return None if library is None else str(library.cudnnGetVersion())


def autotuning(tags: Collection[str], *, by_xla: bool) -> Settings:
    """The settings of work on a GPU that holds ops with these tags."""
    is_free = not private.determinism_is_on()
    if by_xla:
        return xla_flags.autotuning(tags, is_on=is_free and xla_flags.autotunes())
    if Tag.CONVOLUTION not in tags:  # a plain matrix product is not timed
        return ()
    is_asked = os.environ.get("TF_CUDNN_USE_AUTOTUNE", "").lower() not in ("0", "false")
    return xla_flags.autotuning(tags, is_on=is_free and is_asked, tuner=advice.OWN_TUNER)

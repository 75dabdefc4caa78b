"""What can change a result on a GPU: its model, the libraries beneath TensorFlow, and autotuning."""

import ctypes
import os
from collections.abc import Collection

import tensorflow as tf

from bisect_repro.adapters.tensorflow import advice, private
from bisect_repro.recording.compiled import xla_flags
from bisect_repro.trace.events import Setting, Settings, Tag

_CUDA_LIBRARIES = ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0")
_CUDNN_LIBRARIES = ("libcudnn.so.9", "libcudnn.so.8")


def describe() -> dict[str, Setting]:
    """Call this only once the script has used a GPU. It asks the driver about devices, and starts none."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    models = sorted({each.get("device_name", "unknown") for each in details})
    built_with = tf.sysconfig.get_build_info()
    cuda, cudnn = built_with.get("cuda_version"), built_with.get("cudnn_version")
    facts = {
        advice.GPU: ", ".join(models),
        advice.CUDA: _loaded_cuda(cuda) or cuda,
        advice.CUDNN: _loaded_cudnn(cudnn) or cudnn,
        "XLA_FLAGS": os.environ.get("XLA_FLAGS"),
    }
    return {name: value for name, value in facts.items() if value}


def _loaded(names: Collection[str], built_with: str | None) -> ctypes.CDLL | None:
    """The first of these libraries that the process has loaded already, and that TensorFlow's build can use."""
    if not hasattr(os, "RTLD_NOLOAD"):
        return None
    if built_with:  # PyTorch may have loaded another major version
        major = built_with.partition(".")[0]
        names = [name for name in names if f".so.{major}" in name]
    for name in names:
        try:
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
    return None


def _loaded_cuda(built_with: str | None) -> str | None:
    library, version = _loaded(_CUDA_LIBRARIES, built_with), ctypes.c_int()
    if library is None or library.cudaRuntimeGetVersion(ctypes.byref(version)):
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _loaded_cudnn(built_with: str | None) -> str | None:
    """The version of the loaded cuDNN, as one number such as 90300, which is how TensorFlow logs it."""
    library = _loaded(_CUDNN_LIBRARIES, built_with)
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

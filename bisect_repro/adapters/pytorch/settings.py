"""The settings that change PyTorch's numbers, and the facts about the build and the devices."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import backends

from bisect_repro.adapters.pytorch import private
from bisect_repro.trace.events import Setting, Settings, Tag
from bisect_repro.trace.facts import Fact

CommonState = tuple[int, int, bool, bool]  # threads, deterministic mode, grad mode, and flushing of denormals

_MODES = ("off", "warn only", "on")
_SMALLEST_DOUBLE = 5e-324
# In inference mode these arrive whole, with their default arguments left out.
_WHOLE_CONVOLUTION = re.compile(r"conv(_transpose)?\dd")
_CONVOLUTION_DEFAULTS = {"stride": [1], "padding": [0], "dilation": [1], "output_padding": [0], "groups": 1}


_ONEDNN = {"mkldnn.enabled": lambda: backends.mkldnn.enabled}
_CUDNN = {
    "cudnn.enabled": lambda: backends.cudnn.enabled,
    Fact.CUDNN_DETERMINISTIC: lambda: backends.cudnn.deterministic,
}
_ATTENTION = {
    "flash attention": backends.cuda.flash_sdp_enabled,
    "efficient attention": backends.cuda.mem_efficient_sdp_enabled,
    "cuDNN attention": backends.cuda.cudnn_sdp_enabled,
    "math attention": backends.cuda.math_sdp_enabled,
}
_cuda: Any = backends.cuda
_READERS: dict[tuple[str, str], Mapping[str, Callable[[], Any]]] = {
    ("cpu", Tag.MATMUL): _ONEDNN | {"CPU matmul precision": lambda: private.fp32_precision("mkldnn", "matmul")},
    ("cpu", Tag.CONVOLUTION): _ONEDNN | {"CPU convolution precision": lambda: private.fp32_precision("mkldnn", "conv")},
    ("cpu", Tag.RNN): _ONEDNN | {"CPU RNN precision": lambda: private.fp32_precision("mkldnn", "rnn")},
    ("cpu", Tag.ONEDNN): _ONEDNN,
    ("cpu", Tag.ATTENTION): _ATTENTION,
    ("cuda", Tag.MATMUL): {
        "CUDA matmul precision": lambda: private.fp32_precision("cuda", "matmul"),
        "float16 reduction": lambda: backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bfloat16 reduction": lambda: backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        "float16 accumulation": private.accumulates_in_float16,
        "CUDA BLAS library": lambda: _cuda.preferred_blas_library().name.lower(),
    },
    ("cuda", Tag.CONVOLUTION): {
        **_CUDNN,
        Fact.CUDNN_BENCHMARK: lambda: backends.cudnn.benchmark,  # only convolutions are timed
        "cuDNN convolution precision": lambda: private.fp32_precision("cudnn", "conv"),
    },
    ("cuda", Tag.RNN): _CUDNN | {"cuDNN RNN precision": lambda: private.fp32_precision("cudnn", "rnn")},
    ("cuda", Tag.CUDNN): _CUDNN,
    ("cuda", Tag.ATTENTION): _ATTENTION,
}


def common_state() -> CommonState:
    """What every op depends on, in a form that is quick to read."""
    return (
        torch.get_num_threads(),
        private.deterministic_algorithms() and torch.get_deterministic_debug_mode(),
        torch.is_grad_enabled(),
        _SMALLEST_DOUBLE * 1.0 == 0.0,  # `set_flush_denormal` has no getter, but it acts on Python's floats too
    )


@functools.cache
def common_settings(state: CommonState) -> Settings:
    threads, deterministic, gradients, flushing = state
    return (
        (Fact.THREADS, threads),
        (Fact.DETERMINISTIC_ALGORITHMS, _MODES[deterministic]),
        (Fact.GRAD_MODE, gradients),
        ("flush denormals", flushing),
    )


def kernel_settings(tags: frozenset[str] | None, device: str) -> Settings:
    """The settings for ops with these tags on this device, or for all its ops if `tags` is None."""
    return tuple([(name, read()) for name, read in _readers(tags, device)])


@functools.cache
def _readers(tags: frozenset[str] | None, device: str) -> list[tuple[str, Callable[[], Any]]]:
    kind = device.partition(":")[0]
    groups = [
        group for (its_kind, tag), group in _READERS.items() if its_kind == kind and (tags is None or tag in tags)
    ]
    return list({name: read for group in groups for name, read in group.items()}.items())


def autocast_setting() -> Settings:
    """Read at layer boundaries, since autocast has already been applied, and switched off, when an op arrives."""
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return ((Fact.AUTOCAST, "off"),)
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    dtypes = [str(torch.get_autocast_dtype(kind)).removeprefix("torch.") for kind in kinds]
    return ((Fact.AUTOCAST, ", ".join(dtypes)),)


def backend_of(name: str, arguments: Mapping[str, Any]) -> str | None:
    """The back end that runs a convolution, RNN or attention op."""
    if whole := _WHOLE_CONVOLUTION.fullmatch(name):
        given = {key: value for key, value in arguments.items() if not isinstance(value, str)}  # as padding="same"
        name, arguments = "convolution", _CONVOLUTION_DEFAULTS | given | {"transposed": bool(whole[1])}
    if name in ("convolution", "_convolution", "convolution_backward"):
        try:
            # It is the one back end that PyTorch's Python enum does not name.
            return private.convolution_backend(dict(arguments)).replace("???", "MkldnnTranspose")
        except (RuntimeError, TypeError):
            return None
    match = re.search(r"cudnn|miopen|mkldnn|flash|efficient", name)
    return match[0].capitalize() if match else None


def describe_build() -> dict[str, Setting]:
    return {
        "torch": str(torch.__version__),
        "CPU capability": backends.cpu.get_cpu_capability(),
        "threads at start": torch.get_num_threads(),
        "CUDA": torch.version.cuda or torch.version.hip,
    }


def describe_device(device: str) -> dict[str, Setting]:
    """Call only for a device that the run has used, so that recording never initialises CUDA."""
    if not device.startswith("cuda"):
        return {}
    properties = torch.cuda.get_device_properties(device)
    facts: dict[str, Setting] = {"GPU": f"{properties.name} (sm_{properties.major}{properties.minor})"}
    with contextlib.suppress(RuntimeError):  # cuDNN does not suit this build or GPU, and the run may not need it
        facts["cuDNN"] = backends.cudnn.version()
    return facts

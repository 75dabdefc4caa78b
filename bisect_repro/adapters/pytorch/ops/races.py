"""Which kernels add or write in racing order. PyTorch has no tag for it, so this is a table by op and device."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from bisect_repro.adapters.pytorch.advice import NO_DETERMINISTIC_KERNEL, OWN_SWITCH
from bisect_repro.trace.events import Setting
from bisect_repro.trace.facts import Fact

_INDEX_PUT = re.compile(r"_?(unsafe_)?index_put(_impl)?_?|put_?")
# A CPU does fewer updates than these on one thread.
_SERIAL_ADDS, _SERIAL_WRITES = 2**15, 3000
_CUDA_ALWAYS = re.compile(
    r"(index_copy|put)_?|histc|max_unpool\dd|_ctc_loss_backward|_embedding_bag_(dense_)?backward"
    r"|embedding_dense_backward|grid_sampler_\dd_backward|cudnn_grid_sampler_backward"
    r"|(avg_pool3d|_?adaptive_(avg|max)_pool[23]d|max_pool3d_with_indices|fractional_max_pool\dd)_backward"
    r"|_?upsample_(linear1d|bilinear2d|bicubic2d|trilinear3d)(_aa)?_backward"
    r"|(reflection|replication)_pad\dd_backward"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention_backward|_(flash|efficient|cudnn)_attention_backward"
    r"|torchvision\._((ps_)?roi_(align|pool)|deform_conv2d)_backward"
)
_CUDA_SUMS = re.compile(r"(index_add|index_reduce|scatter_add|scatter_reduce)_?")
_CUDA_SCANS = re.compile(r"(cumsum|cumprod)_?|_?logcumsumexp")
# These have a deterministic kernel, which "warn only" also selects.
_CUDA_CURED = re.compile(
    r"(index_add|index_copy|cumsum)_?|_?(unsafe_)?index_put(_impl)?_?|embedding_dense_backward"
    r"|max_pool3d_with_indices_backward"
)
# In deterministic mode these raise. For some others, such as bilinear upsampling, Python then takes another path.
_CUDA_INCURABLE = re.compile(
    r"put_?|histc|bincount|(nan)?median|nll_loss2d_forward|max_unpool\dd|index_reduce_?|_ctc_loss_backward"
    r"|grid_sampler_\dd_backward|cudnn_grid_sampler_backward|reflection_pad[13]d_backward"
    r"|(avg_pool3d|_adaptive_avg_pool[23]d|adaptive_max_pool2d|fractional_max_pool\dd)_backward"
    r"|_?upsample_(linear1d|bicubic2d|bilinear2d_aa|bicubic2d_aa)_backward"
)
_NO_REDUCTION = 0


def race_in(
    name: str, arguments: Mapping[str, Any], device: str, settings: Mapping[str, Setting]
) -> dict[str, Setting] | None:
    """None if an op cannot race. Otherwise the settings that say why deterministic mode would not mend it, if any."""
    is_of_an_extension = "." in name
    if is_of_an_extension and arguments.get("deterministic") is False:
        return {Fact.THREADS_FROM: OWN_SWITCH}
    if not may_race(name, arguments, device, settings):
        return None
    is_incurable = device.startswith("cuda") and _CUDA_INCURABLE.fullmatch(name)
    return {Fact.THREADS_FROM: NO_DETERMINISTIC_KERNEL} if is_incurable else {}


def may_race(name: str, arguments: Mapping[str, Any], device: str, settings: Mapping[str, Setting]) -> bool:
    mode = settings.get(Fact.DETERMINISTIC_ALGORITHMS)
    if mode == "on":
        return False
    if device.startswith("cuda"):
        cured = _CUDA_CURED.fullmatch(name) or (name.startswith("scatter") and arguments.get("reduce") != "prod")
        return not (mode == "warn only" and cured) and _races_on_cuda(name, arguments)
    if mode == "warn only" or settings.get(Fact.THREADS) == 1:
        return False
    if _INDEX_PUT.fullmatch(name):
        if arguments.get("accumulate"):
            return arguments["self"].dtype == torch.float32 and _updates(arguments) >= _SERIAL_ADDS
        return _updates(arguments) >= _SERIAL_WRITES
    return name in ("index_copy", "index_copy_", "max_unpool2d", "max_unpool3d")


def _races_on_cuda(name: str, arguments: Mapping[str, Any]) -> bool:
    if _INDEX_PUT.fullmatch(name) and "index" in name:
        # Accumulation sorts first; assignment keeps the last writer.
        return not arguments.get("accumulate") and _updates(arguments) > 1
    if _CUDA_SUMS.fullmatch(name):
        return _rounds(arguments["self"].dtype) and arguments.get("reduce") not in ("amax", "amin")
    if _CUDA_SCANS.fullmatch(name):  # only a single row is scanned by many blocks
        values = arguments["self"]
        single_row = values.ndim > 0 and values.numel() == values.shape[arguments["dim"]]
        return single_row and _rounds(arguments.get("dtype") or values.dtype)
    if name in ("scatter", "scatter_"):
        return "src" in arguments  # writers of one scalar agree
    if name == "bincount":
        return arguments.get("weights") is not None
    if name == "nll_loss2d_forward":
        return bool(arguments["reduction"] != _NO_REDUCTION)
    if name in ("median", "nanmedian"):
        return "dim" in arguments  # any of the equal values may give the index
    return bool(_CUDA_ALWAYS.fullmatch(name))


def _rounds(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _updates(arguments: Mapping[str, Any]) -> int:
    """How many elements an `index_put` or `put` adds."""
    if "indices" not in arguments:
        return int(arguments["index"].numel())
    target, indices = arguments["self"], list(arguments["indices"])
    given = [index for index in indices if index is not None]
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return 0  # a mask names each element once
    kept = [size for axis, size in enumerate(target.shape) if axis >= len(indices) or indices[axis] is None]
    sizes = [
        max(index.shape[-axis] if index.ndim >= axis else 1 for index in given)
        for axis in range(1, max(index.ndim for index in given) + 1)
    ]
    return math.prod(sizes) * math.prod(kept)

"""Which kernels add or write in racing order. PyTorch has no tag for it, so this is a table by op and device."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from bisect_repro.trace.events import Setting

_INDEX_PUT = re.compile(r"_?(unsafe_)?index_put(_impl)?_?|put_?")
# A CPU does fewer updates than these on one thread.
_SERIAL_ADDS, _SERIAL_WRITES = 2**15, 3000
_CUDA_ALWAYS = re.compile(
    r"(index_add|index_copy|index_reduce|scatter|scatter_add|scatter_reduce|put|cumsum)_?"
    r"|bincount|histc|max_unpool\dd|_ctc_loss_backward|nll_loss2d_forward|_embedding_bag_(dense_)?backward"
    r"|embedding_dense_backward|grid_sampler_\dd_backward|cudnn_grid_sampler_backward"
    r"|(avg_pool3d|_?adaptive_(avg|max)_pool[23]d|max_pool3d_with_indices|fractional_max_pool\dd)_backward"
    r"|_?upsample_(linear1d|bilinear2d|bicubic2d|trilinear3d)(_aa)?_backward"
    r"|(reflection|replication)_pad\dd_backward"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention_backward|_(flash|efficient)_attention_backward"
)


def may_race(name: str, arguments: Mapping[str, Any], device: str, settings: Mapping[str, Setting]) -> bool:
    mode = settings.get("deterministic algorithms")
    if mode == "on":
        return False
    if device.startswith("cuda"):
        if mode == "warn only" and re.match(r"_?index|scatter|cumsum|embedding", name):
            return False  # these have a deterministic kernel, which this mode also selects
        if _INDEX_PUT.fullmatch(name) and "index" in name:
            return not arguments.get("accumulate")  # accumulation sorts first; assignment keeps the last writer
        return bool(_CUDA_ALWAYS.fullmatch(name))
    if mode == "warn only" or settings.get("threads") == 1:
        return False
    if _INDEX_PUT.fullmatch(name):
        if arguments.get("accumulate"):
            return arguments["self"].dtype == torch.float32 and _updates(arguments) >= _SERIAL_ADDS
        return _updates(arguments) >= _SERIAL_WRITES
    return name in ("index_copy", "index_copy_", "max_unpool2d", "max_unpool3d")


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

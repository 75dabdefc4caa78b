"""Digests and sketches in plain tensor ops, which run on the tensor's own device and never wait for it.

The digest is two sums of 32-bit words times fixed random 64-bit keys, modulo 2**64. Tensors that differ agree in one
sum with a chance of at most 2**-33, whatever the difference. Each row of a long tensor gives two sums, and those are
digested in turn.
"""

from functools import cache
from hashlib import shake_128

import numpy as np
import torch

from bisect_repro.trace import sketch as host

_ROW = 2**15  # words
_ROWS_AT_ONCE = 32  # which bounds the work space at 16 MB
_BLOCKS_AT_ONCE = 32
_WORDS = {1: torch.int8, 2: torch.int16}


@cache
def _keys(level: int, device: torch.device) -> torch.Tensor:
    keys = np.frombuffer(shake_128(f"digest {level}".encode()).digest(16 * _ROW), "<i8")
    return torch.from_numpy(keys.reshape(2, _ROW).copy()).to(device)


def digest_sums(flat: torch.Tensor) -> torch.Tensor:
    """Two int64 numbers for a contiguous, one-dimensional tensor."""
    words, level = _words(flat), 0
    while len(words) > _ROW:
        whole = len(words) - len(words) % _ROW
        keys = _keys(level, flat.device)
        sums = [(rows * keys).sum(-1) for rows in words[:whole].view(-1, 1, _ROW).split(_ROWS_AT_ONCE)]
        if whole < len(words):
            sums.append((words[whole:] * keys[:, : len(words) - whole]).sum(-1)[None])
        words, level = torch.cat(sums).view(-1).view(torch.int32), level + 1
    return (words * _keys(level, flat.device)[:, : len(words)]).sum(-1)


def _words(flat: torch.Tensor) -> torch.Tensor:
    if flat.nbytes % 4:
        return flat.view(_WORDS[flat.itemsize])
    return (flat.clone() if flat.storage_offset() * flat.itemsize % 4 else flat).view(torch.int32)


@cache
def _signs(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(host.value_signs(), device=device), torch.tensor(host.block_signs(), device=device)


def sketch_sums(flat: torch.Tensor) -> torch.Tensor:
    """The buckets of `trace.sketch.sketch`, equal to the host's up to rounding."""
    values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    wide = values.dtype == torch.float64 or (not values.is_floating_point() and values.itemsize > 2)
    # Apple's GPUs have no float64. Elsewhere it keeps a sum of finite values finite.
    total = torch.float32 if flat.is_mps else torch.float64
    signs, block_signs = _signs(flat.device)
    buckets = torch.zeros(host.WIDTH, dtype=total, device=flat.device)
    for number, part in enumerate(values.split(host.BLOCK * _BLOCKS_AT_ONCE)):
        padded = torch.nn.functional.pad(part.to(total if wide else torch.float32), (0, -len(part) % host.BLOCK))
        sums = (padded.view(-1, *signs.shape) * signs).sum(1, dtype=total)
        first = number * _BLOCKS_AT_ONCE % len(block_signs)
        buckets += (sums * block_signs[first : first + len(sums)]).sum(0)
    return buckets.view(-1, host.BUCKETS).sum(0)

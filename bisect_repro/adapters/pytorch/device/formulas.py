"""Digests and sketches in plain tensor ops, which run on the tensor's own device and never wait for it.

A digest begins as a matrix product: rows of 8,192 bytes times 8 columns of fixed random bytes, in exact integers. That
reads a tensor once, in one launch. Two rows that differ, however they do, agree in one column with a chance of at most
2**-8, and so in all with one of 2**-64.
"""

import math
from collections.abc import Callable
from functools import cache
from hashlib import shake_128

import numpy as np
import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.trace import sketch as host
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.fold import PERIOD

ROW = 2**13  # bytes
ROWS_TOGETHER = 32  # cuBLAS takes no fewer than 17, and on some GPUs only a multiple of this
_COLUMNS = 8
_EXACT_IN_FLOAT32 = 2**10  # products of two bytes
_FLOAT_ROWS_AT_ONCE = 2**9  # which bounds the work space at 16 MB
_BLOCKS_AT_ONCE = 2**8  # 20 million values. A sketch needs as much work space as the part that it is at
_MOST_PARTS = 8
_HEADROOM = 2**8  # more than the rows of a block
_HALVES = (torch.float16, torch.bfloat16)

Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def row_sums(rows: torch.Tensor) -> torch.Tensor:
    """Eight int32 numbers for each row of an int8 matrix, whose height is a multiple of `ROWS_TOGETHER`."""
    keys, multiply = _keys_on(rows.device)
    return multiply(rows, keys)


@cache
def _host_keys() -> Array:
    return np.frombuffer(shake_128(b"digest").digest(_COLUMNS * ROW), np.int8).reshape(_COLUMNS, ROW)


@cache
def _keys_on(device: torch.device) -> tuple[torch.Tensor, Multiply]:
    """Not every device has an exact product of bytes, so it is tried once, on the largest values and random ones."""
    on_host = _host_keys()
    keys = torch.from_numpy(on_host.copy()).to(device).t()
    rows = np.resize(on_host, (ROWS_TOGETHER, ROW))
    rows[0], rows[1] = 127, -128
    try:
        sums = private.multiply_bytes(torch.from_numpy(rows).to(device), keys).cpu().numpy()
    except (RuntimeError, NotImplementedError):
        return keys, multiply_in_floats
    is_exact = np.array_equal(sums, rows.astype(np.int32) @ on_host.T.astype(np.int32))
    return keys, private.multiply_bytes if is_exact else multiply_in_floats


def multiply_in_floats(rows: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """The same sums, from pieces that are exact in float32, and also where a product rounds its factors to TF32."""
    pieces_of_keys = keys.float().reshape(-1, _EXACT_IN_FLOAT32, _COLUMNS)
    sums = []
    for part in rows.split(_FLOAT_ROWS_AT_ONCE):
        pieces = part.float().view(len(part), -1, _EXACT_IN_FLOAT32).transpose(0, 1)
        products = pieces.new_empty(len(pieces), len(part), _COLUMNS)
        torch.bmm(pieces, pieces_of_keys, out=products)  # with `out`, autocast leaves it alone
        sums.append(products.int().sum(0, dtype=torch.int32))
    return torch.cat(sums)


@cache
def _signs(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The signs of a block's values, and those of the blocks.

    The first are scaled down and the second up, so that no sum of finite values overflows. Float16 would lose its
    smallest values by that, and its sums have room anyway.
    """
    scale = 1 if dtype == torch.float16 else _HEADROOM
    total = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64
    of_values = torch.tensor(host.value_signs().ravel() / scale, dtype=dtype, device=device)
    return of_values, torch.tensor(host.block_signs() * scale, dtype=total, device=device)


def sketch_sums(flat: torch.Tensor) -> torch.Tensor:
    """The buckets of `trace.sketch.sketch`, equal to the host's up to rounding."""
    values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    is_wide = values.dtype == torch.float64 or (not values.is_floating_point() and values.itemsize > 2)
    summed_as = torch.float64 if is_wide and not flat.is_mps else torch.float32
    signed_as = values.dtype if values.dtype in _HALVES else summed_as  # a change of sign is exact in any type
    signs, block_signs = _signs(flat.device, signed_as)
    size = host.BLOCK * max(_BLOCKS_AT_ONCE, math.ceil(values.numel() / (host.BLOCK * _MOST_PARTS)))
    sums = [_sums_of_blocks(part.to(signed_as), signs, summed_as) for part in values.split(size)]
    together = sums[0] if len(sums) == 1 else torch.cat(sums)
    return (together * _repeated(block_signs, together.shape[0])).view(-1, host.BUCKETS).sum(0)


def fold_sums(tensor: torch.Tensor, kept: int) -> torch.Tensor:
    """`trace.fold.fold`, equal to the host's up to rounding. A product of matrices would follow the user's TF32."""
    summed_as = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    if tensor.ndim == kept + 1:
        return _folded(tensor, kept, summed_as)
    return _folded(_folded(tensor.flatten(kept + 1), kept, summed_as), kept + 1, summed_as)


def _folded(tensor: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    turns, rest = divmod(tensor.shape[axis], 2 * PERIOD)
    whole, last = tensor.split([turns * 2 * PERIOD, rest], axis)
    sums: torch.Tensor = whole.unflatten(axis, (turns, 2 * PERIOD)).sum(axis, dtype=dtype)
    sums.narrow(axis, 0, rest).add_(last.to(dtype))
    return sums.narrow(axis, 0, PERIOD) - sums.narrow(axis, PERIOD, PERIOD)


def _sums_of_blocks(values: torch.Tensor, signs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    size = values.numel()
    blocks, rest = divmod(size, host.BLOCK)
    signed = values.new_empty(blocks + bool(rest), host.BLOCK)
    if blocks:
        torch.mul(values[: size - rest].view(blocks, host.BLOCK), signs, out=signed[:blocks])
    if rest:
        torch.mul(values[size - rest :], signs[:rest], out=signed[blocks, :rest])
        signed[blocks, rest:].zero_()
    return signed.view(-1, host.BLOCK // host.WIDTH, host.WIDTH).sum(1, dtype=dtype)


def _repeated(signs: torch.Tensor, count: int) -> torch.Tensor:
    """The signs of so many blocks. They repeat once they run out."""
    known = signs.shape[0]
    return (signs if count <= known else signs.repeat(math.ceil(count / known), 1))[:count]

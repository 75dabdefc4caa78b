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

ROW = 2**13  # bytes
ROWS_TOGETHER = 32  # cuBLAS takes no fewer than 17, and on some GPUs only a multiple of this
_COLUMNS = 8
_EXACT_IN_FLOAT32 = 2**10  # products of two bytes
_FLOAT_ROWS_AT_ONCE = 2**9  # which bounds the work space at 16 MB
_BLOCKS_AT_ONCE = 32
_MOST_PARTS = 8  # of a tensor that is sketched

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
    # A part's work space is a few times its size, and each part takes several launches.
    blocks = _BLOCKS_AT_ONCE * max(math.ceil(len(values) / (host.BLOCK * _BLOCKS_AT_ONCE * _MOST_PARTS)), 1)
    for number, part in enumerate(values.split(host.BLOCK * blocks)):
        padded = torch.nn.functional.pad(part.to(total if wide else torch.float32), (0, -len(part) % host.BLOCK))
        sums = (padded.view(-1, *signs.shape) * signs).sum(1, dtype=total)
        buckets += (sums * _signs_of_blocks(block_signs, number * blocks, len(sums))).sum(0)
    return buckets.view(-1, host.BUCKETS).sum(0)


def _signs_of_blocks(signs: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """They repeat once they run out."""
    first %= len(signs)
    if first + count > len(signs):
        signs = signs.repeat(math.ceil((first + count) / len(signs)), 1)
    return signs[first : first + count]

"""Reading a tensor's bytes without leaving a mark on it.

`Tensor.numpy()` would make the storage unresizable for good, so CPU memory is read through its address.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.trace.arrays import Array, digest_array, numpy_dtype
from bisect_repro.trace.events import Note, Role, Slot

ADDRESS_SPACE = memoryview((ctypes.c_char * 2**62).from_address(0)).cast("B")
TRANSPOSED_MARK = 0x9E3779B97F4A7C15
UNREADABLE = (RuntimeError, NotImplementedError, TypeError, ValueError, AttributeError)
_BITS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}
_MAX_BROADCAST_BYTES = 2**26

Geometry = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]  # offset, shape, strides, dtype
Spec = tuple[Any, tuple[int, ...], tuple[int, ...], str, Note]  # dtype, shape, strides, device, note

has_own_dispatch = cache(private.has_own_dispatch)


def locate(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, Geometry] | None:
    """Where an ordinary strided tensor lives, or None for any other kind."""
    if has_own_dispatch(type(tensor)):
        return None
    try:
        return tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)  # type: ignore[return-value]
    except UNREADABLE:
        return None


def device_name(tensor: torch.Tensor) -> str:
    return "cpu" if tensor.is_cpu else str(tensor.device)


def slot_of(role: Role, name: str, spec: Spec) -> Slot:
    dtype, shape, strides, device, note = spec
    return Slot(role, name, str(dtype).removeprefix("torch."), tuple(shape), strides, device, note)


def spec_of(tensor: torch.Tensor, note: Note) -> Spec:
    """Describe any tensor. Sizes that are ragged or symbolic read -1."""
    try:
        shape = tuple(size if type(size) is int else -1 for size in tensor.shape)
    except UNREADABLE:
        shape = (-1,)
    located = locate(tensor)
    return tensor.dtype, shape, located[1][2] if located else (), device_name(tensor), note


def extent(geometry: Geometry) -> int:
    """How many bytes the storage must have. Sharding frees storage that a tensor still claims."""
    offset, shape, strides, dtype = geometry
    return (offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * dtype.itemsize


def stored_bits(tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry) -> Array | None:
    """An ordinary tensor's elements as unsigned integers, sharing its memory if that is the host's."""
    _, shape, strides, dtype = geometry
    bits = _BITS[dtype.itemsize]
    if 0 in shape:
        return np.empty(shape, bits)
    if tensor.is_meta or extent(geometry) > storage.nbytes():
        return None
    if not tensor.is_cpu:
        return _copy_to_host(tensor)
    try:
        address = tensor.data_ptr()
    except UNREADABLE:
        return None
    steps = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, bits, ADDRESS_SPACE[address:], 0, steps) if address else None


def _copy_to_host(tensor: torch.Tensor) -> Array | None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # a copy would be captured into the user's graph
    flat = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return flat.numpy().view(_BITS[tensor.dtype.itemsize]).reshape(tensor.shape)


def digest_bits(bits: Array) -> int:
    if bits.nbytes > _MAX_BROADCAST_BYTES and 0 in bits.strides:
        bits = bits[tuple(slice(None if stride else 1) for stride in bits.strides)]
    return digest_array(bits)


def logical_digest(tensor: torch.Tensor) -> int | None:
    """The digest of any tensor's values in row-major order, or None if they cannot be read."""
    try:
        located = locate(tensor)
        if located:
            if tensor.is_conj() or tensor.is_neg():
                return logical_digest(tensor.detach().resolve_conj().resolve_neg())
            bits = stored_bits(tensor, *located)
            return None if bits is None else digest_bits(bits)
        parts = _dense_parts(tensor)
    except UNREADABLE:
        return None
    digests = [logical_digest(part) for part in parts]
    if not digests or None in digests:
        return None
    return digests[0] if len(digests) == 1 else xxh3_64_intdigest(np.array(digests, "<u8").data)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = private.inner_tensors(tensor)
    if parts is not None or has_own_dispatch(type(tensor)):
        return parts or []
    tensor = tensor.detach()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested:
        return list(tensor.unbind())
    return [tensor.to_dense()] if tensor.is_mkldnn else []


def to_array(tensor: torch.Tensor) -> Array | None:
    """An ordinary tensor's values. The array may share the tensor's memory, so use it at once."""
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or locate(tensor) is None:
        return None
    if tensor.is_conj() or tensor.is_neg():
        resolved = tensor.detach().resolve_conj().resolve_neg()
        values = to_array(resolved)
        return None if values is None else values.copy()
    bits = stored_bits(tensor, *locate(tensor))  # type: ignore[misc]
    if bits is None or (bits.nbytes > _MAX_BROADCAST_BYTES and 0 in bits.strides):
        return None
    return bits.view(dtype)

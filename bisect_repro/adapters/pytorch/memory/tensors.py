"""Reading a tensor's bytes on the host without leaving a mark on it.

`Tensor.numpy()` would make the storage unresizable for good, so CPU memory is read through its address.
"""

import ctypes

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.layouts import (
    LAYOUTS,
    UNREADABLE,
    Geometry,
    Layout,
    as_plain,
    has_own_dispatch,
    locate,
)
from bisect_repro.trace.arrays import Array, digest_array
from bisect_repro.trace.events import NO_EVENT

Seen = tuple[Layout, int, int]  # with the digest and the source

ADDRESS_SPACE = memoryview((ctypes.c_char * 2**62).from_address(0)).cast("B")
MAX_BROADCAST_BYTES = 2**26
_BITS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


def is_backed(tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry) -> bool:
    """Whether there is memory to read. Sharding frees storage that a tensor still claims."""
    return not tensor.is_meta and geometry[0] + geometry[1].span <= storage.nbytes()


def is_huge_broadcast(layout: Layout) -> bool:
    return layout.nbytes > MAX_BROADCAST_BYTES and 0 in (layout.strides or ())


def capturing_graph(tensor: torch.Tensor) -> bool:
    """Any work of ours would become part of the user's CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def stored_bits(tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry) -> Array | None:
    """An ordinary tensor's elements as unsigned integers, sharing its memory if that is the host's."""
    layout = geometry[1]
    bits = _BITS[layout.itemsize]
    if not layout.nbytes:
        return np.empty(layout.shape, bits)
    if not is_backed(tensor, storage, geometry) or capturing_graph(tensor):
        return None
    if not layout.is_cpu:
        flat = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return flat.numpy().view(bits).reshape(layout.shape)
    try:
        address = tensor.data_ptr()
    except UNREADABLE:
        return None
    steps = [stride * layout.itemsize for stride in layout.strides or ()] if layout.mark != 0 else None
    return np.ndarray(layout.shape, bits, ADDRESS_SPACE[address:], 0, steps) if address else None


def host_digest(tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry, as_stored: bool) -> int | None:
    """In row-major order, or as stored for a tensor that has no gaps."""
    bits = stored_bits(tensor, storage, geometry)
    if bits is None:
        return None
    layout = geometry[1]
    if as_stored:
        bits = bits.transpose(np.argsort(layout.strides or ())[::-1])
    elif is_huge_broadcast(layout):
        bits = bits[tuple(slice(None if stride else 1) for stride in layout.strides or ())]
    return digest_array(bits)


def digest_of_parts(tensor: torch.Tensor) -> int | None:
    """The digest of a sparse, nested or wrapper tensor, or None if it cannot be read."""
    try:
        digests = [
            host_digest(part, *located, False) if (located := locate(part)) else digest_of_parts(part)
            for part in _dense_parts(tensor)
        ]
    except UNREADABLE:
        return None
    if not digests or None in digests:
        return None
    return digests[0] if len(digests) == 1 else xxh3_64_intdigest(np.array(digests, "<u8").data)


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The ordinary tensors that hold a sparse, nested or wrapper tensor, or None if one cannot be read."""
    if located := locate(tensor):
        return [as_plain(tensor)] if is_backed(tensor, *located) else None
    try:
        groups = [plain_parts(part) for part in _dense_parts(tensor)]
    except UNREADABLE:
        return None
    if not groups or any(group is None for group in groups):
        return None
    return [part for group in groups for part in group or ()]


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


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """With a lazy conjugation or negation carried out, so that its memory holds its values."""
    if torch.Tensor.is_conj(tensor) or torch.Tensor.is_neg(tensor):
        return as_plain(tensor).detach().resolve_conj().resolve_neg()
    return tensor


def to_array(tensor: torch.Tensor) -> Array | None:
    """An ordinary tensor's values. The array may share the tensor's memory, so use it at once."""
    tensor = as_plain(tensor)
    plain = resolved(tensor)
    located = locate(plain)
    if located is None or located[1][1].numpy_dtype is None or is_huge_broadcast(located[1][1]):
        return None
    bits = stored_bits(plain, *located)
    if bits is None:
        return None
    return (bits if plain is tensor else bits.copy()).view(located[1][1].numpy_dtype)


def digest_of_array(tensor: torch.Tensor) -> Seen | None:
    """What is seen of a tensor of no subclass, if that layout `is_array`."""
    try:
        layout = LAYOUTS[tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device]
        if not layout.is_array:
            return None
        storage, start = tensor.untyped_storage(), tensor.data_ptr()
        stop = start + layout.nbytes
        if not start or stop > storage.data_ptr() + storage.nbytes():
            return None
    except UNREADABLE:
        return None
    return layout, xxh3_64_intdigest(ADDRESS_SPACE[start:stop]), NO_EVENT


def shared_array(tensor: torch.Tensor, layout: Layout) -> Array:
    """As `to_array`, for a tensor that has just been digested, and whose layout `is_array`."""
    return np.ndarray(layout.shape, layout.numpy_dtype, ADDRESS_SPACE[tensor.data_ptr() :])

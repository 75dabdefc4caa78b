"""A tensor's dtype, shape, strides and device as one shared object, so that each is worked out once."""

import math
from functools import cache
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.recording.core.memo import Memo
from bisect_repro.trace.arrays import numpy_dtype
from bisect_repro.trace.events import Note

UNREADABLE = (RuntimeError, NotImplementedError, TypeError, ValueError, AttributeError)
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})  # the types of tensor that are no subclass
_MAX_LAYOUTS = 50_000
_SMALL_BYTES = 2**13  # so cheap to digest that no earlier digest is trusted

has_own_dispatch = cache(private.has_own_dispatch)


class Layout:
    """Compared by identity. `strides` is None for a tensor that is not one strided block of memory."""

    __slots__ = (
        "as_stored",
        "device",
        "dtype",
        "gpu",
        "is_array",
        "is_cpu",
        "is_small",
        "itemsize",
        "key",
        "mark",
        "nbytes",
        "numpy_dtype",
        "plain",
        "shape",
        "span",
        "strides",
        "whole",
    )

    def __init__(self, key: tuple[Any, ...]) -> None:
        """The key is the dtype, shape, strides and device, which is True for the CPU."""
        self.key = key
        dtype: torch.dtype = key[0]
        shape: tuple[int, ...] = tuple(key[1])
        strides: tuple[int, ...] | None = key[2]
        device = "cpu" if key[3] is True else str(key[3])
        self.dtype = str(dtype).removeprefix("torch.")
        self.numpy_dtype = numpy_dtype(self.dtype)
        self.shape, self.strides, self.device = shape, strides, device
        self.is_cpu = device == "cpu"
        self.gpu = torch.device(device).index if device.startswith("cuda") else None
        self.itemsize = dtype.itemsize
        self.nbytes = math.prod(shape) * dtype.itemsize
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides or (), strict=False))
        self.span = (reach + 1) * dtype.itemsize if self.nbytes else 0  # from the first element to the last
        self.mark = None if strides is None else _order_mark(shape, strides)
        self.is_small = self.is_cpu and self.nbytes <= _SMALL_BYTES
        has_plain_values = self.numpy_dtype is not None and not dtype.is_complex  # which may be conjugated lazily
        self.is_array = self.is_cpu and self.mark == 0 and self.nbytes > 0 and has_plain_values
        self.whole: Geometry = 0, self
        self.plain: Spec = self, Note.NONE
        # With no gaps, a matrix is digested as it is stored. So a transposed one needs no copy.
        self.as_stored: Spec = (self, Note.PERMUTED) if self.mark else self.plain


Spec = tuple[Layout, Note]  # a layout, and why the digest is not that of the values


def _order_mark(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """0 for row-major order, a number for each other order of the axes, and None if there are gaps or repeats."""
    if 0 in shape:
        return 0
    axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    expected = 1
    for axis in axes:
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return 0 if axes == sorted(axes, reverse=True) else xxh3_64_intdigest(bytes(axes))


Geometry = tuple[int, Layout]  # the offset in bytes, and the layout


LAYOUTS = Memo(Layout, _MAX_LAYOUTS)


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose methods are PyTorch's own. A subclass for packed weights may give another shape, for one."""
    kind = type(tensor)
    if kind in PLAIN or has_own_dispatch(kind):
        return tensor
    try:
        return private.without_subclass(tensor)
    except UNREADABLE:
        return tensor


def locate(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, Geometry] | None:
    """Where an ordinary strided tensor lives, or None for any other kind."""
    if type(tensor) not in PLAIN:
        if has_own_dispatch(type(tensor)):
            return None
        tensor = as_plain(tensor)
    try:
        storage = tensor.untyped_storage()
        layout = LAYOUTS[tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device]
    except UNREADABLE:
        return None
    return storage, (tensor.storage_offset() * layout.itemsize, layout)  # type: ignore[return-value]


def is_part(tensor: torch.Tensor) -> bool:
    """Whether an ordinary tensor is smaller than its storage."""
    located = locate(tensor)
    return located is not None and located[1][1].nbytes < located[0].nbytes()


def layout_of(tensor: torch.Tensor) -> Layout:
    """Describe any tensor. Sizes that are ragged or symbolic read -1."""
    if located := locate(tensor):
        return located[1][1]
    try:
        shape = tuple(size if type(size) is int else -1 for size in tensor.shape)
    except UNREADABLE:
        shape = (-1,)
    return LAYOUTS[tensor.dtype, shape, None, tensor.is_cpu or tensor.device]

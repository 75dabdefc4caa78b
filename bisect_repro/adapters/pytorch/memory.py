"""Which event last wrote each tensor, and its digest then. Holds no tensor alive."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.tensors import (
    ADDRESS_SPACE,
    TRANSPOSED_MARK,
    UNREADABLE,
    Geometry,
    Spec,
    digest_bits,
    locate,
    logical_digest,
    spec_of,
    stored_bits,
)
from bisect_repro.adapters.pytorch.unwritten import Unwritten
from bisect_repro.trace.events import NO_EVENT, Entry, Note

_ALWAYS_VERIFIED_BYTES = 2**13
_MAX_GLANCE_BYTES = 2**16  # an op that takes a slice does not pay for digesting more than this
_MAX_ENTRY_BYTES = 2**28  # a memory-mapped data set is digested only slice by slice
_MAX_VIEWS = 256
_NONE, _TRANSPOSED, _IGNORED, _UNWRITTEN = Note.NONE, Note.TRANSPOSED, Note.IGNORED, Note.UNWRITTEN


class View:
    __slots__ = ("derived", "digest", "epoch", "source", "spec")

    def __init__(self, digest: int, spec: Spec, source: int, epoch: int, derived: bool) -> None:
        self.digest = digest
        self.spec = spec
        self.source = source
        self.epoch = epoch
        self.derived = derived


class Block(weakref.ref):  # type: ignore[type-arg]
    """One storage. `dense` is the offset, size, digest and epoch of the last unbroken range digested."""

    __slots__ = ("dense", "derived", "key", "last_event", "outside", "unwritten", "views", "writer")
    key: int
    writer: int
    last_event: int
    views: dict[Geometry, View]
    dense: tuple[int, int, int, int] | None
    derived: bool
    outside: bool
    unwritten: Unwritten | None


Enter = Callable[[torch.Tensor, Entry, int, Spec, int], int]


class Memory:
    """Memory can change with no op, so a remembered digest is checked again once in each epoch."""

    def __init__(self, enter: Enter) -> None:
        self.epoch = 0
        self._enter = enter
        self._blocks: dict[int, Block] = {}
        self._others: Any = WeakIdKeyDictionary()  # sparse, nested and wrapper tensors

    def forget(self) -> None:
        self._blocks.clear()
        self._others.clear()

    def read(self, tensor: torch.Tensor, glance: bool = False) -> View:
        """Digest an input and find its source. A glance is for an op that uses only a part of it."""
        located = locate(tensor)
        if located is None:
            return self._read_other(tensor)
        storage, geometry = located
        block = self._blocks.get(id(storage))
        view = block.views.get(geometry) if block is not None else None
        if block is None or view is None or block.unwritten is not None:
            return self._read_new(tensor, storage, geometry, block, glance)
        size = tensor.nbytes
        if glance and size > _MAX_GLANCE_BYTES:
            return view
        if view.spec[4] is _IGNORED:
            return self._read_new(tensor, storage, geometry, block, glance)
        if view.epoch == self.epoch and size > _ALWAYS_VERIFIED_BYTES and storage.resizable():
            return view
        digest, spec = self._digest(tensor, storage, geometry, block)
        if digest != view.digest and spec[4] is view.spec[4]:
            return self._entered(tensor, geometry, block, Entry.CHANGED, digest, spec)
        view.digest, view.spec, view.epoch = digest, spec, self.epoch
        return view

    def _read_new(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry, block: Block | None, glance: bool
    ) -> View:
        if block is None:
            block = self._new_block(storage)
        elif block.unwritten is not None:
            known = block.views.get(geometry)
            source = known.source if known else block.writer
            if block.unwritten.filled_from_outside(storage):
                block.unwritten, block.outside = None, True
            elif block.unwritten.covers(geometry):
                if glance and tensor.nbytes > _MAX_GLANCE_BYTES:
                    return View(0, spec_of(tensor, _IGNORED), source, self.epoch, block.derived)
                return View(*self._digest(tensor, storage, geometry, block), source, self.epoch, block.derived)
            else:
                return View(0, spec_of(tensor, block.unwritten.note), source, self.epoch, block.derived)
        if glance and tensor.nbytes > (_MAX_ENTRY_BYTES if block.outside else _MAX_GLANCE_BYTES):
            digest, spec = 0, spec_of(tensor, _IGNORED)
        else:
            digest, spec = self._digest(tensor, storage, geometry, block)
        if block.outside:
            return self._entered(tensor, geometry, block, Entry.NEW, digest, spec)
        known = block.views.get(geometry)
        return self._remember(block, geometry, digest, spec, known.source if known else block.writer, self.epoch)

    def _entered(
        self, tensor: torch.Tensor, geometry: Geometry, block: Block, how: Entry, digest: int, spec: Spec
    ) -> View:
        event = self._enter(tensor, how, digest, spec, block.last_event if how is Entry.CHANGED else NO_EVENT)
        if how is Entry.CHANGED:
            block.views.clear()
        block.writer = block.last_event = event
        return self._remember(block, geometry, digest, spec, event, self.epoch)

    def source_of(self, tensor: torch.Tensor) -> int:
        """For a target about to be overwritten: what wrote the rest of its block, if it is only a part."""
        located = locate(tensor)
        block = self._blocks.get(id(located[0])) if located else None
        if located is None or block is None or tensor.nbytes >= located[0].nbytes():
            return NO_EVENT
        view = block.views.get(located[1])
        return view.source if view else block.writer

    def unwritten(self, tensor: torch.Tensor) -> Unwritten | None:
        located = locate(tensor)
        block = self._blocks.get(id(located[0])) if located else None
        return block.unwritten if block is not None else None

    def mark_derived(self, tensor: torch.Tensor) -> None:
        located = locate(tensor)
        block = self._blocks.get(id(located[0])) if located else None
        if block is not None and not block.derived:
            block.derived = True
            for view in block.views.values():
                view.derived = True

    def produced(self, tensor: torch.Tensor, derived: bool, aliasing: bool) -> tuple[View, Block | None]:
        """An op returned this tensor: new memory, or a view of memory that it did not write."""
        located = locate(tensor)
        if located is None:
            return self._wrote_other(tensor, derived), None
        storage, geometry = located
        block = self._blocks.get(id(storage))
        if block is None:
            block = self._new_block(storage)
            block.outside, block.derived = False, derived
            return self._remember(
                block, geometry, *self._digest(tensor, storage, geometry, block), NO_EVENT, self.epoch
            ), block
        epoch = self.epoch
        if block.unwritten is not None and not block.unwritten.covers(geometry):
            digest, spec = 0, spec_of(tensor, block.unwritten.note)
        elif aliasing and block.dense and (reused := _reuse(tensor, geometry, block.dense)):
            (digest, spec), epoch = reused, block.dense[3]
        elif aliasing and block.outside and tensor.nbytes > _MAX_ENTRY_BYTES:
            digest, spec = 0, spec_of(tensor, _IGNORED)
        else:
            digest, spec = self._digest(tensor, storage, geometry, block)
        return self._remember(block, geometry, digest, spec, NO_EVENT, epoch), block

    def wrote(
        self, tensor: torch.Tensor, derived: bool, *, filled: bool = True, readable: bool = True
    ) -> tuple[View, Block | None]:
        """An op wrote into this tensor: every element if `filled`. If not `readable`, it may still be writing."""
        located = locate(tensor)
        if located is None:
            return self._wrote_other(tensor, derived), None
        storage, geometry = located
        block = self._blocks.get(id(storage))
        if block is None:
            block = self._new_block(storage)
        whole = tensor.nbytes >= storage.nbytes()
        block.views.clear()
        block.dense, block.outside, block.writer = None, False, NO_EVENT
        block.derived = derived or block.derived
        if block.unwritten is not None and filled:
            mask = None if whole else block.unwritten.mask(geometry)
            if mask is None:
                block.unwritten = None
            else:
                mask[...] = True
        if block.unwritten is not None and not block.unwritten.covers(geometry):
            digest, spec = 0, spec_of(tensor, block.unwritten.note)
        elif readable:
            digest, spec = self._digest(tensor, storage, geometry, block)
        else:
            digest, spec = 0, spec_of(tensor, _IGNORED)
        return self._remember(block, geometry, digest, spec, NO_EVENT, self.epoch), block

    def allocated(self, tensor: torch.Tensor) -> tuple[View, Block | None]:
        """An op returned memory that it has not filled."""
        located = locate(tensor)
        if located is None or tensor.is_meta or not tensor.numel():
            return self.produced(tensor, False, False)
        storage, geometry = located
        block = self._new_block(storage)
        block.outside, block.unwritten = False, Unwritten(storage, geometry[3])
        return self._remember(block, geometry, 0, spec_of(tensor, _UNWRITTEN), NO_EVENT, self.epoch), block

    def scratch(self, tensor: torch.Tensor) -> tuple[View, Block | None]:
        """An op returned work space, which has gaps of garbage that only its backward op knows to skip."""
        view = View(0, spec_of(tensor, _IGNORED), NO_EVENT, self.epoch, False)
        located = locate(tensor)
        if located is None or id(located[0]) in self._blocks:
            return view, None
        block = self._new_block(located[0])
        block.outside, block.unwritten = False, Unwritten(located[0], tensor.dtype, Note.IGNORED)
        return view, block

    def written_by(self, event: int, outputs: list[tuple[View, Block | None]]) -> None:
        """An event gets its number only after its outputs have been digested."""
        for view, block in outputs:
            view.source = event
            if block is not None:
                block.last_event = event
                if block.writer == NO_EVENT:
                    block.writer = event

    def _new_block(self, storage: torch.UntypedStorage) -> Block:
        block = Block(storage, self._freed)
        block.key = id(storage)
        block.writer = block.last_event = NO_EVENT
        block.views = {}
        block.dense = block.unwritten = None
        block.derived, block.outside = False, True
        self._blocks[block.key] = block
        return block

    def _freed(self, block: Any) -> None:
        self._blocks.pop(block.key, None)

    def _remember(self, block: Block, geometry: Geometry, digest: int, spec: Spec, source: int, epoch: int) -> View:
        views = block.views
        if len(views) >= _MAX_VIEWS:
            for old in list(views)[1 : _MAX_VIEWS // 2]:  # the first is usually the whole tensor
                del views[old]
        view = views[geometry] = View(digest, spec, source, epoch, block.derived)
        return view

    def _digest(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry, block: Block
    ) -> tuple[int, Spec]:
        offset, shape, strides, dtype = geometry
        note = _dense_order(tensor, shape, strides)
        if tensor.is_cpu and note is not None:
            size, start = tensor.nbytes, offset * dtype.itemsize
            try:
                address = tensor.data_ptr()
            except UNREADABLE:
                address = 0
            if address and start + size <= storage.nbytes():
                digest = xxh3_64_intdigest(ADDRESS_SPACE[address : address + size])
                block.dense = start, size, digest, self.epoch
                return digest if note is _NONE else digest ^ TRANSPOSED_MARK, (dtype, shape, strides, "cpu", note)
        bits = stored_bits(tensor, storage, geometry)
        if bits is None:
            return 0, spec_of(tensor, Note.UNSEEN)
        if note is _TRANSPOSED:
            return digest_bits(bits.T) ^ TRANSPOSED_MARK, spec_of(tensor, note)
        return digest_bits(bits), (dtype, shape, strides, "cpu" if tensor.is_cpu else str(tensor.device), _NONE)

    def _read_other(self, tensor: torch.Tensor) -> View:
        known: View | None = self._others.get(tensor)
        view = self._describe_other(tensor, known.derived if known else False)
        if known and known.digest == view.digest:
            return known
        if view.spec[4] is not Note.UNSEEN:
            view.source = self._enter(tensor, Entry.NEW, view.digest, view.spec, NO_EVENT)
        return view

    def _wrote_other(self, tensor: torch.Tensor, derived: bool) -> View:
        # The op may have written the inner tensors, which can also be used on their own.
        for part in private.inner_tensors(tensor) or ():
            located = locate(part)
            if located:
                self._blocks.pop(id(located[0]), None)
        return self._describe_other(tensor, derived)

    def _describe_other(self, tensor: torch.Tensor, derived: bool) -> View:
        digest = logical_digest(tensor)
        spec = spec_of(tensor, Note.UNSEEN if digest is None else _NONE)
        view = self._others[tensor] = View(digest or 0, spec, NO_EVENT, self.epoch, derived)
        return view


def _dense_order(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Note | None:
    if tensor.is_contiguous():
        return _NONE
    return _TRANSPOSED if len(strides) == 2 and strides == (1, shape[0]) else None


def _reuse(tensor: torch.Tensor, geometry: Geometry, dense: tuple[int, int, int, int]) -> tuple[int, Spec] | None:
    """A reshaped or transposed view of a range that was just digested needs no second pass over memory."""
    offset, shape, strides, dtype = geometry
    if dense[0] != offset * dtype.itemsize or dense[1] != tensor.nbytes:
        return None
    note = _dense_order(tensor, shape, strides)
    if note is None:
        return None
    return dense[2] if note is _NONE else dense[2] ^ TRANSPOSED_MARK, (dtype, shape, strides, "cpu", note)

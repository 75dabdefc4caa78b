"""Which event last wrote each tensor, and its digest then. Holds no tensor alive."""

from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.device.streams import current_stream
from bisect_repro.adapters.pytorch.memory.blocks import Arrivals, Block, Flight, Touched, View
from bisect_repro.adapters.pytorch.memory.composites import Composites
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.memory.layouts import (
    LAYOUTS,
    PLAIN,
    UNREADABLE,
    Geometry,
    Layout,
    Spec,
    layout_of,
    locate,
)
from bisect_repro.adapters.pytorch.memory.tensors import ADDRESS_SPACE, Seen
from bisect_repro.adapters.pytorch.memory.unwritten import Unwritten
from bisect_repro.trace.events import NO_EVENT, Entry, Note

_MAX_GLANCE_BYTES = 2**16  # an op that takes a slice does not pay for digesting more than this
_MAX_ENTRY_BYTES = 2**28  # a memory-mapped data set is digested only slice by slice
_MAX_VIEWS = 256
_NO_EPOCH = -1
_NOT_KNOWN = (KeyError, *UNREADABLE)
_NONE, _PERMUTED, _IGNORED, _UNWRITTEN = Note.NONE, Note.PERMUTED, Note.IGNORED, Note.UNWRITTEN


class Memory:
    """Memory can change with no op, so a remembered digest is checked again once in each epoch."""

    def __init__(self, digests: Digests, arrivals: Arrivals) -> None:
        self.epoch = 0
        self._digests = digests
        self._arrivals = arrivals
        self.blocks: dict[int, Block] = {}
        self._drop_block = self.blocks.pop  # bound once, or each block would hold one more object
        self.composites = Composites(self.blocks, digests, arrivals)

    def forget(self) -> None:
        self.blocks.clear()
        self.composites.forget()

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        if type(tensor) not in PLAIN:
            located = locate(tensor)
            return self.blocks.get(id(located[0])) if located else None
        try:
            return self.blocks.get(id(tensor.untyped_storage()))
        except UNREADABLE:
            return None

    def read(self, tensor: torch.Tensor, glance: bool = False, settled: bool = True) -> View:
        """Digest an input and find its source.

        A glance is for an op that uses only a part of it. It is settled if the reader needs the values now, so that
        any collective or other stream that fills it must be done.
        """
        located = locate(tensor)
        if located is None:
            return self.composites.read(tensor)
        storage, geometry = located
        block = self.blocks.get(id(storage))
        view = block.views.get(geometry) if block is not None else None
        if block is not None and block.is_on_another_stream(geometry[1]):
            if not settled:
                is_known = view is not None and view.spec[1] is _NONE
                return view if view and is_known else View(0, (geometry[1], _IGNORED), block.writer, 0, block.derived)
            block.move_to(current_stream(geometry[1]))
            view = block.views.get(geometry)
        if block is None or view is None or block.unwritten is not None:
            return self._read_new(tensor, storage, geometry, block, glance, settled)
        layout, note = view.spec
        if note is _IGNORED and not (glance and layout.nbytes > _MAX_GLANCE_BYTES and not block.flights):
            return self._read_new(tensor, storage, geometry, block, glance, settled)
        if glance and layout.nbytes > _MAX_GLANCE_BYTES:
            return view
        on_host = type(view.digest) is int
        if view.epoch == self.epoch and (not on_host or (not layout.is_small and storage.resizable())):
            return view
        digest, spec = self._digest(tensor, storage, geometry, block, note is _PERMUTED)
        # A digest from a device cannot be compared yet. A change then shows as an input unlike its writer's output.
        if on_host and digest != view.digest and spec[1] is note:
            return self._entered(tensor, geometry, block, Entry.CHANGED, digest, spec)
        view.digest, view.spec, view.epoch = digest, spec, self.epoch
        return view

    def _read_new(
        self,
        tensor: torch.Tensor,
        storage: torch.UntypedStorage,
        geometry: Geometry,
        block: Block | None,
        glance: bool,
        settled: bool,
    ) -> View:
        layout = geometry[1]
        if block is None:
            block = self._new_block(storage, layout, outside=True)
        elif block.flights and not self._land(storage, geometry, block, settled):
            return View(0, (layout, _IGNORED), block.writer, self.epoch, block.derived)
        known = block.views.get(geometry)
        source = known.source if known and known.spec[1] is not _IGNORED else block.writer
        if block.unwritten is not None:
            if block.unwritten.filled_from_outside(storage):
                block.unwritten, block.outside = None, True
            elif not block.unwritten.covers(geometry):
                return View(0, (layout, block.unwritten.note), source, self.epoch, block.derived)
            elif layout.mark is not None and layout.nbytes >= storage.nbytes():
                block.unwritten = None
        if glance and layout.nbytes > (_MAX_ENTRY_BYTES if block.outside else _MAX_GLANCE_BYTES):
            digest, spec = 0, (layout, _IGNORED)
        else:
            digest, spec = self._digest(tensor, storage, geometry, block, len(layout.shape) == 2)
        if block.outside:
            return self._entered(tensor, geometry, block, Entry.NEW, digest, spec)
        return self._remember(block, geometry, digest, spec, source)

    def _land(self, storage: torch.UntypedStorage, geometry: Geometry, block: Block, settled: bool) -> bool:
        """Record the results that a read overlaps. False if one of them may still be on its way."""
        due = [flight for flight in block.flights or () if flight.overlaps(geometry)]
        if not settled and any(flight.maybe_running for flight in due):
            return False
        block.flights = [flight for flight in block.flights or () if flight not in due]
        for flight in due:
            offset, layout = flight.geometry
            if offset + layout.span > storage.nbytes():
                continue
            result = torch.empty(0, dtype=flight.dtype, device=layout.device)
            result.set_(storage, offset // layout.itemsize, layout.shape, layout.strides or ())
            digest, spec = self._digest(result, storage, flight.geometry, block, False)
            block.writer = block.last_event = self._arrivals.landed(flight.launch, digest, spec)
            self._remember(block, flight.geometry, digest, spec, block.writer)
        return True

    def _entered(
        self, tensor: torch.Tensor, geometry: Geometry, block: Block, how: Entry, digest: int, spec: Spec
    ) -> View:
        event = self._arrivals.entered(
            tensor, how, digest, spec, block.last_event if how is Entry.CHANGED else NO_EVENT
        )
        if how is Entry.CHANGED:
            block.views.clear()
        block.writer = block.last_event = event
        return self._remember(block, geometry, digest, spec, event)

    def source_of(self, tensor: torch.Tensor) -> int:
        """For a target about to be overwritten: what wrote the rest of its block, if it is only a part."""
        located = locate(tensor)
        block = self.blocks.get(id(located[0])) if located else None
        if located is None or block is None or located[1][1].nbytes >= located[0].nbytes():
            return NO_EVENT
        view = block.views.get(located[1])
        return view.source if view else block.writer

    def writer_of(self, tensor: torch.Tensor) -> int:
        """The event that last wrote a tensor, as far as is known without reading it."""
        located = locate(tensor)
        block = self.blocks.get(id(located[0])) if located else None
        if located is None or block is None:
            return NO_EVENT
        view = block.views.get(located[1])
        return view.source if view else block.writer

    def unwritten(self, tensor: torch.Tensor) -> Unwritten | None:
        block = self.block_of(tensor)
        return block.unwritten if block is not None else None

    def has_changed(self, tensor: torch.Tensor) -> bool | None:
        """Whether a tensor no longer has its remembered digest. None on a device, where that shows only later."""
        located = locate(tensor)
        block = self.blocks.get(id(located[0])) if located else None
        if located is None or block is None or block.flights or block.unwritten or not located[0].resizable():
            return False
        view = block.views.get(located[1])
        if view is None or view.spec[1] not in (_NONE, _PERMUTED):
            return False
        if type(view.digest) is not int:
            view.epoch, block.dense = _NO_EPOCH, None  # so that the next read digests it again
            return None
        digest, _ = self._digest(tensor, *located, block, view.spec[1] is _PERMUTED)
        return digest != view.digest

    def mark_derived(self, tensor: torch.Tensor) -> None:
        local = tensor if type(tensor) in PLAIN else private.local_tensor(tensor)
        block = None if local is None else self.block_of(local)
        if block is not None and not block.derived:
            block.derived = True
            for view in block.views.values():
                view.derived = True

    def produced(self, tensor: torch.Tensor, derived: bool, aliasing: bool) -> Touched:
        """An op returned this tensor: new memory, or a view of memory that it did not write."""
        located = locate(tensor)
        if located is None:
            return self.composites.wrote(tensor, derived), None
        storage, geometry = located
        offset, layout = geometry
        block = self.blocks.get(id(storage))
        if block is None:
            block = self._new_block(storage, layout, False, derived)
            digest, spec = self._digest(tensor, storage, geometry, block, len(layout.shape) == 2)
            return self._remember(block, geometry, digest, spec, NO_EVENT), block
        dense, epoch = block.dense, self.epoch
        if block.flights and any(flight.overlaps(geometry) for flight in block.flights):
            digest, spec = 0, (layout, _IGNORED)
        elif block.unwritten is not None and not block.unwritten.covers(geometry):
            digest, spec = 0, (layout, block.unwritten.note)
        elif aliasing and dense and layout.mark is not None and dense[0] == offset and dense[1] == layout.nbytes:
            # A reshaped or permuted view of a range that was just digested needs no second pass over memory.
            digest, spec, epoch = dense[2] ^ layout.mark, layout.as_stored, dense[3]
        elif aliasing and ((block.outside and layout.nbytes > _MAX_ENTRY_BYTES) or block.is_on_another_stream(layout)):
            digest, spec = 0, (layout, _IGNORED)
        else:
            digest, spec = self._digest(tensor, storage, geometry, block, aliasing or len(layout.shape) == 2)
        view = self._remember(block, geometry, digest, spec, NO_EVENT)
        view.epoch = epoch
        return view, block

    def wrote(self, tensor: torch.Tensor, derived: bool, filled: bool = True, readable: bool = True) -> Touched:
        """An op wrote into this tensor: every element if `filled`. If not `readable`, it may still be writing."""
        located = locate(tensor)
        if located is None:
            return self.composites.wrote(tensor, derived, readable), None
        storage, geometry = located
        layout = geometry[1]
        block = self.blocks.get(id(storage))
        if block is None:
            block = self._new_block(storage)
        block.stream = current_stream(layout)
        block.views.clear()
        block.dense, block.outside, block.writer = None, False, NO_EVENT
        block.derived = derived or block.derived
        if block.flights:
            block.flights = [flight for flight in block.flights if not flight.overlaps(geometry)]
        if block.unwritten is not None and filled:
            mask = None if layout.nbytes >= storage.nbytes() else block.unwritten.mask(geometry)
            if mask is None:
                block.unwritten = None
            else:
                mask[...] = True
        if block.unwritten is not None and not block.unwritten.covers(geometry):
            digest, spec = 0, (layout, block.unwritten.note)
        elif readable:
            digest, spec = self._digest(tensor, storage, geometry, block, len(layout.shape) == 2)
        else:
            digest, spec = 0, (layout, _IGNORED)
        view = block.views[geometry] = View(digest, spec, NO_EVENT, self.epoch, block.derived)
        return view, block

    def recall(self, tensor: torch.Tensor) -> Seen | None:
        """The usual case of `read`: an array on the host that fills its storage and still has its digest. Else None."""
        try:
            storage = tensor.untyped_storage()
            layout = LAYOUTS[tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device]
            block, size = self.blocks[id(storage)], layout.nbytes
            view = block.views[layout.whole]
        except _NOT_KNOWN:
            return None
        if not layout.is_array or view.spec is not layout.plain or block.unwritten or size != storage.nbytes():
            return None
        if layout.is_small or view.epoch != self.epoch or not storage.resizable():
            start = storage.data_ptr()
            if xxh3_64_intdigest(ADDRESS_SPACE[start : start + size]) != view.digest:
                return None
            view.epoch, block.dense = self.epoch, (0, size, view.digest, self.epoch)
        return layout, view.digest, view.source

    def made(self, storage: torch.UntypedStorage, layout: Layout, digest: int, derived: bool, event: int) -> None:
        """The usual case of `produced`: an op has filled new memory, in row-major order."""
        block = self._new_block(storage, layout, False, derived)
        block.writer = block.last_event = event
        block.dense = 0, layout.nbytes, digest, self.epoch
        block.views[layout.whole] = View(digest, layout.plain, event, self.epoch, derived)

    def viewed(self, tensor: torch.Tensor, layout: Layout, event: int) -> int | None:
        """The usual case of `produced` for a view with no gaps, which gives its digest. None for any other case."""
        block = self.blocks.get(id(tensor.untyped_storage()))
        if block is None or block.dense is None or block.flights or block.unwritten or block.writer == NO_EVENT:
            return None
        offset, size, digest, epoch = block.dense
        if (
            size != layout.nbytes
            or offset != tensor.storage_offset() * layout.itemsize
            or len(block.views) >= _MAX_VIEWS
        ):
            return None
        digest ^= layout.mark  # type: ignore[operator]
        block.views[offset, layout] = View(digest, layout.as_stored, event, epoch, block.derived)
        block.last_event = event
        return digest

    def refilled(self, block: Block, view: View, digest: int, derived: bool, event: int) -> None:
        """The usual case of `wrote`: an op has written all of a block through a view that it read, in row-major order.

        The view is used again, since new objects that outlive a step lead to full garbage collections.
        """
        layout = view.spec[0]
        block.derived = view.derived = derived or block.derived
        block.outside = False
        block.writer = block.last_event = view.source = event
        block.dense = 0, layout.nbytes, digest, self.epoch
        view.digest, view.spec, view.epoch = digest, layout.plain, self.epoch
        block.views.clear()
        block.views[layout.whole] = view

    def launched(self, tensor: torch.Tensor, derived: bool, launch: Any, maybe_running: bool) -> Touched:
        """A collective will fill this tensor."""
        view, block = self.wrote(tensor, derived, readable=False)
        if block is not None:
            (geometry,) = block.views
            block.flights = [*(block.flights or ()), Flight(tensor.dtype, geometry, launch, maybe_running)]
        return view, block

    def copying_to_host(self, tensor: torch.Tensor, derived: bool, source: torch.Tensor) -> Touched:
        """A copy that does not block will fill this tensor, in its turn on the stream of its source."""
        view, block = self.wrote(tensor, derived, readable=False)
        if block is not None:
            block.stream = current_stream(layout_of(source))
        return view, block

    def allocated(self, tensor: torch.Tensor) -> Touched:
        """An op returned memory that it has not filled."""
        located = locate(tensor)
        if located is None or tensor.is_meta or not tensor.numel():
            return self.produced(tensor, False, False)
        storage, geometry = located
        block = self._new_block(storage)
        block.unwritten = Unwritten(storage)
        return self._remember(block, geometry, 0, (geometry[1], _UNWRITTEN), NO_EVENT), block

    def grown(self, tensor: torch.Tensor, kept: int) -> Touched:
        """An op has made a tensor larger. Only its first `kept` elements hold what they did."""
        was_filled = self.unwritten(tensor) is None
        view, block = self.allocated(tensor)
        if was_filled and block and block.unwritten and (located := locate(tensor)):
            offset, layout = located[1]
            first_elements = LAYOUTS[layout.key[0], (kept,), (1,), layout.key[3]]
            if (mask := block.unwritten.mask((offset, first_elements))) is not None:
                mask[...] = True
        return view, block

    def reallocated(self, storage: torch.UntypedStorage) -> None:
        """Sharding gives a freed storage new memory, and then gathers into it."""
        known = self.blocks.get(id(storage))
        self._new_block(storage, derived=known is not None and known.derived).unwritten = Unwritten(storage)

    def scratch(self, tensor: torch.Tensor) -> Touched:
        """An op returned work space, which has gaps of garbage that only its backward op knows to skip."""
        view = View(0, (layout_of(tensor), _IGNORED), NO_EVENT, self.epoch, False)
        located = locate(tensor)
        if located is None or id(located[0]) in self.blocks:
            return view, None
        block = self._new_block(located[0])
        block.unwritten = Unwritten(located[0], _IGNORED)
        return view, block

    def _new_block(
        self,
        storage: torch.UntypedStorage,
        layout: Layout | None = None,
        outside: bool = False,
        derived: bool = False,
    ) -> Block:
        """Begin to remember a storage. With a layout, it was written on the stream that is current for that device."""
        # No Python code may run as a tensor is freed: a Ctrl-C that struck there would be swallowed.
        block = Block(storage, partial(self._drop_block, id(storage)))
        block.writer = block.last_event = NO_EVENT
        block.views = {}
        block.dense = block.unwritten = block.flights = None
        block.derived, block.outside = derived, outside
        block.stream = None if layout is None or layout.is_cpu else current_stream(layout)
        self.blocks[id(storage)] = block
        return block

    def _remember(self, block: Block, geometry: Geometry, digest: int, spec: Spec, source: int) -> View:
        views = block.views
        if len(views) >= _MAX_VIEWS:
            for old in list(views)[1 : _MAX_VIEWS // 2]:  # the first is usually the whole tensor
                del views[old]
        view = views[geometry] = View(digest, spec, source, self.epoch, block.derived)
        return view

    def _digest(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry, block: Block, may_permute: bool
    ) -> tuple[int, Spec]:
        """Digesting as stored saves a copy, but only a digest in row-major order compares across layouts."""
        offset, layout = geometry
        if layout.mark == 0 or (may_permute and layout.mark):
            digest = self._digests.of(tensor, storage, geometry, True)
            if digest is not None:
                block.dense = offset, layout.nbytes, digest, self.epoch
                return digest ^ layout.mark if layout.mark else digest, layout.as_stored
        else:
            digest = self._digests.of(tensor, storage, geometry, False)
            if digest is not None:
                return digest, layout.plain
        return 0, (layout, Note.UNSEEN)

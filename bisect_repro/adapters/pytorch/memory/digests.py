"""Chooses where each tensor is digested: on the host, or on its own device."""

from functools import partial

import torch
from xxhash import xxh3_64_intdigest

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.device.pending import DeviceQueue
from bisect_repro.adapters.pytorch.device.streams import Streams
from bisect_repro.adapters.pytorch.memory.layouts import UNREADABLE, Geometry, Layout, Spec, as_plain, layout_of
from bisect_repro.adapters.pytorch.memory.tensors import (
    ADDRESS_SPACE,
    capturing_graph,
    digest_of_parts,
    host_digest,
    is_backed,
    plain_parts,
    to_array,
)
from bisect_repro.recording.core.memo import Memo
from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.trace.events import Holds, Role, Slot
from bisect_repro.trace.layout import DEVICE_DIGEST

_MAX_SLOTS = 100_000
_GRAPHS = "Ops inside CUDA graphs were not observed. After each replay, its outputs, loss and weights were."


class Digests:
    def __init__(self, recorder: Recorder) -> None:
        self._where = recorder.options.digest
        self._recorder = recorder
        self.streams = Streams()
        self.queue = DeviceQueue(recorder, self.streams)
        self._cpu_on_host = self._where != "device"
        self._sees_copies = recorder.options.level == "ops"  # and so `Memory` knows which are still on their way
        self.slots = Memo(self._make_slot, _MAX_SLOTS)

    def reads_the_host_directly(self) -> bool:
        """Whether a tensor on the host is digested there, with no copy from a device to wait for."""
        return self._cpu_on_host and (self._sees_copies or self.streams.latest_gpu is None)

    def on_device(self, layout: Layout) -> bool:
        if layout.is_cpu and self._cpu_on_host:
            return False
        if layout.strides is None and layout.is_cpu:  # its parts may be in a form that only the host reads
            return False
        return self._where != "host" and layout.nbytes != 0 and not layout.dtype.startswith("q")

    def of(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry, as_stored: bool
    ) -> int | None:
        """The digest of a tensor's memory, or None if it cannot be read. One from a device cannot yet be compared."""
        offset, layout = geometry
        if type(tensor) is not torch.Tensor:
            tensor = as_plain(tensor)
        if layout.is_cpu and not (self._sees_copies or self.streams.has_arrived(tensor)):
            return None
        if layout.is_cpu and self._cpu_on_host and (as_stored or layout.mark == 0):
            try:
                address = tensor.data_ptr()
            except UNREADABLE:
                return None
            if address and offset + layout.span <= storage.nbytes():
                return xxh3_64_intdigest(ADDRESS_SPACE[address : address + layout.nbytes])
        if capturing_graph(tensor):
            self._recorder.gaps.blind_spot(_GRAPHS)
            return None
        if self.on_device(layout):
            is_there = is_backed(tensor, storage, geometry)
            return self.queue.digest(tensor, storage, geometry, as_stored) if is_there else None
        self.streams.use(layout)
        return host_digest(tensor, storage, geometry, as_stored)

    def of_parts(self, tensor: torch.Tensor) -> int | None:
        """As `of`, for a sparse, nested or wrapper tensor."""
        layout = layout_of(tensor)
        if not self.on_device(layout):
            return digest_of_parts(tensor)
        parts = None if capturing_graph(tensor) else plain_parts(tensor)
        if not parts:
            return None
        # A wrapper can keep a few numbers, such as its scale, on the host.
        moved = [private.raw_view(part).to(tensor.device, non_blocking=True) for part in parts]
        return self.queue.digest_together(layout, moved)

    def slot(self, role: Role, name: str, spec: Spec, holds: Holds = Holds.NOTHING) -> Slot:
        return self.slots[role, name, spec, holds]

    def _make_slot(self, key: tuple[Role, str, Spec, Holds]) -> Slot:
        role, name, (layout, note), holds = key
        digest = DEVICE_DIGEST if self.on_device(layout) else ""
        return Slot(role, name, layout.dtype, layout.shape, layout.strides or (), layout.device, note, holds, digest)

    def reading(self, slot: Slot, digest: int, source: int, tensor: torch.Tensor, layout: Layout) -> Reading:
        if slot.digest:
            return Reading(slot, digest, source, None, partial(self.queue.keep, as_plain(tensor), layout, slot))
        return Reading(slot, digest, source, partial(to_array, tensor))

"""Which elements of freshly allocated memory have been written. The rest holds garbage that must not be digested."""

from typing import Any, NamedTuple

import numpy as np
import torch

from bisect_repro.adapters.pytorch.memory.layouts import Geometry, locate
from bisect_repro.adapters.pytorch.memory.tensors import ADDRESS_SPACE, capturing_graph
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Note

_PROBE_BYTES = 64


class Filler(NamedTuple):
    """The layer or custom function that allocated some memory, perhaps for a kernel of its own to fill."""

    function: str  # empty for a layer
    node: Node
    scope: Scope
    inputs: list[Reading]


class Unwritten:
    __slots__ = ("_itemsize", "_mask", "_probe", "_size", "filler", "note")

    def __init__(self, storage: torch.UntypedStorage, note: Note = Note.UNWRITTEN) -> None:
        self.note = note
        self.filler: Filler | None = None
        self._size = storage.nbytes()
        self._itemsize = 0
        self._mask: Array | None = None
        self._probe = _probe(storage)

    @property
    def untouched(self) -> bool:
        return self._mask is None

    def filled_from_outside(self, storage: torch.UntypedStorage) -> bool:
        """NumPy or a file read can fill memory with no op that we see."""
        return not storage.resizable() or (self.filler is None and self._has_changed(storage))

    def filled_by_kernel(self, storage: torch.UntypedStorage) -> bool:
        """Memory on a device cannot be looked at without waiting, so there it is presumed."""
        if self.filler is None or not (self.untouched and storage.resizable()):
            return False
        return storage.device.type != "cpu" or self._has_changed(storage)

    def _has_changed(self, storage: torch.UntypedStorage) -> bool:
        return self.untouched and _probe(storage) != self._probe

    def mask(self, geometry: Geometry) -> Array | None:
        """The flags of a view's elements, or None if the view does not line up with the first write."""
        offset, layout = geometry
        if self._itemsize not in (0, layout.itemsize) or not layout.nbytes or offset + layout.span > self._size:
            return None
        if self._mask is None:
            self._itemsize, self._mask = layout.itemsize, np.zeros(self._size // layout.itemsize, np.bool_)
        return np.ndarray(layout.shape, np.bool_, self._mask, offset // layout.itemsize, layout.strides)

    def covers(self, geometry: Geometry) -> bool:
        """Whether every element of a view has been written."""
        if self._mask is None:
            return not geometry[1].nbytes
        mask = self.mask(geometry)
        return mask is None or bool(mask.all())

    def note_scatter(self, op: Any, supplier: str, arguments: dict[str, Any]) -> bool:
        """Repeat a scatter on the written flags. `supplier` names its values. True if all of its target is written."""
        target = arguments["self"]
        located = locate(target)
        if located is None or arguments.get("accumulate") or arguments.get("reduce"):
            return True
        if capturing_graph(target):  # reading the flags back would break the capture
            return True
        mask = self.mask(located[1])
        if mask is None:
            return True
        supplier = supplier if supplier in arguments else "value"
        given, flags = arguments[supplier], torch.from_numpy(mask.copy()).to(target.device)
        ones = torch.ones_like(given, dtype=torch.bool) if isinstance(given, torch.Tensor) else True
        op(**(arguments | {"self": flags, supplier: ones}))
        mask[...] = flags.cpu().numpy()
        return False


def _probe(storage: torch.UntypedStorage) -> bytes:
    if storage.device.type != "cpu":
        return b""
    start, size = storage.data_ptr(), storage.nbytes()
    if not start:
        return b""
    span = min(size, _PROBE_BYTES)
    return bytes(ADDRESS_SPACE[start : start + span]) + bytes(ADDRESS_SPACE[start + size - span : start + size])

"""Makes a feed's tensors into operands, each with the event that wrote it."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from bisect_repro.feeds.memory import NO_WRITER, Block, Memory, View, Writer
from bisect_repro.feeds.messages import Tensor
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.trace.arrays import numpy_dtype
from bisect_repro.trace.events import Entry, Note, Role, Setting, Slot


class Origins(Protocol):
    """Records an event for values that no op gave, and returns its index."""

    def entered(self, how: Entry, reading: Reading, last_touched: int) -> int: ...

    def picked(self, reading: Reading, whole: int) -> int:
        """For some of the data that the event `whole` wrote."""


class Operand(NamedTuple):
    reading: Reading
    block: Block | None = None
    view: View = View(0, 0, 0, ())
    writer: Writer = NO_WRITER


class Operands:
    def __init__(self, facts: Mapping[str, Setting]) -> None:
        self._facts = facts
        self.waiting_bytes: deque[bytes] = deque()
        self.memory = Memory()

    def take(self, tensor: Tensor, role: Role, *, as_stored: bool) -> Operand:
        """Call this for every tensor, wanted or not, so that each gets its own bytes."""
        is_permuted = _is_permuted(tensor)
        reading = self._reading(tensor, role, Note.PERMUTED if is_permuted and as_stored else Note.NONE)
        dtype, place = numpy_dtype(tensor.dtype), tensor.place
        if place is None or dtype is None or reading.slot.note is Note.UNSEEN:
            return Operand(reading)
        order = tensor.strides if is_permuted and not as_stored else ()
        view = View(place.start, place.end, math.prod(tensor.shape) * dtype.itemsize, order)
        return Operand(reading, self.memory.block_of(place), view)

    def _reading(self, tensor: Tensor, role: Role, note: Note) -> Reading:
        device = str(self._facts.get("device", "cpu"))
        slot = Slot(role, tensor.name, tensor.dtype, tensor.shape, tensor.strides, device, note, tensor.holds)
        if tensor.digest is None:
            return Reading(slot._replace(note=Note.UNSEEN), 0)
        digest = tensor.digest % 2**64
        if not tensor.sent:
            return Reading(slot, digest)
        array = np.frombuffer(self.waiting_bytes.popleft(), numpy_dtype(tensor.dtype)).reshape(tensor.shape)
        return Reading(slot, digest, array=lambda: array)


def sourced(operand: Operand, origins: Origins) -> Operand:
    """An operand that is read, with its writer. Values that no op accounts for first get an event of their own."""
    reading, block, view, _ = operand
    if block is None:
        return operand
    if view not in block.seen and block.may_hold_garbage(view):
        reading, writer = Reading(reading.slot._replace(note=Note.UNWRITTEN), 0), block.writer_of(view)
    else:
        writer = _writer_of(reading, block, view, origins)
    return Operand(reading._replace(source=writer.event), block, view, writer)


def _writer_of(reading: Reading, block: Block, view: View, origins: Origins) -> Writer:
    digest, writer = block.seen.get(view) or (reading.digest, block.writer_of(view))
    if writer is NO_WRITER or digest != reading.digest:
        how = Entry.NEW if writer is NO_WRITER else Entry.CHANGED
        writer = Writer(origins.entered(how, reading, writer.event), derived=False)
        block.write(view, reading.digest, writer)
    elif view not in block.seen:
        # Taking a view is no op, but which rows a program picks is as much its input as their values are.
        if not (writer.derived or block.lies_within(view)):
            writer = Writer(origins.picked(reading, writer.event), derived=False)
        block.seen[view] = digest, writer
    return writer


def _is_permuted(tensor: Tensor) -> bool:
    strides = [stride for stride, size in zip(tensor.strides, tensor.shape, strict=False) if size > 1]
    return strides != sorted(strides, reverse=True)

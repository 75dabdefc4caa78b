"""What is remembered of one storage, and of each view of it."""

import weakref
from typing import Any, Protocol

import torch

from bisect_repro.adapters.pytorch.device.streams import Stream, current_stream
from bisect_repro.adapters.pytorch.memory.layouts import Geometry, Layout, Spec
from bisect_repro.adapters.pytorch.memory.unwritten import Unwritten
from bisect_repro.trace.events import NO_EVENT, Entry


class View:
    __slots__ = ("derived", "digest", "epoch", "source", "spec")

    def __init__(self, digest: int, spec: Spec, source: int, epoch: int, derived: bool) -> None:
        self.digest = digest
        self.spec = spec
        self.source = source
        self.epoch = epoch
        self.derived = derived


class Flight:
    """Memory that a collective is filling. It is digested when the program itself first reads it."""

    __slots__ = ("dtype", "geometry", "launch", "maybe_running")

    def __init__(self, dtype: torch.dtype, geometry: Geometry, launch: Any, maybe_running: bool) -> None:
        self.dtype = dtype
        self.geometry = geometry
        self.launch = launch
        self.maybe_running = maybe_running

    def overlaps(self, geometry: Geometry) -> bool:
        (start, layout), (other_start, other) = self.geometry, geometry
        return start < other_start + other.span and other_start < start + layout.span


class Block(weakref.ref):  # type: ignore[type-arg]
    """One storage. `dense` is the offset, size, digest and epoch of the last unbroken range digested."""

    __slots__ = (
        "dense",
        "derived",
        "flights",
        "last_event",
        "outside",
        "stream",
        "unwritten",
        "views",
        "writer",
    )
    writer: int
    last_event: int
    views: dict[Geometry, View]
    dense: tuple[int, int, int, int] | None
    derived: bool
    outside: bool
    stream: Stream  # on which the program last wrote it or needed its values. On any other, it may not be ready
    unwritten: Unwritten | None
    flights: list[Flight] | None

    def is_on_another_stream(self, layout: Layout) -> bool:
        return self.stream is not None and self.stream != current_stream(layout)

    def move_to(self, stream: Stream) -> None:
        """The program reads it there now. So it is digested again, which shows if the program did not wait."""
        self.stream = stream
        if not self.outside:
            self.views.clear()
            self.dense = None


Touched = tuple[View, Block | None]


def written_by(event: int, outputs: list[Touched]) -> None:
    """An event gets its number only after its outputs have been digested."""
    for view, block in outputs:
        view.source = event
        if block is not None:
            block.last_event = event
            if block.writer == NO_EVENT:
                block.writer = event


class Arrivals(Protocol):
    """Records values that no op of the moment wrote, and returns the new event."""

    def entered(self, tensor: torch.Tensor, how: Entry, digest: int, spec: Spec, last_touched: int) -> int: ...

    def landed(self, launch: Any, digest: int, spec: Spec) -> int: ...

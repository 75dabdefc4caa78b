"""Which event last wrote the memory that a tensor lies in."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bisect_repro.feeds.messages import Place
from bisect_repro.trace.events import NO_EVENT

_MOST_BLOCKS = 50_000


class View(NamedTuple):
    """Some of a block's bytes, in one order. Two reads of one view give one digest, unless it was written to."""

    start: int
    end: int
    size: int
    order: tuple[int, ...]  # the strides that its digest followed. Empty for the order in memory

    def overlaps(self, other: "View") -> bool:
        return self.start < other.end and other.start < self.end

    def covers(self, other: "View") -> bool:
        return self.size == self.end - self.start and self.start <= other.start and other.end <= self.end


class Writer(NamedTuple):
    event: int
    derived: bool


NO_WRITER = Writer(NO_EVENT, False)


@dataclass
class Block:
    began_unfilled: bool = False
    writes: dict[View, Writer] = field(default_factory=dict)  # those that may still show, the latest last
    seen: dict[View, tuple[int, Writer]] = field(default_factory=dict)  # digests that no write has outdated

    def writer_of(self, view: View) -> Writer:
        return next((writer for other, writer in reversed(self.writes.items()) if other.overlaps(view)), NO_WRITER)

    def writer_beside(self, view: View) -> Writer:
        """The last writer, if a write to this view leaves some of the earlier ones' work standing."""
        return NO_WRITER if self.lies_within(view) else next(reversed(self.writes.values()))

    def lies_within(self, view: View) -> bool:
        """Whether all that was written to the block does."""
        return all(map(view.covers, self.writes))

    def may_hold_garbage(self, view: View) -> bool:
        if not self.began_unfilled or any(other[:3] == view[:3] or other.covers(view) for other in self.writes):
            return False
        inside = [other for other in self.writes if view.covers(other)]
        return sum(other.size for other in inside) < view.size

    def write(self, view: View, digest: int, writer: Writer) -> None:
        self.writes = {other: each for other, each in self.writes.items() if other != view and not view.covers(other)}
        self.writes[view] = writer
        self.seen = {other: each for other, each in self.seen.items() if not other.overlaps(view)}
        self.seen[view] = digest, writer


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[str, Block] = {}

    def allocate(self, name: str) -> None:
        self.block_of(Place(name, 0, 0)).began_unfilled = True

    def block_of(self, place: Place) -> Block:
        """Nothing reports a freed block, so the one that has been unused for longest is forgotten."""
        block = self._blocks[place.block] = self._blocks.pop(place.block) if place.block in self._blocks else Block()
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks = dict(list(self._blocks.items())[-_MOST_BLOCKS // 2 :])
        return block

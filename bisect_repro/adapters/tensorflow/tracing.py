"""Notes taken while a function is traced: which ops belong to which layer, and which tensors to look at.

Nothing is added to the graph. A tap inside it would change how its ops are fused and which buffers they reuse, and
with that the bits of a branched model.
"""

import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from bisect_repro.adapters.tensorflow import private
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.trace.events import Kind, Phase, Stack

Named = Sequence[tuple[str, str]]  # for each tensor, our name for it and its name in the graph


class Region(NamedTuple):
    """Where in the model some ops are. What is None is as in the op that calls their graph."""

    phase: Phase | None = None
    layer: "weakref.ref[Any] | None" = None
    mode: str | None = None
    forward_op: str | None = None  # the op whose gradient they compute


class Mark(NamedTuple):
    """A look to take once the graph's first `after` ops have run."""

    after: int
    kind: Kind
    place: Region
    stack: Stack  # within the traced function
    op: str = ""
    outputs: Named = ()
    inputs: Named = ()
    of: "Mark | None" = None  # for a layer's gradient, its call
    variables: Sequence[tuple["weakref.ref[Any]", Named]] = ()  # for their gradients, by handle


@dataclass
class Notes:
    # Each region, with the op at which it begins.
    turns: list[tuple[int, Region]] = field(default_factory=lambda: [(0, Region())])
    marks: list[Mark] = field(default_factory=list)
    mode: str | None = None

    @property
    def place(self) -> Region:
        return self.turns[-1][1]


# A traced function outlives a capture, and so do its notes.
_notes: "weakref.WeakKeyDictionary[Any, Notes]" = weakref.WeakKeyDictionary()


def notes_of(graph: Any) -> Notes:
    return _notes.get(graph) or _notes.setdefault(graph, Notes())


def stack_within_trace(stacks: Stacks) -> Stack:
    """The user's running lines, without those that led to the tracing: later calls come from other lines."""
    frame: FrameType | None = sys._getframe()
    whole, outside = stacks.at(frame).frames, 0
    while frame:
        if frame.f_code.co_name == private.TRACER:
            outside = len(stacks.at(frame).frames)
        frame = frame.f_back
    return whole[: len(whole) - outside]


@contextmanager
def placed(graph: Any, **changes: Any) -> Iterator[Notes]:
    notes = notes_of(graph)
    outer = notes.place
    notes.turns.append((graph.version, outer._replace(**changes)))
    try:
        yield notes
    finally:
        notes.turns.append((graph.version, outer))

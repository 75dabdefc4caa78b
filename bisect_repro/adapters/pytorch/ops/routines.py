"""The ops of one of PyTorch's own optimizers, learned from one update so that the next ones cost less to record.

An update is hundreds of small ops, always the same ones on the same tensors. A routine gives each tensor and number a
*register*, and knows each op's site and registers. Following it writes the same events as recording op by op.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from bisect_repro.adapters.pytorch.memory.layouts import Layout, layout_of
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.op_events import KnownSite
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import Note, Tag
from bisect_repro.trace.writer import SiteHandle

RESULT = 0  # the register of the op that has just run; those of the update's own tensors follow

Pick = Callable[[Sequence[Any]], Any]


class Move(NamedTuple):
    """One op of a routine."""

    info: OpInfo | None
    kinds: tuple[Any, ...] = ()  # the type of each argument, and then the keywords
    tensors: Pick = len  # from the arguments
    their_registers: Pick = len
    numbers: tuple[tuple[int, int], ...] = ()  # the position of each, and its register
    operands: Pick = len  # from the registers, in the order of the site's slots
    site: SiteHandle = (0, 0)
    target: int = RESULT  # the register that it writes
    layout: Layout | None = None  # of its result, or None for a number
    derived: bool = False


END = Move(None)  # which no op makes


class Routine(NamedTuple):
    moves: list[Move]
    registers: int
    used: list[int]  # the positions of those tensors of the update that some op is given


class Lesson:
    """Watches one update as it is recorded op by op."""

    def __init__(self, tensors: Sequence[torch.Tensor], node: Node) -> None:
        self._node = node
        self._own = len(tensors)
        # A result that takes the id of one that was freed replaces its entry.
        self._register_of = {id(tensor): register for register, tensor in enumerate(tensors, RESULT + 1)}
        self._registers = RESULT + 1 + len(tensors)
        self._moves: list[Move] = []
        self._used: set[int] = set()

    def note(self, info: OpInfo, known: KnownSite, values: Sequence[Any], keywords: Iterable[str], result: Any) -> bool:
        """Add an op. False if it is not one that a routine can hold."""
        if not self._is_regular(info, known, result):
            return False
        tensors, numbers, operands = {}, {}, []
        for position, value in enumerate(values):
            if type(value) in (float, int):
                numbers[position] = register = self._new_register()
            elif id(value) in self._register_of:
                tensors[position] = register = self._register_of[id(value)]
                self._used.add(register)
            else:
                return False
            operands.append(register)
        if not tensors:
            return False
        target, layout = RESULT, None
        if type(result) is not float:
            target, layout = tensors[0] if info.updates else self._new_register(), layout_of(result)
            self._register_of[id(result)] = target
        move = Move(
            info,
            (*map(type, values), *keywords),
            itemgetter(*tensors),
            itemgetter(*tensors.values()),
            tuple(numbers.items()),
            itemgetter(*operands, RESULT),
            known.handle,
            target,
            layout,
            known.site.derived,
        )
        self._moves.append(move)
        return True

    def _is_regular(self, info: OpInfo, known: KnownSite, result: Any) -> bool:
        """Whether the op works on each element alone, so that its result lies as its inputs do."""
        site = known.site
        if site.stack != self._node.frames or site.library != self._node.library or known.may_make_a_node:
            return False
        if Tag.PARTIAL in site.tags or any(slot.note is not Note.NONE for slot in site.slots):
            return False
        if type(result) is float:
            return True
        return info.pointwise and not (info.aliasing or info.heavy) and layout_of(result).is_array

    def _new_register(self) -> int:
        self._registers += 1
        return self._registers - 1

    def routine(self) -> Routine:
        used = sorted(register - RESULT - 1 for register in self._used if register <= RESULT + self._own)
        return Routine(self._moves, self._registers, used)

"""Records an optimizer's update by following a routine. `Memory` hears of its writes once, at the end.

Each op is checked against the routine before it runs. At the first that differs, recording goes on op by op.
"""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import ref

import torch

from bisect_repro.adapters.pytorch.memory.blocks import View
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.op_events import KnownSite
from bisect_repro.adapters.pytorch.ops.routines import END, RESULT, Lesson, Move, Routine
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import NO_EVENT, scalar_digest

_MAX_ROUTINES = 16
_MAX_LESSONS = 64  # an optimizer that never repeats itself is not watched for ever


class Repeat:
    """One update that follows a routine."""

    def __init__(
        self, observer: Observer, routine: Routine, tensors: Sequence[torch.Tensor], views: dict[int, View]
    ) -> None:
        self._memory = observer.memory
        self._writer = observer.recorder.writer
        self._digest = observer.digests.of_whole_block
        self._moves = iter(routine.moves)
        self._ids = [0] * routine.registers
        self._digests = [0] * routine.registers
        self._sources = [NO_EVENT] * routine.registers
        for position, view in views.items():
            register = RESULT + 1 + position
            self._ids[register] = id(tensors[position])
            self._digests[register], self._sources[register] = view.digest, view.source
        self._own = dict(enumerate(tensors, RESULT + 1))
        self._made: dict[int, ref[torch.Tensor]] = {}
        self._last_writes: dict[int, Move] = {}
        # What is remembered goes stale from here on, and an error could keep `end` from being called.
        self._memory.epoch += 1
        self._epoch = self._memory.epoch

    def expect(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Move | None:
        """The next move, if this op makes it."""
        move = next(self._moves, END)
        values = (*args, *kwargs.values()) if kwargs else args
        if move.info is not info or (*map(type, values), *kwargs) != move.kinds:
            return None
        if move.tensors([*map(id, values)]) != move.their_registers(self._ids):
            return None
        for position, register in move.numbers:
            self._digests[register] = scalar_digest(values[position])
        return move

    def record(self, move: Move, result: Any) -> None:
        digests, target = self._digests, move.target
        digest: int | None
        if move.layout is None:
            digest = scalar_digest(result)
        elif (digest := self._digest(result, result.untyped_storage(), move.layout)) is None:
            raise ValueError("an optimizer's op returned a tensor of another size than in the last update")
        digests[RESULT] = digest
        event = self._writer.add(move.site, move.operands(digests), move.operands(self._sources), NO_EVENT)
        if move.layout is None:
            return
        digests[target], self._sources[target], self._last_writes[target] = digest, event, move
        if not self._ids[target]:
            self._ids[target], self._made[target] = id(result), ref(result)

    def end(self) -> None:
        for register, move in self._last_writes.items():
            tensor = self._own[register] if register in self._own else self._made[register]()
            if tensor is not None and move.layout is not None:
                view = View(
                    self._digests[register], move.layout.plain, self._sources[register], self._epoch, move.derived
                )
                self._memory.filled(tensor, view)


class Updates:
    """Learns the routines of one thread's optimizers, and follows them."""

    def __init__(self, observer: Observer) -> None:
        self.repeat: Repeat | None = None
        self.lesson: Lesson | None = None
        self._observer = observer
        self._routines: dict[Hashable, Routine] = {}
        self._lessons = 0
        self._key: Hashable = None

    def begin(self, setting: Hashable, tensors: Sequence[torch.Tensor], node: Node) -> None:
        """`setting` is all that decides an update's ops, apart from these tensors: parameters, gradients and state."""
        self.abandon()
        is_hopeless = self._lessons >= _MAX_LESSONS and not self._routines
        if is_hopeless or not self._observer.digests.reads_the_host_directly():
            return
        views = self._observer.memory.whole_views(tensors)
        if views is None:
            return
        key = self._key = setting, node, *((view.spec, view.derived) for view in views)
        routine = self._routines.get(key)
        if routine is None:
            self._lessons += 1
            if self._lessons <= _MAX_LESSONS:
                self.lesson = Lesson(tensors, node)
        elif all(self._observer.memory.still_holds(tensors[position], views[position]) for position in routine.used):
            used = {position: views[position] for position in routine.used}
            self.repeat = Repeat(self._observer, routine, tensors, used)

    def learn(
        self, info: OpInfo, known: KnownSite | None, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        if self.lesson and not (known and self.lesson.note(info, known, (*args, *kwargs.values()), kwargs, result)):
            self.lesson = None

    def end(self) -> None:
        """The update is over."""
        if self.lesson:
            if len(self._routines) >= _MAX_ROUTINES:
                self._routines.clear()
            self._routines[self._key] = self.lesson.routine()
        self.abandon()

    def drop_routine(self) -> None:
        """An op has come that no routine holds. The next update may teach one that fits."""
        if self.repeat:
            del self._routines[self._key]
        self.abandon()

    def abandon(self) -> None:
        """Leave the rest of the update, if there is any, to be recorded op by op."""
        repeat, self.repeat, self.lesson = self.repeat, None, None
        if repeat:
            repeat.end()

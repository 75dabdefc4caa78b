"""The state in which each model ends, and each copy of one, whether it lasts until the exit or is freed before.

Each module is read when it is itself freed, since two models can share a layer.
"""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

from torch import nn

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.layouts import layout_of
from bisect_repro.adapters.pytorch.model.models import Model, has_parameters, join, state_tensors, walk
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.collectives import is_replicated
from bisect_repro.recording.compiled.variables import Namer
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.hooking.switchboard import builds_a_model
from bisect_repro.recording.objects.containers import ShowsResults
from bisect_repro.recording.results.last_state import Followed, LastState, record_last_state
from bisect_repro.trace.events import Missing, Stack, Tag

_MOST_FROM_ONE_LINE = 32
_MAX_ENDED = 1024


@dataclass(eq=False, kw_only=True)
class Life(Followed):
    """What is known of one module. Its readings are of its own tensors, without those of its layers."""

    serial: int
    stack: Stack = ()  # where it was made, if that was within the recording
    step: int = 0
    is_new: bool = False  # made within the recording
    is_copy: bool = False
    label: str | None = None  # if it is a model that ran or was trained
    is_part: bool = False  # of a model or a copy
    is_wanted: bool = False
    tensors: "list[Held] | None" = None  # of the whole tree, for a model or a copy
    tags: frozenset[str] = field(default_factory=frozenset)


class Held(NamedTuple):
    path: str
    owner: Life
    name: str


class Lives:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._serials = itertools.count()
        self._last_state = LastState(observer, self._read)
        self._lives = self._last_state.by_address
        self._models: list[Life] = []
        self._copies: list[Life] = []
        self._in_all_threads: list[Lives] = observer.context.shared.get(Lives, list)

    def install(self) -> None:
        observer = self._observer
        self._in_all_threads.append(self)
        observer.intercept(nn.Module, "__init__", functools.partial(self._begin, False), wakes=builds_a_model)
        observer.intercept(nn.Module, "__setstate__", functools.partial(self._begin, True), wakes=builds_a_model)
        self._last_state.watch(nn.Module, self._freeing)

    def _begin(self, is_copy: bool, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not self._observer.muted:
            for each in self._in_all_threads:
                each._born(args[0], is_copy)

    def _born(self, module: nn.Module, is_copy: bool) -> None:
        if not self._observer.on_own_thread():
            self._lives.pop(id(module), None)  # an earlier module had its address
            return
        try:
            stack = self._observer.stacks.at(sys._getframe()).frames
            serial, step = next(self._serials), self._recorder.steps.number
            life = Life(ref(module), serial=serial, stack=stack, step=step, is_new=True, is_copy=is_copy)
            self._last_state.follow(module, life)
        except Exception as error:
            self._recorder.fail(error)

    def follow(self, model: Model, root: nn.Module) -> None:
        """Note a model that has just been named."""
        life = self._last_state.find(root)
        if life is None:
            life = self._last_state.follow(root, Life(ref(root), serial=next(self._serials)))
        if life.label is None:
            self._models.append(life)
        life.label = model.label
        if len(self._models) > _MAX_ENDED:
            self._models = _latest(self._models)

    def _freeing(self, life: Life, module: nn.Module) -> None:
        with private.no_torch_function(), private.no_dispatch():
            self._take_stock(life, module)
            if life.is_wanted:
                self._last_state.read(life, module)

    def _take_stock(self, life: Life, module: nn.Module) -> None:
        """If this is a model or a copy of one, list its tensors and have each of its modules read at its end."""
        if life.tensors is not None or not (life.label or self._is_copy_of_a_model(life, module)):
            return
        tensors: dict[int, Held] = {}  # a tensor that several layers share goes by its first name
        for path, part in walk(module):
            owner = self._lives.setdefault(id(part), Life(ref(part), serial=-1))
            owner.is_wanted = True
            owner.is_part |= part is not module
            if owner.is_freed:  # the collector came to it first, and frees nothing until all finalizers have run
                self._last_state.read(owner, part)
            for name, tensor, _ in state_tensors(part, "", deep=False):
                tensors.setdefault(id(tensor), Held(join(path, name), owner, name))
        life.tensors = list(tensors.values())
        life.tags = frozenset({Tag.REPLICATED} if is_replicated(module) else ())
        if life.label is None:
            self._copies.append(life)
        if len(self._copies) > _MAX_ENDED:
            self._copies = _latest(self._copies)

    def _is_copy_of_a_model(self, life: Life, module: nn.Module) -> bool:
        """An average of the weights is often kept in a module that is never called."""
        shapes = self._recorder.weight_shapes
        if life.is_part or not life.is_new or not shapes.all or not has_parameters(module):
            return False
        lives = [each for _, part in walk(module) if (each := self._lives.get(id(part)))]
        if any(each.label for each in lives):
            return False  # it only wraps a model
        if self._belongs_to_another_library(module):
            for each in lives:
                each.is_part = True
            return False
        return shapes.cover_a_model(layout_of(tensor).shape for _, tensor, _ in state_tensors(module, ""))

    def _belongs_to_another_library(self, module: nn.Module) -> bool:
        """Keras's layers are modules too, and its own adapter takes the last look at them."""
        adapters = self._observer.context.adapters
        libraries = [each for each in adapters if isinstance(each, Namer) and isinstance(each, ShowsResults)]
        return any(library.parts_of(module) is not None for library in libraries)

    def _read(self, _: Life, module: nn.Module) -> Iterator[Reading]:
        for name, tensor, holds in state_tensors(module, "", deep=False):
            yield self._observer.look_quietly(name, tensor, holds)

    def finish(self) -> None:
        living = [(life, module) for life in list(self._lives.values()) if (module := life.reference()) is not None]
        for life, module in sorted(living, key=lambda entry: entry[0].label is None):
            self._take_stock(life, module)
        for life in _latest(self._models):
            self._record(life)
        copies = [life for life in self._copies if not life.is_part]
        for life in _latest(sorted(copies, key=lambda life: life.serial)):
            self._record(life)

    def _record(self, life: Life) -> None:
        if life.tensors is None:  # its class has a finalizer of its own
            self._recorder.gaps.missing(Missing.FREED, life.stack)
            return
        readings = []
        for path, owner, name in life.tensors:
            of_owner = self._last_state.readings_of(owner, life.stack)
            if of_owner is None:
                return
            for reading in of_owner:
                if reading.slot.name == name:
                    readings.append(reading._replace(slot=reading.slot._replace(name=path)))
        record_last_state(self._recorder, life.label, readings, life.stack, life.tags)


def _latest(lives: list[Life]) -> list[Life]:
    """Leave out what a later module from the same line has replaced, such as an earlier copy of the best weights."""
    by_line: dict[Stack, list[Life]] = defaultdict(list)
    for life in sorted(lives, key=lambda life: life.serial):
        by_line[life.stack].append(life)
    kept: set[Life] = set()
    for alike in by_line.values():
        newest = alike[-1]
        kept.update(life for life in alike[-_MOST_FROM_ONE_LINE:] if not life.is_copy or life.step == newest.step)
    return [life for life in lives if life in kept]

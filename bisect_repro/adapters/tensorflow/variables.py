"""TensorFlow's variables, found by the handles that ops are given."""

import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import private
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.tensors import UNSEEN, Tensors, array_of, examine, keep_from_device
from bisect_repro.recording.compiled.variables import UNNAMED, Cell, Meaning, UniqueNames, record_entry
from bisect_repro.recording.compiled.xla_queue import XlaQueue
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.guard import Guard
from bisect_repro.recording.hooking.switchboard import builds_a_model
from bisect_repro.recording.objects.heap import instances_of, with_subclasses
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import NO_EVENT, Holds, Role

PLAIN_MODEL = "the variables"  # stands for a model made of bare variables
_ASSIGNED_NAME = re.compile(r"(?:self\.)?(\w+)\s*(?::[^=]+)?=[^=]")


class VariableCell(Cell):
    __slots__ = ("awaits_first_value", "dtype", "handle", "is_copy", "label", "last_look", "shared", "variable")

    def __init__(self, handle: "weakref.ref[Any]", dtype: int, queue: XlaQueue) -> None:
        super().__init__(partial(_read, handle, dtype))
        self.keep = partial(_keep, queue, handle, dtype)
        self.handle = handle
        self.dtype = dtype
        self.variable: Callable[[], Any] = lambda: None
        self.label = ""
        self.shared = False  # with a dataset, which can write it from threads that we do not hear
        self.is_copy = False  # made for a look inside a function
        self.awaits_first_value = False
        self.last_look: Reading | None = None  # with a sketch, in case it is freed


def _read(handle: "weakref.ref[Any]", dtype: int) -> Array | None:
    return array_of(private.read_variables([handle()], [dtype])[0])


def _keep(queue: XlaQueue, handle: "weakref.ref[Any]", dtype: int, event: int, position: int, what: Keep) -> None:
    keep_from_device(queue, private.read_variables([handle()], [dtype])[0], event, position, what)


class Variables:
    def __init__(self, observer: Observer, tensors: Tensors) -> None:
        self.cells: dict[int, VariableCell] = {}
        self.freed: list[VariableCell] = []  # those that belonged to a model
        self._observer = observer
        self._tensors = tensors
        self._unique = UniqueNames()
        self._searched = observer.context.from_start
        self._in_all_threads: list[Variables] = observer.context.shared.get(Variables, list)

    def install(self) -> None:
        self._in_all_threads.append(self)
        # Not through `wrap`: a variable made while our hooks are off must be known too.
        self._observer.intercept(private.Variable, "__init__", self._construct, wakes=builds_a_model)

    def _construct(self, original: Callable[..., None], variable: Any, /, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        for each in self._in_all_threads:
            with Guard(each._observer.recorder):  # not the observer's, whose depth belongs to the recorded thread
                each._register(variable, new=True)

    def _register(self, variable: Any, *, new: bool) -> None:
        handle = private.handle_of(variable)
        if not isinstance(handle, private.EagerTensor) or isinstance(variable, private.AssignedVariable):
            return
        cell = self.cells.get(id(handle)) or self.add(handle, variable.dtype.as_datatype_enum)
        if cell.variable() is None:
            cell.variable = weakref.ref(variable)
            stack = self._observer.stack() if new and self._observer.on_own_thread() else ()
            if stack and "Variable(" in stack[0].source and (assigned := _ASSIGNED_NAME.match(stack[0].source)):
                cell.label = assigned[1]

    def add(self, handle: Any, dtype: int) -> VariableCell:
        key = id(handle)
        cell = self.cells[key] = VariableCell(
            weakref.ref(handle, lambda _: self._drop(key)), dtype, self._observer.queue
        )
        return cell

    def _drop(self, key: int) -> None:
        if (cell := self.cells.pop(key, None)) and not cell.is_copy:
            self._tensors.variable_values.pop(cell.digest, None)
            if cell.meaning.model:
                self.freed.append(cell)

    def of_handle(self, handle: Any) -> VariableCell | None:
        """None for a resource that is no variable, such as an iterator or a table."""
        if id(handle) not in self.cells and not self._searched:
            self._searched = True  # for the variables that are older than the capture
            for thing in instances_of(with_subclasses(private.Variable)):
                self._register(thing, new=False)
        return self.cells.get(id(handle))

    def of_variable(self, variable: Any) -> VariableCell | None:
        handle = private.handle_of(private.value_of(variable))
        return self.of_handle(handle) if isinstance(handle, private.EagerTensor) else None

    def name(self, cell: VariableCell, *, trained: bool = False) -> None:
        """Give a variable its name and its role, if it has none yet.

        A bare variable joins the model once a gradient is taken for it. Until then it may be a timer or a log.
        """
        if cell.meaning is UNNAMED:
            variable = cell.variable()
            meanings = (namer.meaning_of(private.whole_of(variable)) for namer in self._observer.namers())
            cell.mean((variable is not None and next(filter(None, meanings), None)) or self._bare(cell, variable))
        if trained and cell.meaning.model is None and cell.meaning.holds is Holds.PARAMETER:
            cell.mean(cell.meaning._replace(model=PLAIN_MODEL))

    def _bare(self, cell: VariableCell, variable: Any) -> Meaning:
        given = variable.name.partition(":")[0] if variable is not None else "Variable"
        name = cell.label if cell.label and given == "Variable" else re.sub(r"_[0-9]+/", "/", given)
        return Meaning(self._unique(name), Holds.PARAMETER if getattr(variable, "trainable", False) else Holds.BUFFER)

    def refresh(self, cells: Sequence[VariableCell]) -> None:
        values, queue = self._tensors.variable_values, self._observer.queue
        with queue:
            for cell, value in zip(cells, _read_all(cells), strict=True):
                if not cell.is_copy:
                    values.pop(cell.digest, None)
                cell.hold(*((UNSEEN, 0, None) if value is None else examine(value, queue)))

    def freshen(self, cells: Iterable[VariableCell]) -> None:
        """Bring cells up to date before they are read. A value that we did not see written enters here."""
        unsourced = self._observer.tracks_ops
        wanted = [
            c for c in cells if c.stale or c.shared or (unsourced and c.source == NO_EVENT and not c.meaning.stream)
        ]
        self.refresh(wanted)
        with self._observer.queue:
            for cell in wanted:
                if cell.source == NO_EVENT and not cell.meaning.stream and unsourced:
                    values = cell.reading(Role.OUTPUT)
                    cell.source = record_entry(self._observer.recorder, values, self._observer.stack())
                    self.publish([cell])

    def publish(self, cells: Iterable[VariableCell]) -> None:
        values = self._tensors.variable_values
        for cell in cells:
            if not cell.is_copy:
                values[cell.digest] = cell.form, cell.source, cell.derived


def _read_all(cells: Sequence[VariableCell]) -> list[Any]:
    try:
        return private.read_variables([c.handle() for c in cells], [c.dtype for c in cells]) if cells else []
    except (tf.errors.OpError, private.KernelError):  # one has no value yet, or they are on several devices
        return [None] if len(cells) == 1 else [_read_all([cell])[0] for cell in cells]

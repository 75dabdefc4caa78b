"""Keras on JAX. Its steps are pure functions of a state that it passes along, so we look at that state on its way."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import keras
import numpy as np

from bisect_repro.adapters.jax.adapter import FrameworkAdapter
from bisect_repro.adapters.jax.arrays import device_name, examine, keep_from_device, spec_of
from bisect_repro.adapters.jax.device import JaxDevice
from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.back_end import BackEnd, is_numbers
from bisect_repro.adapters.keras.jax_scopes import Scopes
from bisect_repro.adapters.keras.names import Names
from bisect_repro.adapters.keras.observer import Observer
from bisect_repro.recording.compiled import xla_flags
from bisect_repro.recording.compiled.stateful_calls import Usage, look_at
from bisect_repro.recording.compiled.variables import Cell, Form, record_entry, site_here
from bisect_repro.recording.compiled.xla_queue import XlaQueue, is_needed_at_once
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.held_signals import holding_signals, release_signals
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.recording.objects.named import leaves
from bisect_repro.recording.threads import Work
from bisect_repro.trace.arrays import digest_array
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Phase, Role, Settings, Site, Tag
from bisect_repro.trace.facts import Fact, Mode

_OUTSIDE = "Of Keras's compiled steps, only the batches, variables and results were observed. --inside shows their ops."


class ArrayCell(Cell):
    __slots__ = ("_queue", "array")

    def __init__(self, queue: XlaQueue) -> None:
        super().__init__(lambda: np.asarray(self.array()))
        self.array: Callable[[], Any] = lambda: None
        self._queue = queue
        self.keep = lambda *where: keep_from_device(queue, self.array(), *where)

    def changes_to(self, array: Any) -> bool:
        """Take a new array, and return whether its values differ from the last. That may wait for a device."""
        if array is self.array():
            return False
        form, digest = self.form, self.digest
        self.take(array)
        return self.form != form or int(self.digest) != int(digest)

    def take(self, array: Any) -> None:
        if array is self.array():
            return
        if found := _examine(self._queue, array):
            self.array = weakref.ref(array)
            self.hold(*found, None)
            return
        values = np.asarray(array)
        known = not self.stale and values.shape == self.form.shape and values.dtype == self.form.dtype
        form = self.form if known and not self.form.digest else Form(values.dtype.name, values.shape, _device_of(array))
        self.array = weakref.ref(array)
        self.hold(form, digest_array(values), values)


def _examine(queue: XlaQueue, array: Any) -> tuple[Form, int] | None:
    """An array's form and digest. None for one that is to be read as NumPy's."""
    spec = spec_of(array)
    if spec is None or is_needed_at_once(spec.dtype, spec.shape):
        return None
    seen = examine(array, queue)
    return Form(*seen.spec), seen.digest


def _holds_on_device(cell: ArrayCell, variable: Any) -> bool:
    """Whether a variable still has the array that was digested on its device.

    A result is digested on the host, so its digest cannot show this.
    """
    return bool(cell.form.digest) and cell.array() is private.value_of(variable)


def _device_of(array: Any) -> str:
    return device_name(array.sharding) if isinstance(array, jax.Array) else "cpu"


def _queue_of(observer: Observer) -> XlaQueue:
    """That of JAX's adapter, which must not record the launches. It has none for a release that it does not know."""
    for adapter in observer.context.adapters:
        if isinstance(adapter, FrameworkAdapter):
            return adapter.queue
    return XlaQueue(observer.recorder, JaxDevice(operator.call))


class OnJax(BackEnd):
    def __init__(self, observer: Observer, names: Names) -> None:
        super().__init__(observer, names)
        self._cells: ByIdentity[ArrayCell] = ByIdentity()
        self._cells_by_id: dict[int, ArrayCell] = {}  # for finalizers, which run once weak references are cleared
        self._queue = _queue_of(observer)
        self._in_step = False
        self._watched: weakref.WeakSet[Step] = weakref.WeakSet()
        observer.wrap(private.Variable, "assign", self._assign)
        if self.recorder.options.inside:
            Scopes(observer, names).install()

    def listening(self) -> bool:
        return not self._in_step

    def is_tracing(self) -> bool:
        return private.is_traced_by_jax()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)

    def _cell(self, variable: Any, *, named: bool = True) -> ArrayCell:
        cell = self._cells.get(variable)
        if cell is None:
            cell = self._cells_by_id[id(variable)] = self._cells.set(variable, ArrayCell(self._queue))
        if named and not cell.meaning.holds:
            cell.mean(self.names.meaning_of(variable))
        return cell

    def _freshen(self, cell: ArrayCell, array: Any) -> None:
        if (cell.changes_to(array) or cell.source == NO_EVENT) and not cell.meaning.stream:
            cell.source = record_entry(self.recorder, cell.reading(Role.OUTPUT), self.observer.stack())

    def held(self, variables: Iterable[Any]) -> list[Reading]:
        cells = []
        for variable in variables:
            if self.is_tensor(value := private.value_of(variable)):
                cells.append(self._cell(variable))
                self._freshen(cells[-1], value)
        return list(map(look_at, cells))

    def read_quietly(self, name: str, variable: Any) -> Reading | None:
        reading, cell = super().read_quietly(name, variable), self._cells_by_id.get(id(variable))
        if reading and cell and (cell.digest == reading.digest or _holds_on_device(cell, variable)):
            return reading._replace(source=cell.source)
        return reading

    def state_of(self, generator: Any) -> int | None:
        value = private.value_of(generator.state)
        return digest_array(np.asarray(value)) if self.is_tensor(value) else None

    def initialised(self, variable: Any, site: Site, draw: Reading) -> None:
        self._wrote(variable, site, [draw])

    def _wrote(self, variable: Any, site: Site, inputs: list[Reading]) -> None:
        cell, value = self._cell(variable, named=False), private.value_of(variable)
        if self.is_tensor(value) and cell.changes_to(value) and self.recorder.options.level == "ops":
            cell.source = self.recorder.emit(
                site, [*inputs, Reading(cell.form.slot(Role.OUTPUT, "output"), cell.digest)]
            )

    def _assign(self, original: Callable[..., Any], variable: Any, value: Any) -> Any:
        result = original(variable, value)
        cell, held = self._cell(variable, named=False), private.value_of(variable)
        if held is cell.array() or self._in_step or private.is_stateless() or not self.recorder.active:
            return result
        with self.guard:
            if self.recorder.scope.phase:  # computed by a layer or an optimizer
                site = site_here(self.recorder, Kind.OP, "assign", self.observer.stack())
                inputs = self.look_inside([("value", held)], Role.INPUT)
                self._wrote(variable, site._replace(derived=cell.meaning.model is not None), inputs)
            elif self.is_tensor(held):
                self._freshen(cell, held)
        return result

    def watch_steps(self, model: Any, kind: str) -> None:
        """Wrap the model's step function of this kind, which is train, test or predict."""
        function = getattr(model, f"{kind}_function")
        if not (isinstance(function, Step) and function.back_end is self):
            step = Step(self, function, weakref.ref(model), kind)
            setattr(model, f"{kind}_function", step)
            self._watched.add(step)

    def detach(self) -> None:
        for step in self._watched:
            step.remove()

    def run_step(self, step: "Step", state: Sequence[Sequence[Any]], iterator: Iterator[Any]) -> Any:
        release_signals()
        batch, recorder = next(iterator), self.recorder
        before = None
        with self.guard, self._queue:
            before = self._before(step, state, batch)
        self._in_step = recorder.steps.held = True  # JAX's adapter sees the same call, and must not count it too
        try:
            results, new_state = step.function(state, iter([batch]))
        finally:
            self._in_step = recorder.steps.held = False
        with holding_signals(), self.guard, self._queue:  # the call has used up the old state
            updates = step.updates(batch)
            if before:
                self._after(step, *before, results, new_state, updated=bool(updates))
            self.guard.repeat(
                recorder.steps.update_finished if updates else recorder.steps.model_call_finished, updates or 1
            )
        return results, new_state

    def _before(self, step: "Step", state: Sequence[Sequence[Any]], batch: Any) -> tuple[Site, list[Reading]] | None:
        recorder, arrays = self.recorder, [array for group in state for array in group]
        self.observer.advise()
        recorder.training.begin()
        if not recorder.active:
            return None
        if len(arrays) != len(step.cells):
            step.cells = [self._cell(variable) for variable in step.variables()]
            step.usage = Usage(step.cells, [cell for cell in step.cells if step.may_write(cell)])
        if not recorder.options.inside:
            recorder.gaps.blind_spot(_OUTSIDE)
        site = step.site(self.observer.stack())
        self.observer.context.generators.poll(site.stack)
        for cell, array in zip(step.cells, arrays, strict=True):
            self._freshen(cell, array)
        data = self._read(batch, "input")
        site = site._replace(settings=(*site.settings, *step.autotuning()))
        data = self._record_batch(data, site)
        return site, self.calls.look_before(site, data, data, step.usage)

    def _record_batch(self, inputs: list[Reading], call: Site) -> list[Reading]:
        """Record a step's inputs as a batch that Keras loaded, and return them with that batch as their source."""
        batch = []
        for reading in inputs:
            name = reading.slot.name.replace("input", "batch")
            batch.append(reading._replace(slot=reading.slot._replace(name=name)))
        loaded = Site(Kind.BATCH, "Keras's data adapter", Phase.DATA, stack=call.stack)
        index = self.recorder.emit(loaded, batch, keep=Keep.ENTRY)
        return [reading._replace(source=index) for reading in inputs]

    def _after(
        self, step: "Step", site: Site, inputs: list[Reading], results: Any, state: Sequence[Any], *, updated: bool
    ) -> None:
        written = set(step.usage.written)
        for cell, array in zip(step.cells, (array for group in state for array in group), strict=True):
            if cell.meaning.stream and digest_array(np.asarray(array)) != cell.digest:
                inputs.append(self.calls.draw_from(cell, site))
            elif cell not in written:  # a call hands back even what it did not change
                cell.array = weakref.ref(array)
            cell.take(array)
        readings = self._read(results, "result")
        changed = [cell for cell in step.usage.written if not cell.meaning.stream]
        if not updated:  # an inference step moves the state of few layers, and must not pass for the others' writer
            before = {reading.slot.name: reading.digest for reading in inputs}
            changed = [cell for cell in changed if cell.meaning.holds is Holds.ATTRIBUTE or _moved(cell, before)]
        index = self.calls.record(site, inputs, readings, changed)
        self.calls.look_after(site, index, readings, step.usage, updated=updated)

    def _read(self, nest: Any, name: str) -> list[Reading]:
        readings = []
        for path, array in leaves(nest, name, lambda value: self.is_tensor(value) or is_numbers(value)):
            if found := _examine(self._queue, array):
                form, digest = found
                keep = partial(keep_from_device, self._queue, array) if form.digest else None
                readings.append(
                    Reading(form.slot(Role.OUTPUT, path), digest, NO_EVENT, partial(np.asarray, array), keep)
                )
                continue
            values = np.asarray(array)
            slot = Form(values.dtype.name, values.shape, _device_of(array)).slot(Role.OUTPUT, path)
            readings.append(Reading(slot, digest_array(values), array=partial(np.asarray, array)))
        return readings


def _moved(cell: Cell, before: dict[str, int]) -> bool:
    return int(before[cell.meaning.name]) != int(cell.digest)


def _work_in(model: Any) -> set[Tag]:
    """Whether any of Keras's own layers in a model convolves or multiplies matrices."""
    classes = {base for layer in private.layers_within(model) for base in type(layer).__mro__}
    names = {each.__name__ for each in classes if each.__module__.startswith("keras.")}
    tags = {Tag.CONVOLUTION for name in names if "Conv" in name}
    return tags | {Tag.MATMUL for name in names if name.endswith(("Dense", "Cell"))}


class Step:
    """Stands in for a model's train, test or predict function."""

    def __init__(self, back_end: OnJax, function: Callable[..., Any], model: "weakref.ref[Any]", kind: str) -> None:
        self.back_end = back_end
        self.function = function
        self.cells: list[ArrayCell] = []
        self.usage = Usage((), ())
        self._model = model
        self._kind = kind
        self._holds: set[Tag] | None = None

    def __call__(self, state: Any, iterator: Any) -> Any:
        if self.back_end.observer.listening() and self.back_end.listening():
            return self.back_end.run_step(self, state, iterator)
        if not self.back_end.observer.on_own_thread():
            self.back_end.observer.context.threads.works_with_a_model(Work.RUNS)
        return self.function(state, iterator)

    def remove(self) -> None:
        model, name = self._model(), f"{self._kind}_function"
        if getattr(model, name, None) is self:
            setattr(model, name, self.function)

    def variables(self) -> list[Any]:
        """The variables that the step is given, in the order of its state."""
        model: Any = self._model()
        of_optimizer = model.optimizer.variables if self._kind == "train" else []
        of_metrics = model.metrics_variables if self._kind != "predict" else []
        return [*model.trainable_variables, *model.non_trainable_variables, *of_optimizer, *of_metrics]

    def may_write(self, cell: Cell) -> bool:
        holds = cell.meaning.holds
        return holds is not Holds.HYPERPARAMETER and (self._kind == "train" or holds is not Holds.PARAMETER)

    def updates(self, batch: Any) -> int:
        model: Any = self._model()
        if self._kind != "train" or model.steps_per_execution == 1:
            return int(self._kind == "train")
        return len(batch) if private.is_list_of_batches(batch) else len(keras.tree.flatten(batch)[0])

    def autotuning(self) -> Settings:
        """The settings of XLA's autotuning that apply to this step.

        The step's program is not seen, so the model's layers tell what it holds.
        """
        if self._holds is None:
            on_gpu = any(cell.form.device.startswith("cuda") for cell in self.cells)
            self._holds = _work_in(self._model()) if on_gpu else set()
        return xla_flags.autotuning(self._holds, is_on=xla_flags.autotunes()) if self._holds else ()

    def site(self, stack: Any) -> Site:
        model: Any = self._model()
        training = self._kind == "train"
        settings = ((Fact.FUSED, bool(model.jit_compile)), (Fact.MODE, Mode.TRAIN if training else Mode.EVAL))
        op = f"{self._kind}_step"
        return Site(Kind.CALL, op, Phase.FORWARD, (), stack, "", self.usage.model, settings=settings, derived=True)

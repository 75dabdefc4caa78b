"""Eager ops, heard through TensorFlow's op callback after each has run."""

from collections.abc import Callable, Sequence
from typing import Any

from bisect_repro.adapters.tensorflow import catalog, private, settings
from bisect_repro.adapters.tensorflow.catalog import OpInfo, Use
from bisect_repro.adapters.tensorflow.datasets import Datasets
from bisect_repro.adapters.tensorflow.generators import Generators
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.tensors import IGNORED, RESOURCE, UNSEEN, Tensors, examine
from bisect_repro.adapters.tensorflow.updates import Updates
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.recording.compiled.variables import site_here
from bisect_repro.recording.core.recorder import Reading, scalar_reading
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Phase, Role, Site, Tag

_WORTH_ADVICE = frozenset({Tag.MATMUL, Tag.CONVOLUTION, Tag.REDUCTION, Tag.RACING})


class Ops:
    def __init__(
        self,
        observer: Observer,
        tensors: Tensors,
        variables: Variables,
        generators: Generators,
        datasets: Datasets,
        updates: Updates,
    ) -> None:
        self.link = NO_EVENT  # the forward op whose gradient is being computed
        self.on_taped_op: Callable[[Any, Site, int], None] = lambda *_: None
        self.on_write: Callable[[Sequence[VariableCell]], None] = lambda _: None
        self._observer = observer
        self._recorder = observer.recorder
        self._tensors = tensors
        self._variables = variables
        self._generators = generators
        self._datasets = datasets
        self._updates = updates

    def callback(
        self, op: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None and self._observer.listening():
            with self._observer.guard:
                self._hear(catalog.info(op), inputs, attributes or (), outputs or ())

    def _hear(self, op: OpInfo, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any]) -> None:
        if op.use is Use.PLUMBING:
            if op.name == "IteratorGetNextAsOptional":
                self._datasets.pass_on(inputs[0], outputs[0])
            elif op.name == "VarHandleOp":
                cell = self._variables.add(outputs[0], private.type_of(_attribute(attributes, "dtype")))
                cell.awaits_first_value = True
            return
        active, cells = self._recorder.active, self._cells(inputs) if op.use is Use.WRITES else []
        if op.use is Use.BATCH:
            if active:
                self._datasets.record_batch(inputs[0], outputs)
        elif cells and (op.name.startswith("Rng") or cells[0].meaning.stream):
            self._move_generator(op, cells[0], outputs)
        elif op.seeded:
            self._draw(op, inputs, attributes, outputs)
        elif active and self._observer.tracks_ops:
            self.record(op, inputs, attributes, outputs, cells)
        else:
            for cell in cells:
                cell.forget()
        if cells:
            self.on_write(cells)
            self._updates.wrote(cells)

    def _cells(self, inputs: Sequence[Any]) -> list[VariableCell]:
        handles = (given for given in inputs if private.type_number(given) == RESOURCE)
        return list(filter(None, map(self._variables.of_handle, handles)))

    def _draw(self, op: OpInfo, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any]) -> None:
        seeds = _attribute(attributes, "seed") or 0, _attribute(attributes, "seed2") or 0
        states = self._generators.states_of([seeds], op.name)
        if not self._recorder.active:
            return
        site = site_here(self._recorder, Kind.DRAW, op.name, self._observer.stack())
        if self._observer.tracks_ops:
            stream, state = states.pop()
            drawn = self._generators.record_draws(states, site)
            events = self._observer.context.generator_events
            drawn.append(events.state_reading(stream, state))
            events.link(stream, self.record(op, inputs, attributes, outputs, [], drawn))
        else:
            self._generators.record_draws(states, site)

    def _move_generator(self, op: OpInfo, cell: VariableCell, outputs: Sequence[Any]) -> None:
        stream = self._generators.stream_of(cell)
        cell.stale = True
        if not op.name.startswith("Rng"):
            self._generators.restored(stream)
        elif outputs and self._recorder.active:  # it returns the state that it found
            form, digest, _ = examine(outputs[0])
            site = site_here(self._recorder, Kind.DRAW, op.name, self._observer.stack())
            self._tensors.remember(
                outputs[0], form, digest, self._observer.calls.draw(stream, digest, site).source, False
            )

    def record(
        self,
        op: OpInfo,
        inputs: Sequence[Any],
        attributes: Any,
        outputs: Sequence[Any],
        written: Sequence[VariableCell],
        further: Sequence[Reading] = (),
    ) -> int:
        if op.use is Use.READS:
            self._alias(inputs[0], outputs[0])
            return NO_EVENT
        readings, derived = self._inputs(op, inputs, written)
        readings += further
        results = [
            self._tensors.result(f"output.{n}" if n else "output", tensor, ignored=n >= (op.results or n + 1))
            for n, tensor in enumerate(outputs)
        ]
        if op.use is Use.WRITES:
            results = []
        readings += [reading for reading, _ in results]
        self._variables.refresh(written)
        for n, cell in enumerate(written):
            readings.append(Reading(cell.form.slot(Role.OUTPUT, f"variable.{n}" if n else "variable"), cell.digest))
        site = self._site(op, inputs, attributes, readings, derived)
        index = self._recorder.emit(site, readings, self.link)
        for _, known in results:
            known.source, known.derived = index, derived
        for cell in written:
            cell.source, cell.derived = index, derived or cell.meaning.model is not None
        self._variables.publish(written)
        if private.tape_is_open():
            self.on_taped_op(attributes, site, index)
        return index

    def _alias(self, handle: Any, value: Any) -> None:
        """Reading a variable is no work. A learning rate is left unknown, so that it shows as a plain argument."""
        cell = self._variables.of_handle(handle)
        if cell and cell.meaning.holds is not Holds.HYPERPARAMETER:
            self._variables.freshen([cell])
            self._tensors.remember(value, cell.form, cell.digest, cell.source, cell.derived)

    def _inputs(self, op: OpInfo, inputs: Sequence[Any], written: Sequence[VariableCell]) -> tuple[list[Reading], bool]:
        readings, derived, tensors = [], False, self._tensors
        for position, tensor in enumerate(inputs):
            name = op.inputs[position] if op.inputs else f"input.{position}"
            known = tensors.known.get(id(tensor))
            if known is None and private.type_number(tensor) == RESOURCE:
                cell = self._variables.of_handle(tensor)
                readings.append(self._variable_input(op, name, cell, cell in written))
                derived |= cell is not None and cell.derived and op.name != "AssignVariableOp"
            elif known is None and (number := private.plain_number(tensor)) is not None:
                readings.append(scalar_reading(name, number))
            else:
                known = known or tensors.meet(tensor)
                readings.append(Reading(known.form.slot(Role.INPUT, name), known.digest, known.source))
                derived |= known.derived
        return readings, derived

    def _variable_input(self, op: OpInfo, name: str, cell: VariableCell | None, written: bool) -> Reading:
        """The reading of a variable that an op was given.

        The op has run, so a variable that it wrote is known only as we last saw it.
        """
        if cell is None or op.name == "AssignVariableOp":
            return Reading(IGNORED.slot(Role.INPUT, name), 0)
        if not written:
            self._variables.freshen([cell])
        elif cell.stale:
            return Reading(UNSEEN.slot(Role.INPUT, name), 0)
        return Reading(cell.form.slot(Role.INPUT, name), cell.digest, cell.source)

    def _site(self, op: OpInfo, inputs: Sequence[Any], attributes: Any, readings: list[Reading], derived: bool) -> Site:
        scope, tags = self._recorder.scope, op.tags | self._observer.tags
        on_gpu = bool(readings) and readings[-1].slot.device.startswith("cuda")
        if readings and catalog.races(op.name, on_gpu, inputs):
            tags |= {Tag.RACING}
        in_force = scope.settings + settings.kernel_settings()
        if on_gpu:
            in_force += self._observer.on_gpu(tags)
        if derived or op.use is Use.WRITES or not tags.isdisjoint(_WORTH_ADVICE):
            self._observer.advise()
        return Site(
            Kind.OP,
            op.name,
            scope.phase or self._phase_outside_models(),
            (),
            self._observer.stack(),
            scope.module,
            scope.model,
            "",
            catalog.arguments_of(op, attributes) if op.arguments else (),
            in_force,
            tags,
            derived,
        )

    def _phase_outside_models(self) -> Phase:
        if private.tape_is_open():
            return Phase.FORWARD
        return Phase.OPTIMIZER if self._updates.due else self._recorder.training.idle_phase


def _attribute(attributes: Sequence[Any], name: str) -> Any:
    return dict(zip(attributes[::2], attributes[1::2], strict=True)).get(name)

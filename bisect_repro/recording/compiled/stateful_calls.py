"""Recording a compiled call that reads and writes variables, from outside: what went in, and what came out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from bisect_repro.recording.chance.draws import Stream
from bisect_repro.recording.compiled.variables import Cell, Optimizer
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading, scalar_reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import (
    LOGGED_LOSS,
    NO_EVENT,
    Holds,
    Kind,
    Look,
    Note,
    Phase,
    Role,
    Site,
    Slot,
    Stack,
    Tag,
)

_RANDOM = frozenset({Tag.RANDOM})


class Usage:
    """The variables of one call, sorted once by what they are."""

    def __init__(self, used: Sequence[Cell], written: Sequence[Cell]) -> None:
        self.used = used
        self.written = written
        self.models: dict[str, list[Cell]] = defaultdict(list)
        self.optimizers: dict[Optimizer, list[Cell]] = defaultdict(list)
        for cell in used:
            if cell.meaning.optimizer:
                self.optimizers[cell.meaning.optimizer].append(cell)
            elif cell.meaning.model and not cell.meaning.stream:
                self.models[cell.meaning.model].append(cell)
        self.hyperparameters = [cell for cell in used if cell.meaning.holds is Holds.HYPERPARAMETER]
        self.inputs = [cell for cell in used if not cell.meaning.stream and cell not in self.hyperparameters]
        self.generators = [cell for cell in written if cell.meaning.stream]
        self.counters = [cell for cell in written if cell.meaning.counts_updates]
        self.weights = [cell for cell in written if cell.meaning.model and not cell.meaning.stream]
        self.model = next(iter(self.models), None)

    def updates_counted(self) -> int:
        return sum(int(cell.number) for cell in self.counters)


class StatefulCalls:
    """Every cell that it is given must be fresh."""

    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._generator_events = context.generator_events
        self._sketched: set[str] = set()

    def look_before(
        self, site: Site, data: Sequence[Reading], arguments: Sequence[Reading], usage: Usage
    ) -> list[Reading]:
        """Record the models, the batch and the optimizers that a call is about to use.

        Returns the call's inputs, except for its generators. `data` are the arguments that feed the model.
        """
        for model, cells in usage.models.items():
            self.look_at_model(model, [cell.reading(Role.OUTPUT) for cell in cells], site.stack)
        # A lone number is more often a step count or a time for a log than data.
        batch = [given for given in data if given.slot.shape and not given.slot.note]
        if usage.models and batch:
            entering = Site(Kind.INPUT, "model input", Phase.FORWARD, stack=site.stack, module="", model=usage.model)
            self._recorder.emit(entering, batch, keep=Keep.BATCH)
        for optimizer, cells in usage.optimizers.items():
            self.look_at_optimizer(optimizer, [look_at(cell) for cell in cells], site.stack, usage.model)
        return [
            *(given._replace(slot=given.slot._replace(role=Role.INPUT)) for given in arguments),
            *(cell.reading(Role.INPUT) for cell in usage.inputs),
            *map(look_at, usage.hyperparameters),
        ]

    def look_at_model(self, model: str, readings: Sequence[Reading], stack: Stack) -> None:
        if readings:
            keep = Keep.NOTHING if model in self._sketched else Keep.SKETCH
            self._sketched.add(model)
            self._recorder.emit(
                Site(Kind.STATE, Look.MODEL, Phase.FORWARD, (), stack, None, model), readings, keep=keep
            )

    def look_at_optimizer(self, optimizer: Optimizer, held: Sequence[Reading], stack: Stack, model: str | None) -> None:
        site = Site(Kind.STATE, Look.OPTIMIZER, Phase.OPTIMIZER, (), stack, None, model)
        self._recorder.emit(site._replace(arguments=optimizer.hyperparameters()), held)

    def look_at_update(self, weights: Sequence[Reading], stack: Stack, model: str | None) -> None:
        if weights:
            self._recorder.emit(Site(Kind.STATE, Look.UPDATE, Phase.OPTIMIZER, (), stack, None, model), weights)

    def draw(self, stream: Stream, state: int, site: Site, name: str = "seed") -> Reading:
        """Record a call's draw from a generator, and return the operand that leads back to it.

        An event can name only one generator, so each draw has an event of its own.
        """
        used = Slot(Role.OUTPUT, "state", "uint64")
        readings = [self._generator_events.state_reading(stream, state), Reading(used, state)]
        site = site._replace(kind=Kind.DRAW, tags=_RANDOM, settings=(), derived=False)
        event = self._recorder.emit(site, readings)
        self._generator_events.link(stream, event)
        return Reading(used._replace(role=Role.INPUT, name=name), state, event)

    def draw_from(self, cell: Cell, site: Site) -> Reading:
        meaning = cell.meaning
        assert meaning.stream is not None
        site = site._replace(op=meaning.drawn_by, module=meaning.module, model=meaning.model)
        reading = self.draw(meaning.stream, cell.digest, site, meaning.name)
        cell.source = reading.source
        return reading

    def record(self, site: Site, inputs: Sequence[Reading], results: Sequence[Reading], written: Iterable[Cell]) -> int:
        outputs = list(results)
        for cell in (written := list(written)):
            cell.source = NO_EVENT
            outputs.append(cell.reading(Role.OUTPUT))
        index = self._recorder.emit(site, [*inputs, *outputs])
        for cell in written:
            cell.source = index
            cell.derived |= site.derived
        return index

    def look_after(self, site: Site, index: int, results: Sequence[Reading], usage: Usage, *, updated: bool) -> None:
        readable = [result._replace(source=index) for result in results if result.slot.note is Note.NONE]
        look = site._replace(tags=frozenset())
        if updated:
            if loss := _loss_among(readable):
                self._recorder.emit(look._replace(kind=Kind.LOSS, op="loss"), loss, keep=Keep.VALUES)
            self.look_at_update([cell.reading(Role.OUTPUT) for cell in usage.weights], site.stack, usage.model)
        elif usage.model and (predictions := [result for result in readable if result.slot.shape]):
            self._recorder.emit(look._replace(kind=Kind.LAYER, op=usage.model), predictions, keep=Keep.VALUES)


def look_at(cell: Cell) -> Reading:
    if cell.meaning.holds is Holds.HYPERPARAMETER:
        return hyperparameter_reading(cell.meaning.name, cell.number)
    return cell.reading(Role.OUTPUT)


def hyperparameter_reading(name: str, value: float) -> Reading:
    """Held as float32, 0.001 would be shown as 0.0010000000475. Its shortest spelling is as exact."""
    single = np.float32(value)
    return scalar_reading(name, float(str(single)) if float(single) == value else value, Holds.HYPERPARAMETER)


def _loss_among(results: Sequence[Reading]) -> list[Reading]:
    numbers = [result for result in results if not result.slot.shape and "float" in result.slot.dtype]
    named = [number for number in numbers if number.slot.name == LOGGED_LOSS]
    return named or (numbers if len(results) == 1 else [])

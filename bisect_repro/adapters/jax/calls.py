"""A compiled call, seen from outside: its inputs and results by path, and the looks that its program allows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from bisect_repro.adapters.jax import settings
from bisect_repro.adapters.jax.arrays import examine, is_array, storage_of
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.adapters.jax.ops import Ops, autotuning, racing_tags
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.programs import Program
from bisect_repro.adapters.jax.roles import STATE, Port
from bisect_repro.adapters.jax.shadow import Held, run_shadow
from bisect_repro.adapters.jax.training import Named, Training
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.hooking.held_signals import hold_signals, release_signals, stop_holding
from bisect_repro.trace.events import Holds, Kind, Look, Phase, Tag
from bisect_repro.trace.facts import Fact


class Calls:
    def __init__(self, observer: Observer, training: Training, ops: Ops) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._training = training
        self._ops = ops
        self._outlined: set[str] = set()

    def run(self, program: Program, leaves: Sequence[Any], place: Place, call: Callable[[], Any]) -> Any:
        observer, roles, inputs = self._observer, program.roles, None
        given = [*program.hoisted, *leaves, *program.constants]
        release_signals()
        if place.by_keras:
            with observer.guard:
                if self._recorder.active and roles.differentiates:
                    self._shadow(program, [self._input(program, port, given, place) for port in roles.inputs], place)
            return observer.unheard(call)
        if roles.runs_model:
            place = place._replace(phase=place.phase or (Phase.FORWARD if roles.has_forward else Phase.OPTIMIZER))
        with observer.guard:
            if roles.runs_model:
                self._recorder.training.begin()
            if self._recorder.active:
                inputs = self._look_before(program, given, place)  # the call may use up its donated inputs
        result = self._call_holding_signals(program, leaves, call)
        results, state = jax.tree.leaves(result), None
        with observer.guard:
            if inputs is not None:
                state = self._look_after(program, inputs, given, results, place)
        self._count_step(program, given, results, place, state)
        return result

    def _call_holding_signals(self, program: Program, leaves: Sequence[Any], call: Callable[[], Any]) -> Any:
        """Make the call, and hold signals if it uses up its inputs. `Dispatch` ends the hold, as it returns."""
        if program.donates:
            hold_signals()
        result = self._observer.unheard(call)
        if program.donates is None:
            # The first call compiles, which must stay open to a Ctrl-C, so it is held only from here.
            hold_signals()
            program.donates = any(is_array(leaf) and storage_of(leaf).is_deleted() for leaf in leaves)
            if not program.donates:
                stop_holding()
        return result

    def _look_before(self, program: Program, given: Sequence[Any], place: Place) -> list[Value]:
        roles, training = program.roles, self._training
        self._observer.context.generators.poll(place.stack)
        with self._observer.queue:
            inputs = [self._input(program, port, given, place) for port in roles.inputs]
        self._ops.note_crossings(inputs, place)
        if roles.runs_model:
            training.look_at_model([value for value in inputs if value.holds in STATE], place, program.digest)
            feeding = [value for port, value in zip(roles.inputs, inputs, strict=True) if _is_batch(port)]
            batch = [value for value in feeding if not value.seen.is_key]
            training.look(Kind.INPUT, program.name, batch, place._replace(phase=Phase.DATA), Keep.BATCH)
        self._shadow(program, inputs, place)
        return inputs

    def _shadow(self, program: Program, inputs: list[Value], place: Place) -> None:
        if self._recorder.options.inside and self._observer.tracks_layers:
            ports = zip(program.roles.inputs, inputs, strict=True)
            held = {port.position: Held(value.array, value.seen) for port, value in ports}
            run_shadow(self._observer, program, held, place)

    def _input(self, program: Program, port: Port, given: Sequence[Any], place: Place) -> Value:
        value = given[port.position]
        seen = self._observer.known(value) or program.seen_constants.get(port.position)
        if seen is None:
            at = place._replace(phase=None)
            seen = self._observer.see(value, at, Keep.NOTHING if _is_batch(port) else Keep.ENTRY)
            if port.position >= len(given) - len(program.constants):
                program.seen_constants[port.position] = seen
        return Value(port.name, seen, value, port.holds)

    def _look_after(
        self, program: Program, inputs: list[Value], given: Sequence[Any], results: Sequence[Any], place: Place
    ) -> list[Value]:
        """Returns the model's new state."""
        observer, roles = self._observer, program.roles
        with observer.queue as queue:
            outputs = [
                Value(port.name, examine(results[port.position], queue), results[port.position], port.holds)
                for port in roles.results
            ]
        derived = roles.runs_model or any(value.seen.derived for value in inputs)
        tags = racing_tags(outputs) if program.races_on_gpus else frozenset()
        if program.draws and not derived:
            tags |= {Tag.RANDOM, Tag.LEAVES}
        shapes = (value.seen.spec.shape for value in outputs)
        trains = roles.updates or roles.differentiates
        if derived and not trains and self._recorder.weight_shapes.cover_a_model(shapes):
            tags |= {Tag.ON_WEIGHTS}
        site = observer.site(Kind.CALL, program.name, place)._replace(
            arguments=program.static,
            settings=(*settings.in_force(), (Fact.PROGRAM, program.digest), *autotuning(program.holds, outputs)),
            model=program.model or place.model,
            tags=tags,
            derived=derived,
        )
        self._outline(program)
        unseen = [Value("Python code", examine(None), None)] if program.calls_back else []
        event = observer.emit(site, [*inputs, *unseen], outputs)
        observer.written(outputs, event, derived, place if place.scopes else None)
        for port, value in zip(roles.results, outputs, strict=True):
            value.seen.is_gradient = port.holds is Holds.GRADIENT
            if roles.runs_model and not (port.of_model or port.holds in STATE):
                value.seen.derived = False
        for result, argument in roles.passed_through.items():
            if is_array(results[result]) and (seen := observer.known(given[argument])):
                observer.remember(results[result], seen)
        if roles.runs_model:
            self._look_at_results(program, outputs, place)
        return [value for value in outputs if value.holds in (Holds.PARAMETER, Holds.BUFFER)]

    def _outline(self, program: Program) -> None:
        if program.digest not in self._outlined:
            self._outlined.add(program.digest)
            self._recorder.note(program.outline())
            if program.calls_back:
                self._recorder.gaps.blind_spot(
                    "A jitted call calls back into Python, and what that returned was not observed."
                )
            if not self._recorder.options.inside:
                self._recorder.gaps.blind_spot("Of each jitted call, only the inputs and results were observed.")

    def _look_at_results(self, program: Program, outputs: list[Value], place: Place) -> None:
        roles, look = program.roles, self._training.look
        others, losses, gradients = [], [], []
        trains = roles.updates or roles.differentiates  # else new state, such as an average of weights, is its output
        for port, value in zip(roles.results, outputs, strict=True):
            if port is roles.loss:
                losses.append(value._replace(name="loss"))
            elif port.holds is Holds.GRADIENT:
                gradients.append(value)
            elif port.of_model and (not port.holds or (port.holds is Holds.BUFFER and not trains)):
                others.append(value._replace(name=f"output{port.name.removeprefix('result')}"))
        if not self._training.differentiating:  # there, most results are only saved for the backward pass
            look(Kind.LAYER, program.name, others, place, Keep.VALUES)
        look(Kind.LOSS, "loss", losses, place, Keep.VALUES)
        look(Kind.STATE, Look.GRADIENTS, gradients, place._replace(phase=Phase.BACKWARD), Keep.VALUES)

    def _count_step(
        self, program: Program, given: Sequence[Any], results: Sequence[Any], place: Place, state: list[Value] | None
    ) -> None:
        roles = program.roles
        if roles.updates:
            self._training.updated(_parameters(roles.results, results), place, state)
        elif roles.runs_model and roles.differentiates:
            self._training.gradients_computed(_parameters(roles.inputs, given))
        elif roles.runs_model and not place.scopes:
            self._training.model_called()


def _is_batch(port: Port) -> bool:
    return port.of_model and not port.holds and not port.is_constant


def _parameters(ports: Sequence[Port], values: Sequence[Any]) -> Named:
    return [(port.name, values[port.position]) for port in ports if port.holds is Holds.PARAMETER]

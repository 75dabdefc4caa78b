"""Steps in wherever JAX executes something, and sends it to be recorded as an op or as a compiled call."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import jax

from bisect_repro.adapters.jax import catalog, flax_models, private
from bisect_repro.adapters.jax.calls import Calls
from bisect_repro.adapters.jax.observer import Observer, Value
from bisect_repro.adapters.jax.ops import Ops, operand_name, results_of
from bisect_repro.adapters.jax.places import Place
from bisect_repro.adapters.jax.programs import Program
from bisect_repro.adapters.jax.training import Training
from bisect_repro.recording.hooking.guard import Guard
from bisect_repro.recording.hooking.held_signals import stop_holding
from bisect_repro.recording.hooking.switchboard import builds_a_model
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import Kind, Phase, Settings

Call = Callable[[], Any]

_UPDATING = ("add", "sub", "subtract")
_MAX_PROGRAMS = 64  # for one function


class Dispatch:
    def __init__(self, observer: Observer, training: Training, ops: Ops) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._training = training
        self._ops = ops
        self._calls = Calls(observer, training, ops)
        self._programs: WeakKeyDictionary[Any, dict[Hashable, Program]] = WeakKeyDictionary()
        self._stages: WeakKeyDictionary[Any, private.Traced] = observer.context.shared.get(Dispatch, WeakKeyDictionary)

    def install(self) -> None:
        """Replacing `jax.jit` would miss the functions made before the capture, and all of JAX's own."""
        observer = self._observer
        observer.intercept(private.Jitted, "__call__", partial(self._execute, self._jitted), wakes=self._work_of_call)
        private.set_vectorcall(private.Jitted, False)
        observer.intercept(*private.TRANSFORMED_JIT, partial(self._execute, self._transformed))
        observer.intercept(*private.COMPILED_CALL, partial(self._execute, self._precompiled), wakes=builds_a_model)
        observer.intercept(*private.LOWERING, partial(self._next_stage, private.traced_of))
        observer.intercept(*private.COMPILING, partial(self._next_stage, self._stages.get))

    def _execute(self, prepare: Callable[..., Call], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if not (private.executes() and observer.listening()):
            return original(*args, **kwargs)
        recorded, call = None, partial(original, *args, **kwargs)
        try:
            with observer.guard:
                frame = sys._getframe(1).f_back
                place = observer.place(frame)
                if self._recorder.options.inside or not place.by_keras:
                    recorded = prepare(call, place, frame, args, kwargs)
            return recorded() if recorded else observer.unheard(call)
        except BaseException:
            observer.guard.reset()
            raise
        finally:
            stop_holding()

    def _work_of_call(self, function: Any, *arguments: Any) -> Work | None:
        """Another thread may slice weights to log or save them. A function of the user's on them is a model."""
        source = private.source_of(function)
        if not source or catalog.is_part_of_jax(source) or private.is_one_primitive(function):
            return None
        return Work.RUNS if any(map(self._training.is_made_from_weights, jax.tree.leaves(arguments))) else Work.BUILDS

    def _next_stage(
        self, find: Callable[[Any], private.Traced | None], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """An executable made ahead of time no longer knows its jaxpr."""
        result = original(*args, **kwargs)
        with Guard(self._recorder):  # not the observer's, whose depth belongs to the recorded thread
            if traced := find(args[0]):
                self._stages[result] = traced
        return result

    def _jitted(self, call: Call, place: Place, frame: FrameType, given: Any, kwargs: dict[str, Any]) -> Call:
        function, args = given[0], given[1:]
        source = private.source_of(function)
        if source is None:
            return self._opaque(call, place, (args, kwargs))
        try:
            signature, leaves = private.signature(function, args, kwargs)
        except (TypeError, ValueError, OverflowError):  # the real call says the same, in the user's own terms
            return self._opaque(call, place, (args, kwargs))
        name = source.partition(" at ")[0]
        if private.is_one_primitive(function):
            op, name = None if name in catalog.CONTROL_FLOW else catalog.primitive_name(name), f"lax.{name}"
        else:
            op = catalog.function_name(name, source) if catalog.is_part_of_jax(source) else None
        if op:
            return partial(self.op, op, call, place, leaves, _static(function, args, kwargs))
        key = signature, place.phase, place.scopes
        program = self._programs.setdefault(function, {}).get(key)
        if program is None:
            try:
                traced = private.trace(function, args, kwargs)
            except Exception as error:  # the user's own, and making the real call would run their Python again
                return partial(_raise, error)
            objects = flax_models.objects_given(frame, (args, kwargs))
            known = self._training.known(leaves) | flax_models.known_arguments(objects, leaves)
            static = _static(function, args, kwargs) + flax_models.modes(objects)
            if mapped := private.pmapped_call(frame):
                name, paths, fixed = mapped
                traced, static = traced._replace(argument_paths=paths), catalog.arguments_of(fixed)
            program = Program(name, traced, place, self._observer.stacks, known, static)
            self._keep(function, key, program)
            if program.roles.updates or program.roles.differentiates:
                self._training.on_trained_objects(objects)
        return partial(self._calls.run, program, leaves, place, call)

    def _opaque(self, call: Call, place: Place, arguments: Any) -> Call:
        return partial(self.op, "a compiled function", call, place, jax.tree.leaves(arguments), (), Kind.CALL)

    def _transformed(self, call: Call, place: Place, _: FrameType, leaves: Any, params: dict[str, Any]) -> Call:
        jaxpr, name = params["jaxpr"], params["name"]
        source = private.source_of_jaxpr(jaxpr)
        if catalog.is_part_of_jax(source):
            return partial(self.op, catalog.function_name(name, source), call, place, leaves)
        return self._from_trace(jaxpr, name, private.Traced(jaxpr), call, place, leaves)

    def _precompiled(self, call: Call, place: Place, _: FrameType, given: Any, kwargs: dict[str, Any]) -> Call:
        traced, arguments = self._stages.get(given[0]), (given[1:], kwargs)
        if traced is None:
            return self._opaque(call, place, arguments)
        name = private.source_of_jaxpr(traced.jaxpr).partition(" at ")[0]
        return self._from_trace(given[0], name, traced, call, place, jax.tree.leaves(arguments))

    def _from_trace(
        self, owner: Any, name: str, traced: private.Traced, call: Call, place: Place, leaves: Sequence[Any]
    ) -> Call:
        key = place.phase, place.scopes
        program = self._programs.setdefault(owner, {}).get(key)
        if program is None:
            program = Program(name, traced, place, self._observer.stacks, self._training.known(leaves))
            self._keep(owner, key, program)
        return partial(self._calls.run, program, leaves, place, call)

    def _keep(self, owner: Any, key: Hashable, program: Program) -> None:
        programs = self._programs[owner]
        if len(programs) >= _MAX_PROGRAMS:
            del programs[next(iter(programs))]
        programs[key] = program

    def op(
        self,
        op: str,
        call: Call,
        place: Place,
        leaves: Sequence[Any],
        arguments: Settings = (),
        kind: Kind = Kind.OP,
        name_of: Callable[[int], str] = operand_name,
    ) -> Any:
        if place.by_keras:
            return self._observer.unheard(call)
        observer, training, inputs = self._observer, self._training, None
        updating = bool(leaves) and training.awaits_update(leaves[0]) and catalog.short(op) in _UPDATING
        updating = updating and place.phase in (None, Phase.OPTIMIZER)
        if place.phase is Phase.OPTIMIZER:
            training.optimizer_found()
        if updating:
            place = place._replace(phase=Phase.OPTIMIZER)
        with observer.guard:
            on_weights = training.works_on_weights(leaves, place)
            if self._recorder.active and (observer.tracks_layers or on_weights or kind is Kind.CALL):
                inputs = [Value(name_of(number), observer.see(leaf, place), leaf) for number, leaf in enumerate(leaves)]
                self._ops.note_crossings(inputs, place)
        result = self._observer.unheard(call)
        with observer.guard:
            if inputs is not None:
                outputs = results_of(observer, jax.tree.leaves(result))
                event, derived = self._ops.record(op, place, inputs, outputs, arguments, kind, on_weights=on_weights)
                observer.written(outputs, event, derived, place)
        if updating:
            training.parameter_adjusted(leaves[0], jax.tree.leaves(result)[0], place)
        return result


def _raise(error: Exception) -> NoReturn:
    raise error


def _static(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Settings:
    return catalog.arguments_of(private.static_arguments(function, args, kwargs))

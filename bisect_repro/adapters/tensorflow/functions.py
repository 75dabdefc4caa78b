"""Calls of `tf.function`, each recorded from outside as one event with the variables that it read and wrote."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import private, settings, tracing
from bisect_repro.adapters.tensorflow.generators import Generators
from bisect_repro.adapters.tensorflow.graphs import Survey
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.program import Program
from bisect_repro.adapters.tensorflow.shadow import Shadow
from bisect_repro.adapters.tensorflow.tensors import RESOURCE, UNSEEN, Tensors
from bisect_repro.adapters.tensorflow.updates import Updates
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.recording.compiled.stateful_calls import Usage
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import Holds, Kind, Phase, Role, Settings, Site, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import InnerOp

_OUTSIDE = "Inside tf.function only each call's inputs, variables and outputs were observed. --inside shows its ops."
_SHADOW = (
    "The ops and layers inside tf.function come from running its graph a second time, op by op. That leaves the run "
    "alone, but can round differently from the real call, and its stateful random ops draw other numbers."
)
_BATCHES = (
    "A tf.function takes batches from an iterator itself, as with steps_per_execution, so they were not observed."
)
_PYTHON = "A tf.function calls back into Python, and what that code reads and returns was not observed."
_KERAS_STEPS = ("one_step_on_data", "multi_step_on_iterator")
_KERAS_PREDICTIONS = ("one_step_on_data_distributed", "multi_step_on_data")


@dataclass
class Function:
    """What is kept of one traced function from call to call."""

    survey: Survey
    name: str
    settings: Settings
    on_gpu: bool
    by_xla: bool  # it, or a function that it calls, is compiled
    handles: tuple[int, ...] | None = None
    used: Sequence[VariableCell] = ()
    written: Sequence[VariableCell] = ()
    usage: Usage | None = None
    program: Program | None = None


@dataclass
class Running:
    function: Function
    usage: Usage
    counted: int  # what the optimizers' counters said before the call
    site: Site | None = None  # None outside the recorded steps
    inputs: Sequence[Reading] = ()


def _is_on_gpu(tensor: Any) -> bool:
    return settings.device_name(tensor.device).startswith("cuda")


class Functions:
    def __init__(
        self,
        observer: Observer,
        tensors: Tensors,
        variables: Variables,
        generators: Generators,
        updates: Updates,
        shadow: Shadow,
    ) -> None:
        self.on_write: Callable[[Sequence[VariableCell]], None] = lambda _: None
        self._observer = observer
        self._recorder = observer.recorder
        self._tensors = tensors
        self._variables = variables
        self._generators = generators
        self._updates = updates
        self._shadow = shadow
        self._functions: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        self._observer.wrap(*private.FUNCTION_CALL, self._call, self._missed, wakes=self._work_of_call)

    def _work_of_call(self, _: Any, *arguments: Any) -> Work | None:
        cells = [self._variables.cells.get(id(given)) for given in arguments]
        if not (tf.executing_eagerly() and any(cells)):
            return None
        return Work.RUNS if any(cell and cell.meaning.model for cell in cells) else Work.BUILDS

    def _missed(self) -> None:
        if not self._observer.on_own_thread() and private.tracing_graph() is None:
            self._observer.context.threads.passed_by()

    def _call(self, original: Callable[..., Any], atomic: Any, *arguments: Any) -> Any:
        if not tf.executing_eagerly() or not all(isinstance(given, private.EagerTensor) for given in arguments):
            return original(atomic, *arguments)
        running = None
        with self._observer.guard:
            running = self._before(atomic, arguments)
        if running is None:
            return original(atomic, *arguments)
        try:
            outputs = self._observer.unheard(original, atomic, *arguments)
        except BaseException:
            for cell in running.function.written:
                cell.forget()
            raise
        with self._observer.guard, self._observer.queue:
            self._after(running, outputs or ())
        return outputs

    def _function_of(self, atomic: Any, arguments: Sequence[Any]) -> Function:
        function = self._functions.get(atomic)
        if function is None:
            graph, on_gpu = atomic.graph, any(map(_is_on_gpu, arguments))
            survey = Survey(graph, self._recorder.stacks, on_gpu)
            mode = tracing.notes_of(graph).mode
            in_force = (
                (Fact.FUSED, private.is_compiled_by_xla(atomic)),
                *survey.settings,
                *(((Fact.MODE, mode),) if mode else ()),
            )
            by_xla = private.is_compiled_by_xla(atomic) or survey.calls_xla
            function = self._functions[atomic] = Function(survey, graph.name, in_force, on_gpu, by_xla)
            self._declare(survey)
        handles = tuple(id(given) for given in arguments if private.type_number(given) == RESOURCE)
        if handles != function.handles or any(cell.handle() is None for cell in function.used):
            function.handles = handles
            self._find_variables(function, arguments)
        return function

    def _declare(self, survey: Survey) -> None:
        recorder = self._recorder
        for applies, text in ((survey.takes_batches, _BATCHES), (survey.calls_python, _PYTHON)):
            if applies:
                recorder.gaps.blind_spot(text)
        recorder.gaps.blind_spot(_SHADOW if self._looks_inside else _OUTSIDE)
        if survey.race:
            recorder.note(InnerOp(*survey.race))

    @property
    def _looks_inside(self) -> bool:
        return self._recorder.options.inside and self._recorder.options.level != "steps"

    def _find_variables(self, function: Function, arguments: Sequence[Any]) -> None:
        survey = function.survey
        used: dict[VariableCell, bool] = {}  # with whether each is written
        for position, given in enumerate(arguments):
            if private.type_number(given) == RESOURCE and (cell := self._variables.of_handle(given)):
                used[cell] = used.get(cell, False) or position not in survey.read_only
        function.used, function.written = list(used), [cell for cell, written in used.items() if written]
        self._variables.refresh([cell for cell in used if cell.stale])
        # A variable made inside a function gets its value from a call of its own, before it has a place in a model.
        for cell in used:
            if not cell.form.note:
                self._variables.name(cell, trained=survey.has_gradient)
        function.usage = Usage(function.used, function.written)
        if any(cell.form.note for cell in used):
            function.handles = None

    def _before(self, atomic: Any, arguments: Sequence[Any]) -> Running:
        """Record what a call is about to use: its arguments, its variables and the states of its generators."""
        function = self._function_of(atomic, arguments)
        recorder, calls = self._recorder, self._observer.calls
        survey, usage = function.survey, function.usage
        assert usage is not None
        self._observer.advise()
        if usage.models:
            recorder.training.begin()
        kernels = self._generators.states_of(survey.seeds, id(atomic)) if survey.seeds else []
        if not recorder.active:
            self._variables.refresh([cell for cell in function.written if cell.meaning.counts_updates and cell.stale])
            return Running(function, usage, usage.updates_counted())
        site = self._site(function, usage)
        self._observer.context.generators.poll(site.stack)
        self._variables.freshen(function.used)
        with self._observer.queue:
            given = self._read_arguments(arguments, survey.arguments)
            batch = [reading for reading in given if reading.slot.name.startswith("input")]
            inputs = calls.look_before(site, batch if recorder.scope.phase is None else [], given, usage)
        inputs += [calls.draw_from(cell, site) for cell in usage.generators]
        if survey.takes_batches or survey.calls_python:
            inputs.append(Reading(UNSEEN.slot(Role.INPUT, "batches" if survey.takes_batches else "Python code"), 0))
        drawn = []
        if survey.draw:
            drawing = site._replace(op=survey.draw[0], stack=(*survey.draw[1], *site.stack))
            drawn = self._generators.record_draws(kernels, drawing)
        if self._looks_inside:
            function.program = function.program or Program(atomic.graph, recorder.stacks)
            self._shadow.run(function.program, survey.result_names, arguments, site, sum(each.digest for each in drawn))
        return Running(function, usage, usage.updates_counted(), site, [*inputs, *drawn])

    def _site(self, function: Function, usage: Usage) -> Site:
        scope, survey = self._recorder.scope, function.survey
        in_force, tags = function.settings + settings.kernel_settings(), survey.tags
        if function.on_gpu:
            in_force += self._observer.on_gpu(tags, by_xla=function.by_xla)
        if survey.race and not private.determinism_is_on():
            in_force, tags = (*in_force, (Fact.RACING_OP, survey.race[0])), tags | {Tag.RACING}
        if function.name in _KERAS_STEPS:
            op = "train_step" if survey.has_gradient else "test_step"
        elif function.name in _KERAS_PREDICTIONS:
            op = "predict_step"
        else:
            op = f"tf.function {private.without_serial_numbers(function.name)}"
        return Site(
            Kind.CALL,
            op,
            scope.phase or (Phase.FORWARD if usage.models else self._recorder.training.idle_phase),
            stack=self._observer.stack(),
            module=scope.module if scope.model or not usage.models else "",
            model=scope.model or usage.model,
            settings=in_force,
            tags=tags,
            derived=any(cell.derived for cell in usage.used),
        )

    def _read_arguments(self, arguments: Sequence[Any], passed: int) -> list[Reading]:
        """Read all but the variables. The first `passed` come from the caller, and the rest were captured."""
        readings = []
        for place, tensor in enumerate(arguments):
            if private.type_number(tensor) == RESOURCE:
                continue
            name = f"input.{place}" if place < passed else f"captured.{place - passed}"
            readings.append(self._tensors.look(name, tensor))
        return readings

    def _after(self, running: Running, outputs: Sequence[Any]) -> None:
        function, usage, site, recorder = running.function, running.usage, running.site, self._recorder
        if site is None:
            for cell in function.written:
                cell.forget()
        self._variables.refresh([cell for cell in function.written if site or cell.meaning.counts_updates])
        updates = _updates_made(running)
        outermost = recorder.scope.phase is None
        if site is not None:
            self._record(running, site, outputs, updated=bool(updates), outermost=outermost)
        self.on_write(function.written)
        if updates and outermost:
            self._updates.due.clear()
            self._observer.guard.repeat(recorder.steps.update_finished, updates)
        elif function.written and self._updates.due:
            self._updates.wrote(function.written)
        elif usage.models and outermost:
            recorder.steps.model_call_finished()

    def _record(self, running: Running, site: Site, outputs: Sequence[Any], *, updated: bool, outermost: bool) -> None:
        names, calls = running.function.survey.result_names, self._observer.calls
        # Outputs beyond the named ones are kept for the backward pass, and some are work space.
        results = [
            self._tensors.result(names[n] if n < len(names) else f"saved.{n}", tensor, ignored=n >= len(names))
            for n, tensor in enumerate(outputs)
        ]
        readings = [reading for reading, _ in results]
        index = calls.record(site, running.inputs, readings, running.function.written)
        for _, known in results:
            known.source, known.derived = index, site.derived
        if self._observer.tracks_ops:
            self._variables.publish(running.function.written)
        if outermost:
            calls.look_after(site, index, readings, running.usage, updated=updated)


def _updates_made(running: Running) -> int:
    """How many times a finished call updated the weights. An optimizer's counter says so, where there is one."""
    usage = running.usage
    if usage.counters:
        return max(usage.updates_counted() - running.counted, 1)
    writes_weights = any(cell.meaning.holds is Holds.PARAMETER for cell in usage.weights)
    return int(running.function.survey.has_gradient and writes_weights)

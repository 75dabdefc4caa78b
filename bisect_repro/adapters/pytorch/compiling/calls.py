"""Calls made through `torch.compile`. Each is one event, which follows those of its kernels."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.chance.generators import Generators, default_generators, state_of
from bisect_repro.adapters.pytorch.compiling.compiler_work import CompilerWork
from bisect_repro.adapters.pytorch.compiling.inductor.hooks import GraphsRun, Inductor
from bisect_repro.adapters.pytorch.compiling.stepping_aside import SteppingAside
from bisect_repro.adapters.pytorch.model.models import Models, state_tensors
from bisect_repro.adapters.pytorch.model.state import StateLooks
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.adapters.pytorch.ops.backward import Backward
from bisect_repro.adapters.pytorch.ops.dispatch import RecordingMode
from bisect_repro.adapters.pytorch.ops.links import ForwardLinks
from bisect_repro.recording.chance.draws import Draw
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.inert import is_a
from bisect_repro.recording.objects.named import leaves
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import NO_EVENT, Holds, Kind, Phase, Role


class Collaborators(NamedTuple):
    aside: SteppingAside
    backward: Backward
    generators: Generators
    mode: RecordingMode | None
    inductor: Inductor


class Running(NamedTuple):
    frame: FrameType
    inputs: list[Reading]
    state: list[tuple[str, torch.Tensor, Holds, int]]
    generator_states: list[tuple[torch.Generator, int]]


class CompiledCalls:
    def __init__(
        self, observer: Observer, models: Models, state: StateLooks, links: ForwardLinks, parts: Collaborators
    ) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._models = models
        self._state = state
        self._links = links
        self._parts = parts
        self._running: Running | None = None
        self._popped: RecordingMode | None = None

    def install(self, dynamo: ModuleType) -> None:
        """All compiled functions, even those older than the capture, switch Dynamo on and off through one name."""
        observer = self._observer
        for function in (*observer.context.generators.wrappers, private.is_compiled_call):
            private.hide_from_dynamo(function)
        observer.intercept(dynamo, private.DYNAMO_SWITCH, self._switch, wakes=_work_of_switch, lasting=True)
        CompilerWork(observer, self._parts.mode, self._parts.aside, self._parts.inductor).install()

    def _switch(self, original: Callable[[Any], Any], callback: Any) -> Any:
        frame = sys._getframe(2)
        running = self._running
        if running is None:
            if private.is_compiled_call(frame) and self._observer.listening():
                self._enter(frame)
            return original(callback)
        # Switch first. In 2.6 Dynamo is on until then, and would compile the functions that we call.
        previous = original(callback)
        if running.frame is frame:
            private.with_compiled_result(frame, partial(self._leave, running))
        return previous

    def _enter(self, frame: FrameType) -> None:
        observer = self._observer
        running = Running(frame, [], [], [])
        with observer.guard:
            running = self._look_before(frame)
        self._running = running
        self._parts.aside.begin(observer)
        # Older versions compile again at each call under a mode, and in the end fall back to eager.
        mode = None if private.has_saved_dispatch_keys(frame) else self._parts.mode
        self._popped = mode if mode and private.pop_mode(mode) else None

    def _look_before(self, frame: FrameType) -> Running:
        observer, recorder = self._observer, self._recorder
        function, args, kwargs = private.compiled_call_parts(frame)
        self._parts.backward.graph_may_have_opaque_nodes = True
        stack, state = observer.stacks.at(frame).frames, []
        for module in _modules_used(function, (*args, *kwargs.values())):
            place = self._models.place_of(module) or self._models.adopt(module)
            if place is None:
                continue
            recorder.training.begin()
            state += [(*entry, private.version(entry[1])) for entry in state_tensors(module, place.path)]
            if recorder.active and recorder.scope.model is None:
                self._state.before_call(module, place, stack)
        if not recorder.active:
            return Running(frame, [], state, [])
        self._parts.generators.poll(stack)
        self._parts.inductor.begin_call(observer.stacks.at(frame))
        named = [("input", args), *sorted(kwargs.items())]
        if state and recorder.scope.model is None and (given := observer.look_inside(named)):
            recorder.emit(observer.site(Kind.INPUT, "model input", stack), given, keep=Keep.BATCH)
        inputs = observer.look_inside([*named, *((name, tensor) for name, tensor, _, _ in state)], Role.INPUT)
        return Running(frame, inputs, state, [(generator, state_of(generator)) for generator in default_generators()])

    def _leave(self, running: Running, result: Any) -> None:
        observer, recorder = self._observer, self._recorder
        self._running = None
        graphs = self._parts.inductor.end_call()
        self._parts.aside.end(observer)
        if self._popped:
            private.push_mode(self._popped)
        changed = []
        with observer.guard:
            changed = [entry for entry in running.state if private.version(entry[1]) != entry[3]]
            if recorder.active:
                self._record(running, result, changed, graphs)
        if recorder.scope.phase is None and running.state:
            updated = any(holds is Holds.PARAMETER for _, _, holds, _ in changed)
            count_step = recorder.steps.update_finished if updated else recorder.steps.model_call_finished
            count_step()

    def _record(
        self, running: Running, result: Any, changed: list[tuple[str, torch.Tensor, Holds, int]], graphs: GraphsRun
    ) -> None:
        if not graphs:
            self._recorder.gaps.blind_spot("Inside torch.compile only each call's inputs and outputs were observed.")
        observer, generators = self._observer, self._parts.generators
        inputs, draws = list(running.inputs), []
        for generator, before in running.generator_states:
            after = state_of(generator)
            if after != before:
                stream = generators.stream_of(generator)
                inputs.append(observer.context.generator_events.state_reading(stream, before))
                draws.append((generator, stream, before, after))
        # Fused kernels update buffers without counting a new version.
        written = {name: tensor for name, tensor, holds, _ in running.state if holds is Holds.BUFFER}
        written |= {name: tensor for name, tensor, _, _ in changed}
        site = observer.site(Kind.CALL, "torch.compile", running.frame)
        site = site._replace(phase=self._recorder.scope.phase or Phase.FORWARD)
        site = self._parts.inductor.describe_call(site, graphs)
        outputs = [*leaves(result, "result", is_tensor), *written.items()]
        index = observer.record_call(site, inputs, outputs, NO_EVENT, from_model=bool(running.state))
        for generator, stream, before, after in draws:
            generators.drew(observer, generator, stream, index, Draw(site.op, before, site.stack), after)
            stream.polled_state = None if observer.tracks_ops else after
        self._links.note(index, self._recorder.scope, observer.stacks.at(running.frame), owns_gap=True)


def _work_of_switch(*_: object) -> Work | None:
    caller = sys._getframe(3)
    return Work.BUILDS if private.is_compiled_call(caller) else None


def _modules_used(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[nn.Module]:
    found = {id(value): value for value in (*arguments, *_names_of(function)) if is_a(value, nn.Module)}
    return list(found.values())


def _names_of(function: Any) -> Iterator[Any]:
    """What a function can reach directly: its instance, its closure and the globals that it names."""
    yield function
    if is_a(function, MethodType):
        yield function.__self__
        function = function.__func__
    if not is_a(function, FunctionType):
        return
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)

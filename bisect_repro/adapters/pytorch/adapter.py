"""Attaches the PyTorch hooks to a recording, and takes them off again."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.chance.generators import Generators
from bisect_repro.adapters.pytorch.compiling.calls import Collaborators, CompiledCalls
from bisect_repro.adapters.pytorch.compiling.inductor.hooks import Inductor
from bisect_repro.adapters.pytorch.compiling.inductor.saver import KernelSaver
from bisect_repro.adapters.pytorch.compiling.stepping_aside import SteppingAside
from bisect_repro.adapters.pytorch.data.loaders import Loaders
from bisect_repro.adapters.pytorch.device.cuda_graphs import Graphs
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels
from bisect_repro.adapters.pytorch.device.switches import Switches
from bisect_repro.adapters.pytorch.device.triton_launches import TritonLaunches
from bisect_repro.adapters.pytorch.memory.layouts import layout_of
from bisect_repro.adapters.pytorch.model.grafts import Grafts
from bisect_repro.adapters.pytorch.model.layers import Layers
from bisect_repro.adapters.pytorch.model.lives import Lives
from bisect_repro.adapters.pytorch.model.models import Models, state_tensors
from bisect_repro.adapters.pytorch.model.modes import Modes
from bisect_repro.adapters.pytorch.model.optimizers import Optimizers
from bisect_repro.adapters.pytorch.model.restoring import Restoring
from bisect_repro.adapters.pytorch.model.state import StateLooks
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.adapters.pytorch.ops import collectives
from bisect_repro.adapters.pytorch.ops.backward import Backward
from bisect_repro.adapters.pytorch.ops.coarse import CoarseMode
from bisect_repro.adapters.pytorch.ops.dispatch import RecordingMode
from bisect_repro.adapters.pytorch.ops.exports import Exports
from bisect_repro.adapters.pytorch.ops.links import ForwardLinks
from bisect_repro.adapters.pytorch.ops.op_events import OpEvents
from bisect_repro.adapters.pytorch.ops.op_saver import OpSaver
from bisect_repro.plan import OpToSave
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.hooking.switchboard import builds_a_model
from bisect_repro.recording.objects.walking import Parts
from bisect_repro.recording.results.weight_shapes import Shape
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import Holds


class FrameworkAdapter:
    def __init__(self, context: Context) -> None:
        private.check_release()
        observer = self._observer = Observer(context)
        self._models = Models()
        self._links = ForwardLinks(self._models.scope_of_parameter, observer.on_own_thread)
        self._state = StateLooks(observer, self._models)
        self._generators = context.shared.get(Generators, lambda: Generators(observer))
        self._kernels = CustomKernels(observer)
        self._ops = OpEvents(observer, self._links)
        self._mode: RecordingMode | None = None
        if observer.tracks_ops:
            self._mode = RecordingMode(observer, self._ops, self._generators, self._kernels)
        self._inductor = Inductor(observer, self._models, self._ops)
        self._layers = Layers(observer, self._models, self._state, self._generators, self._kernels)
        self._optimizers = Optimizers(observer, self._models, self._state, self._kernels)
        self._aside = context.shared.get(SteppingAside, lambda: SteppingAside(observer, self._optimizers))
        self._in_all_threads: list[FrameworkAdapter] = context.shared.get(FrameworkAdapter, list)
        self._lives = Lives(observer)
        self._models.on_new_model.append(self._lives.follow)
        self._was_active = context.recorder.active

    def attach(self) -> None:
        observer, recorder = self._observer, self._observer.recorder
        self._in_all_threads.append(self)
        if observer.is_first:
            observer.stacks.library_folders.append(os.path.dirname(torch.__file__) + os.sep)
            observer.context.on_fork.extend([self._wait_for_own_model, self._aside.after_fork])
            self._generators.install()
        observer.advise()
        backward = Backward(observer, self._mode, self._links, self._state, self._inductor)
        self._ops.on_new_op.append(backward.note_op)
        self._layers.before_model_call.append(self._optimizers.recover)
        recorder.steps.on_begin.append(self._step_began)
        loaders, modes = Loaders(observer, self._generators), Modes(observer, self._models)
        for part in (self._layers, self._optimizers, backward, loaders, modes, self._lives):
            part.install()
        Exports(observer).install()
        Restoring(observer).install()
        Switches(observer).install()
        self._follow_graphs(backward)
        parts = Collaborators(self._aside, backward, self._generators, self._mode, self._inductor)
        compiled = CompiledCalls(observer, self._models, self._state, self._links, parts)
        observer.context.imports.when_imported(private.DYNAMO_MODULE, compiled.install)
        observer.context.imports.when_imported("torch.onnx", self._watch_export)
        observer.wrap(torch.nn.Module, "compile", self._compile_module, wakes=builds_a_model)
        observer.intercept(torch.utils, "swap_tensors", self._swap_tensors, lasting=True)
        recorder.training.rank_finders.append(collectives.membership)
        collectives.when_joining(observer, observer.context.start_again)
        if self._mode:
            collectives.when_reallocated(observer, observer.memory.reallocated)
            collectives.around_callbacks(observer, observer.in_future_callback)
            self._mode.install()
            self._inductor.install()
            self._mode.while_muted = self._inductor.run_in_call
            TritonLaunches(observer, self._kernels).install()

    def _follow_graphs(self, backward: Backward) -> None:
        graphs = Graphs(self._observer, self._state)
        self._layers.on_model_output.append(graphs.note_results)
        backward.on_loss += [graphs.note_results, self._kernels.before_loss]
        self._optimizers.on_update.append(graphs.note_update)
        graphs.install()

    def _watch_export(self, onnx: ModuleType) -> None:
        self._observer.wrap(onnx, "export", self._export)

    def _export(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A script that exports a model which has not run yet is about the export. Its trace is no model call."""
        if self._observer.recorder.training.has_begun:
            return original(*args, **kwargs)
        return self._observer.unheard(original, *args, **kwargs)

    def _wait_for_own_model(self) -> None:
        for kind in (torch.nn.Module, torch.optim.Optimizer):
            self._observer.intercept(kind, "__init__", self._start_again, lasting=True)

    def _start_again(self, original: Callable[..., None], thing: Any, /, *args: Any, **kwargs: Any) -> None:
        self._observer.context.start_again()
        original(thing, *args, **kwargs)

    def _compile_module(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """`Module.compile` hands the module's call to the compiler, which must get the real one."""
        with self._aside.during(self._observer):
            original(*args, **kwargs)

    def _swap_tensors(self, original: Callable[..., None], t1: torch.Tensor, t2: torch.Tensor) -> None:
        """`swap_tensors` refuses a tensor that has a weak reference. `Module.to` uses it for subclasses."""
        with ExitStack() as letting_go:
            for each in self._in_all_threads:
                each._observer.memory.composites.drop(t1, t2)
                letting_go.enter_context(each._models.letting_go_of(t1, t2))
            original(t1, t2)

    def _step_began(self) -> None:
        memory, active = self._observer.memory, self._observer.recorder.active
        memory.epoch += 1
        if active != self._was_active:
            self._was_active = active
            memory.forget()  # ops that are not recorded would leave it stale
            self._inductor.forget()
        if self._mode:
            self._mode.follow_window()

    def owns(self, value: Any) -> bool:
        return is_tensor(value)

    def reading(self, name: str, tensor: Any) -> Reading:
        with private.no_torch_function(), private.no_dispatch():
            reading = self._observer.look(name, tensor)
            self._observer.digests.queue.settle()
            array = reading.array() if reading.array else None
        return reading._replace(array=lambda: array)

    def result_reading(self, name: str, tensor: Any) -> Reading | None:
        with private.no_torch_function(), private.no_dispatch():
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # a copy to the host would end the capture
                return None
            reading = self._observer.look_quietly(name, tensor)
        return reading._replace(array=functools.partial(_unobserved, reading.array)) if reading.array else reading

    def parts_of(self, value: Any) -> Parts | None:
        if isinstance(value, torch.jit.ScriptModule):
            return list(value.state_dict(keep_vars=True).items())
        if isinstance(value, torch.nn.Module):
            return [(name, tensor) for name, tensor, holds in state_tensors(value, "") if holds is not Holds.ATTRIBUTE]
        return None

    def shape_if_copy(self, tensor: Any) -> Shape | None:
        with private.no_torch_function(), private.no_dispatch():
            if self._models.place_of_parameter(tensor) or not self._observer.may_be_derived(tensor):
                return None
            return layout_of(tensor).shape

    def name_model(self, model: Any) -> bool:
        if isinstance(model, torch.nn.Module):
            self._models.register(model)
        return isinstance(model, torch.nn.Module)

    def save_op(self, wanted: OpToSave) -> None:
        if self._mode:
            self._mode.saver = OpSaver(wanted, self._observer.recorder)
            self._inductor.saver = KernelSaver(wanted, self._observer.recorder)

    def take_grafts(self, folder: Path) -> None:
        self._layers.grafts = Grafts(folder, self._observer)

    def coarsen(self, most_bits: int) -> None:
        private.push_mode(CoarseMode(most_bits, self._observer.recorder))

    def finish(self) -> None:
        if not self._observer.muted:
            with self._observer.guard:
                self._lives.finish()

    def detach(self) -> None:
        observer = self._observer
        observer.muted = True
        if self._mode:
            self._mode.remove()
        observer.remove()
        private.forget_tensor_methods()
        if not observer.board.members:
            self._optimizers.remove_hooks()
        observer.memory.forget()
        self._inductor.forget()


def _unobserved(read: Callable[[], Array | None]) -> Array | None:
    with private.no_torch_function(), private.no_dispatch():
        return read()

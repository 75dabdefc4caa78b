"""Module calls: their paths, activations and activation gradients.

The call itself is wrapped. Global module hooks would be traced into compiled graphs, and a full backward hook
refuses in-place activations.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.chance.generators import Generators
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels, Named
from bisect_repro.adapters.pytorch.memory.tensors import to_array
from bisect_repro.adapters.pytorch.model.grafts import Grafts
from bisect_repro.adapters.pytorch.model.layer_sites import LayerSites, Sites
from bisect_repro.adapters.pytorch.model.models import LayerPath, Models, has_parameters
from bisect_repro.adapters.pytorch.model.state import StateLooks
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.named import leaves
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import Kind, Note, Phase, Role, Site


class LayerCall(NamedTuple):
    outer_scope: Scope
    outer_anchor: tuple[FrameType | None, Node]
    outermost: bool
    sites: Sites | None  # None if the layer's boundary is not recorded
    inputs: list[Reading]


class Layers:
    def __init__(
        self, observer: Observer, models: Models, state: StateLooks, generators: Generators, kernels: CustomKernels
    ) -> None:
        self.on_model_output: list[Callable[[Named], None]] = []
        self._kernels = kernels
        self.before_model_call: list[Callable[[FrameType], None]] = []
        self._observer = observer
        self._recorder = observer.recorder
        self._models = models
        self._state = state
        self._generators = generators
        self._whole_models_only = observer.recorder.options.level == "steps"
        self._sites = LayerSites()
        self._renamed_in_step = -1
        self.grafts: Grafts | None = None

    def install(self) -> None:
        self._observer.intercept(*private.MODULE_CALL, self._call, wakes=_work_of_call)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        observer, recorder = self._observer, self._recorder
        is_unwanted = recorder.scope.model and (self._whole_models_only or not recorder.active)
        call = None
        if not is_unwanted and observer.listening():
            with observer.guard:
                call = self._enter(module, args, kwargs, sys._getframe())
        if call is None:
            return original(module, *args, **kwargs)
        try:
            if self.grafts and call.sites:
                args, kwargs = self.grafts.into_inputs(call.sites.layer, args, kwargs)
            result = original(module, *args, **kwargs)
            if call.sites and recorder.active:
                if self.grafts:
                    result = self.grafts.set_apart(call.sites.layer, result)
                with observer.guard:
                    self._leave(module, call, call.sites, result)
        finally:
            recorder.scope, observer.stacks.anchor = call.outer_scope, call.outer_anchor
        if call.outermost:
            recorder.steps.model_call_finished()
        return result

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any], frame: FrameType) -> LayerCall | None:
        observer, recorder = self._observer, self._recorder
        if recorder.scope.model is None:
            for callback in self.before_model_call:
                callback(frame)
        outer, anchor = recorder.scope, observer.stacks.anchor
        place = self._models.place_of(module) or self._find(module, outer)
        if place is None:
            return None
        recomputed = outer.phase is Phase.BACKWARD  # activation checkpointing runs the forward pass again
        outermost = outer.model is None and not recomputed
        if outermost:
            recorder.training.begin()
            observer.after_backward = False
        node = observer.stacks.at(frame)
        if recorder.active:
            self._generators.poll(node.frames)
            if outermost:
                observer.context.generators.poll(node.frames)
        recorder.scope = self._sites.scope_of(module, place, recomputed)
        observer.stacks.anchor = frame, node
        if recomputed or not recorder.active or not (outermost or recorder.options.wants_layer(place.path)):
            return LayerCall(outer, anchor, outermost, None, [])
        named = [*((f"input.{position}", value) for position, value in enumerate(args)), *sorted(kwargs.items())]
        if outermost:
            self._enter_model(module, place, named, node)
        inputs = observer.look_inside(named, Role.INPUT)
        sites = self._sites.sites_of(module, recorder.scope, node, inputs)
        if recorder.options.graft_step and recorder.is_for_a_graft(sites.layer):
            inputs = _with_copies(inputs, named)
        return LayerCall(outer, anchor, outermost, sites, inputs)

    def _find(self, module: nn.Module, outer: Scope) -> LayerPath | None:
        if outer.model is None:
            return self._models.adopt(module)
        if self._renamed_in_step != self._recorder.steps.number:  # the model may have gained layers since it was named
            self._renamed_in_step = self._recorder.steps.number
            for _, root in self._models.roots():
                self._models.register(root)
        return self._models.place_of(module)

    def _enter_model(self, module: nn.Module, place: LayerPath, named: list[tuple[str, Any]], node: Node) -> None:
        observer = self._observer
        self._state.before_call(module, place, node.frames)
        if (root := place.model.root()) is not None:
            observer.context.attributes.call_begins(root, place.model.label, node.frames)
        inputs = observer.look_inside(named)
        if inputs:
            self._recorder.emit(observer.site(Kind.INPUT, "model input", node.frames), inputs, keep=Keep.BATCH)
        if not observer.tracks_ops:
            self._sites.kernel_settings = settings.kernel_settings(None, inputs[0].slot.device if inputs else "cpu")

    def _leave(self, module: nn.Module, call: LayerCall, sites: Sites, result: Any) -> None:
        observer, inputs, site = self._observer, call.inputs, sites.layer
        self._generators.poll(site.stack)
        outputs = [("output", result)] if is_tensor(result) else list(leaves(result, "output", is_tensor))
        if observer.tracks_ops:
            self._kernels.after_layer(type(module), observer.stacks.anchor[1], inputs, outputs)
        if call.outermost:
            for callback in self.on_model_output:
                callback(outputs)
        readings = [observer.look(name, tensor) for name, tensor in outputs]
        index = self._recorder.emit(site, [*inputs, *readings], keep=Keep.VALUES if call.outermost else Keep.INNER)
        if self._recorder.options.graft_step and self._recorder.is_for_a_graft(site):
            self._keep_inputs(index, inputs)
        gradients = self.grafts.into_outputs(site, outputs) if self.grafts else {}
        if call.outermost and site.model:
            observer.context.attributes.call_ended(site.model, site.stack)
        if self._whole_models_only:
            return
        for name, tensor in outputs:
            if tensor.grad_fn is not None:
                hook = functools.partial(self._gradient, sites.gradient, index, name, tensor.output_nr)
                tensor.grad_fn.register_prehook(hook)
                if name in gradients:
                    tensor.grad_fn.register_prehook(functools.partial(gradients[name], tensor.output_nr))

    def _keep_inputs(self, event: int, inputs: list[Reading]) -> None:
        for position, reading in enumerate(inputs):
            if reading.slot.note is Note.NONE and reading.array and (array := reading.array()) is not None:
                self._recorder.values.keep(event, position, array, Keep.GRAFT, reading.digest)

    def _gradient(self, site: Site, layer: int, name: str, position: int, gradients: Any) -> None:
        if self._recorder.active and gradients[position] is not None and self._observer.listening():
            with self._observer.guard:
                self._kernels.before_use(gradients[position])
                self._recorder.emit(site, [self._observer.look(name, gradients[position])], layer, Keep.INNER)


def _with_copies(inputs: list[Reading], named: list[tuple[str, Any]]) -> list[Reading]:
    """A layer's event is recorded as its call ends, and by then it may have changed its inputs."""
    arrays = {path: to_array(tensor) for name, value in named for path, tensor in leaves(value, name, is_tensor)}
    copies = {path: array.copy() for path, array in arrays.items() if array is not None}
    return [each._replace(array=functools.partial(copies.get, each.slot.name)) for each in inputs]


def _work_of_call(module: nn.Module, *_: object) -> Work | None:
    """Activation checkpointing calls layers again in autograd's device thread, which is no thread of the script's."""
    return Work.RUNS if has_parameters(module) and not private.in_backward() else None

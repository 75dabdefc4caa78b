"""Kernels that write through pointers, as Triton's and those of extensions do. They dispatch no op.

Such a write is noticed where memory that no op filled is first used, and at the end of the custom function, layer or
optimizer step that launched the kernel.
"""

from collections.abc import Iterable
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.layouts import locate
from bisect_repro.adapters.pytorch.memory.tensors import capturing_graph
from bisect_repro.adapters.pytorch.memory.unwritten import Filler
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import NO_EVENT, Kind, Role, Site, Tag

Named = list[tuple[str, torch.Tensor]]

_UNNAMED = "a custom kernel"
_MAX_FRAMES = 12  # from a custom function's `apply` to an allocation


def is_pytorchs_own(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


class CustomKernels:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._memory = observer.memory
        self._seen_nodes: WeakSet[Any] = WeakSet()

    def allocated(self, tensor: torch.Tensor, node: Node, scope: Scope, caller: FrameType | None) -> None:
        """Remember who allocated memory, if that is code which may have a kernel of its own."""
        unwritten = self._memory.unwritten(tensor)
        if unwritten is None:
            return
        function, arguments = _running_function(caller)
        if function:
            unwritten.filler = Filler(function, node, scope, self._read_arguments(arguments))
        elif scope.module is not None and not _runs_pytorchs_own(caller):
            unwritten.filler = Filler("", node, scope, [])

    def _read_arguments(self, arguments: Iterable[Any]) -> list[Reading]:
        readings = []
        for position, tensor in enumerate(arguments):
            if not is_tensor(tensor):
                continue
            unwritten = self._memory.unwritten(tensor)
            if unwritten and unwritten.filler and unwritten.filler.function:  # a layer's buffer may be for this call
                self.before_use(tensor)
            readings.append(self._look(f"input.{position}", tensor))
        return readings

    def _look(self, name: str, tensor: torch.Tensor) -> Reading:
        """It holds no reference to the tensor."""
        return self._observer.look(name, tensor, Role.INPUT)._replace(array=None, keep=None)

    def before_use(self, tensor: torch.Tensor, inputs: Iterable[Reading] = ()) -> bool:
        """Record the kernel that filled fresh memory, and tell whether one did. `inputs` are those of its layer."""
        block = self._memory.block_of(tensor)
        unwritten = block and block.unwritten
        located = unwritten and locate(tensor)
        if not (located and block and unwritten and unwritten.filler and unwritten.filled_by_kernel(located[0])):
            return False
        if capturing_graph(tensor):
            return False
        function, node, scope, arguments = unwritten.filler
        block.unwritten = None
        site = self._site(function or _UNNAMED, node, Tag.PRESUMED)._replace(module=scope.module, model=scope.model)
        self.record(site, arguments or list(inputs), [("result", tensor)])
        return True

    def before_loss(self, losses: Named) -> None:
        for _, loss in losses:
            self.before_use(loss)

    def unseen_function(self, tensor: torch.Tensor) -> type | None:
        """The custom function that marked a tensor as changed in place, unless `after_function` has dealt with it."""
        node = private.node_that_changed(tensor)
        function = None if node is None else private.function_behind(node)
        return None if function is None or is_pytorchs_own(function) or node in self._seen_nodes else function

    def after_function(self, tensor: torch.Tensor, frame: FrameType | None) -> None:
        """Record the custom function that changed a tensor in place, if that is where it comes from."""
        function = self.unseen_function(tensor)
        if function is None:
            return
        self._seen_nodes.add(tensor.grad_fn)
        if self._memory.has_changed(tensor) is not False:
            self._record_change(function.__name__, self._observer.stacks.at(frame), [("result", tensor)], [])

    def after_layer(self, layer: type, node: Node, inputs: list[Reading], outputs: Named) -> None:
        """On a device a change in place cannot be seen yet, so the layer's own look at its outputs shows it."""
        for name, tensor in outputs:
            if self.before_use(tensor, inputs) or is_pytorchs_own(layer):
                continue
            if self._memory.has_changed(tensor):
                self._record_change(_UNNAMED, node, [(name, tensor)], inputs)

    def after_update(self, optimizer: torch.optim.Optimizer, node: Node, began: int, parameters: Named) -> None:
        """Record the kernel of a fused optimizer, if no op has written its parameters since the event `began`."""
        if is_pytorchs_own(type(optimizer)):
            return
        trained = [(name, each) for name, each in parameters if each.is_leaf and each.grad is not None]
        untouched = [(name, each) for name, each in trained if locate(each) and self._memory.writer_of(each) < began]
        changed = [(name, each) for name, each in untouched if self._memory.has_changed(each) is not False]
        if changed:
            gradients = [self._look(f"{name}.grad", each.grad) for name, each in changed if each.grad is not None]
            self._record_change(f"{type(optimizer).__name__}.step", node, changed, gradients)

    def _record_change(self, name: str, node: Node, changed: Named, inputs: list[Reading]) -> None:
        before = [reading for path, tensor in changed if (reading := self._observer.remembered(path, tensor))]
        self.record(self._site(name, node), [*inputs, *before], changed)

    def _site(self, name: str, node: Node, *tags: Tag) -> Site:
        site = self._observer.site(Kind.CALL, name, node.frames)
        return site._replace(tags=frozenset({Tag.CUSTOM, *tags}), library=node.library)

    def record(self, site: Site, inputs: list[Reading], outputs: Named, *, from_model: bool = True) -> None:
        """A kernel can leave gaps in its outputs, so they count only once something reads them."""
        self._observer.record_call(site, inputs, outputs, NO_EVENT, from_model=from_model, counts=False)


def _runs_pytorchs_own(frame: FrameType | None) -> bool:
    """As DDP's forward pass does, when it fills its list of buckets through a pointer."""
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.")


def _running_function(caller: FrameType | None) -> tuple[str, tuple[Any, ...]]:
    """The name of the custom function whose forward or backward pass is running, and the arguments of the former."""
    if caller and not torch.is_grad_enabled():
        for frame, _ in islice(walk_stack(caller), _MAX_FRAMES):
            applied = private.function_applied_in(frame)
            if applied and not is_pytorchs_own(applied[0]):
                return applied[0].__name__, applied[1]
    function = private.function_behind(private.running_node())
    return ("" if function is None or is_pytorchs_own(function) else f"{function.__name__}.backward"), ()

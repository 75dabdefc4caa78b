"""The backward pass: the loss it starts from, and the autograd nodes that must run out of the mode's sight."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.compiling.inductor.hooks import GraphsRun, Inductor
from bisect_repro.adapters.pytorch.model.state import StateLooks
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.dispatch import RecordingMode, lent_mode_off
from bisect_repro.adapters.pytorch.ops.links import ForwardLinks
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.threads import Work
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Role
from bisect_repro.trace.layout import Clock

# Under any dispatch mode, the backward formulas of these ops take a path that rounds differently.
_MODE_SHY_OPS = frozenset({"prod", "cumprod", "cumprod_", "linalg_eig", "_linalg_eigh"})
# Over a whole tensor, these get their gradient by multiplying with a mask under a mode, so 0.0 may be -0.0 or NaN.
_PICKS_ONE_VALUE = frozenset({"max", "min", "median", "nanmedian"})
_OPAQUE_NODES = (
    "CompiledFunctionBackward",
    "CumprodBackward",
    "LinalgEig",
    "MaxBackward1",
    "MedianBackward0",
    "MinBackward1",
    "NanmedianBackward0",
    "ProdBackward",
)
_ENGINE_ARGUMENTS = (
    "tensors",
    "grad_tensors",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)


class Backward:
    def __init__(
        self, observer: Observer, mode: RecordingMode | None, links: ForwardLinks, state: StateLooks, inductor: Inductor
    ) -> None:
        self._inductor = inductor
        self.graph_may_have_opaque_nodes = False
        self.on_loss: list[Callable[[list[tuple[str, Any]]], None]] = []
        self._observer = observer
        self._recorder = observer.recorder
        self._mode = mode
        self._links = links
        self._state = state

    def note_op(self, info: OpInfo) -> None:
        fills_with_a_tensor = info.base in ("masked_fill", "masked_fill_") and info.overload == "Tensor"
        picks_from_all_values = info.base in _PICKS_ONE_VALUE and not info.overload
        if info.base in _MODE_SHY_OPS or fills_with_a_tensor or picks_from_all_values:
            self.graph_may_have_opaque_nodes = True

    def install(self) -> None:
        self._observer.intercept(*private.RUN_BACKWARD, self._run_backward, wakes=_work_of_backward)

    def _run_backward(self, original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The engine itself is watched, since pipeline schedules call it directly."""
        observer, recorder, links = self._observer, self._recorder, self._links
        if not (observer.on_own_thread() or observer.on_device_thread()):
            with lent_mode_off():
                return original(engine, *args, **kwargs)
        recorder.training.backward_seen = True
        if not (recorder.active and observer.listening()):
            return original(engine, *args, **kwargs)
        given = dict(zip(_ENGINE_ARGUMENTS, args, strict=False)) | kwargs
        outer = recorder.scope, observer.stacks.anchor, links.backward_call, links.on_device_thread
        fills_gradients = given.get("accumulate_grad", False) and recorder.scope.phase is not Phase.BACKWARD
        handles: list[Any] = []
        with observer.guard:
            handles = self._enter(given.get("tensors", ()), fills_gradients, sys._getframe())
        links.on_device_thread = not observer.on_own_thread()
        observer.backward_passes += 1
        try:
            result = original(engine, *args, **kwargs)
            if fills_gradients and recorder.active and recorder.steps.clock is Clock.MODEL_CALLS:
                with observer.guard:
                    self._state.gradients(observer.stacks.at(sys._getframe()).frames)
        finally:
            observer.backward_passes -= 1
            recorder.scope, observer.stacks.anchor, links.backward_call, links.on_device_thread = outer
            for handle in handles:
                handle.remove()
        observer.after_backward = fills_gradients
        return result

    def _enter(self, outputs: Sequence[Any], fills_gradients: bool, frame: FrameType) -> list[Any]:
        observer, recorder = self._observer, self._recorder
        recorder.training.begin()
        node = observer.stacks.at(frame)
        if not node.frames:  # reentrant checkpointing starts a pass of its own, in the device thread
            node = self._links.place_of_running_node() or node
        losses = [output for output in outputs if is_tensor(output)]
        if fills_gradients and losses:
            for callback in self.on_loss:
                callback([("loss", loss) for loss in losses])
            readings = observer.look_inside([("loss", losses[0] if len(losses) == 1 else losses)])
            site = observer.site(Kind.LOSS, "loss", node.frames)._replace(phase=Phase.FORWARD, derived=True)
            in_force = settings.common_settings(settings.common_state())
            recorder.emit(site._replace(settings=in_force), readings, keep=Keep.VALUES)
        recorder.scope, observer.stacks.anchor, self._links.backward_call = Scope(Phase.BACKWARD), (frame, node), node
        if self._mode is None or not self.graph_may_have_opaque_nodes:
            return []
        opaque = [node for node in _nodes(losses) if _is_opaque(node)]
        return [handle for node in opaque for handle in self._shield(node, self._mode)]

    def _shield(self, node: Any, mode: RecordingMode) -> list[Any]:
        """Run one node with the mode off, and record it as a single call."""
        name = node.name()
        popped = False

        def before(_: Any) -> None:
            nonlocal popped
            popped = private.pop_mode(mode)
            if popped and (caller := self._links.place_of_running_node()):
                self._inductor.begin_call(caller)

        def after(results: Any, given: Any) -> None:
            if popped:
                private.push_mode(mode)
                with self._observer.guard:
                    self._record_call(name, given, results, self._inductor.end_call())

        return [node.register_prehook(before), node.register_hook(after)]

    def _record_call(self, name: str, given: Any, results: Any, graphs: GraphsRun) -> None:
        observer = self._observer
        site = self._inductor.describe_call(observer.site(Kind.CALL, name, None), graphs)
        link = NO_EVENT
        if forward := self._links.forward_of_running_node():
            link, scope, node = forward
            site = site._replace(stack=node.frames, module=scope.module, model=scope.model)
        outputs = [(f"result.{position}", result) for position, result in enumerate(results) if result is not None]
        observer.record_call(site, observer.look_inside([("gradient", given)], Role.INPUT), outputs, link)


def _work_of_backward(*_: object) -> Work | None:
    return None if private.in_backward() else Work.RUNS


def _is_opaque(node: Any) -> bool:
    name: str = node.name()
    if name == "MaskedFillBackward1":
        # Only the gradient of the value that fills takes another path.
        towards_value, _ = node.next_functions[1]
        return towards_value is not None
    return name.startswith(_OPAQUE_NODES)


def _nodes(outputs: Sequence[Any]) -> Iterator[Any]:
    waiting = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)

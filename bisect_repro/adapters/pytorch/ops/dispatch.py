"""The dispatch mode, which sends each op the shortest way to its event."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.overrides import has_torch_function

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.chance.generators import Generators
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels
from bisect_repro.adapters.pytorch.device.kernel_names import KernelNames
from bisect_repro.adapters.pytorch.learning.learner import DEPARTED, Learner
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.any_op import AnyOp, Call
from bisect_repro.adapters.pytorch.ops.inner_ops import run_op
from bisect_repro.adapters.pytorch.ops.mode_shy import Shield
from bisect_repro.adapters.pytorch.ops.not_finite import NotFinite
from bisect_repro.adapters.pytorch.ops.op_events import OpEvents
from bisect_repro.adapters.pytorch.ops.op_saver import OpSaver
from bisect_repro.recording.threads import Task


class QuietMode(private.TorchDispatchMode):
    """A mode that torch.compile and higher-order ops take no notice of."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile falls back to eager mode

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes seconds, and slows every op


class RecordingMode(QuietMode):
    """Records the ops of one thread. The first thread's is also lent to threads with no recording, for their draws."""

    def __init__(self, observer: Observer, events: OpEvents, generators: Generators, kernels: CustomKernels) -> None:
        super().__init__()
        self._observer = observer
        self._recorder = observer.recorder
        self._events = events
        self._any = AnyOp(observer, events, generators, kernels)
        self._not_finite = NotFinite(observer.recorder)
        self._learner = Learner(observer, events, kernels, self._not_finite, self._end)
        self._steps = self._learner.steps
        self._queue = observer.digests.queue
        self._generators = generators
        self._here = observer.context.threads.here
        self._task = observer.task
        self._kernels = KernelNames(observer) if observer.recorder.options.kernels else None
        self._shield: Shield | None = None
        self._pushed = False
        self.saver: OpSaver | None = None
        self.while_muted: Callable[..., Any] | None = None  # runs an op within work that is recorded as a whole

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._here.task is not self._task and not self._observer.on_device_thread():
            return self._run_as_guest(op, args, kwargs, sys._getframe().f_back)
        if self._observer.muted or not self._recorder.active or private.is_jit_tracing():
            if self.while_muted and not types:
                return self.while_muted(op, args, kwargs, sys._getframe().f_back)
            return run_op(op, *args, **kwargs)
        move, caller = self._steps.ahead.move, sys._getframe().f_back
        if move and move.op is op and not has_torch_function(args):
            result = move.follow(args, kwargs, caller)
            if result is not DEPARTED:
                return result
        return self._run_unexpected(op, types, args, kwargs, caller)

    def _run_unexpected(
        self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> Any:
        if types and any(map(private.is_distributed, types)):
            return NotImplemented  # it comes back as ops on this rank's shard, and collectives
        if private.working_out_shapes() or id(op) in self._events.unrecorded:
            return run_op(op, *args, **kwargs)
        return self._record(op, run_op, args, kwargs, caller)

    def _run_as_guest(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None) -> Any:
        is_random = isinstance(op, private.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags
        if not (is_random and self._observer.attached):
            return run_op(op, *args, **kwargs)
        return self._generators.run_unrecorded_draw(op, args, kwargs, caller)

    def _record(
        self, op: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> Any:
        recorder, call = self._recorder, None
        try:
            with recorder.lock, private.no_torch_function():
                info = self._events.info_of(op)
                call = self._any.begin(info, args, kwargs) if info else None
                if self._queue.unsettled:
                    self._queue.settle()
                if self.saver and call:
                    self.saver.offer(call.info.name, op, args, kwargs)
        except Exception as error:
            recorder.fail(error)
        if call is None:
            return run(op, *args, **kwargs)
        kernels = self._kernels if call.info.heavy else None
        result = kernels.run(run, (op, *args), kwargs) if kernels else run(op, *args, **kwargs)
        try:
            with recorder.lock:
                index = self._end(call, op, args, kwargs, result, caller)
                if kernels:
                    kernels.attach(index)
        except Exception as error:
            recorder.fail(error)
        return result

    def _end(
        self, call: Call, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, caller: FrameType | None
    ) -> int:
        with private.no_torch_function():
            index, visit = self._any.end(call, op, args, kwargs, result, caller)
            if not (self.saver or (self._kernels and call.info.heavy)):  # these must be there for each call
                self._learner.learn(visit, args, kwargs, result)
            if call.info.can_leave_the_range:
                self._not_finite.after(call.info, args, result)
            self._queue.settle()
            self._recorder.commits.if_full()
        return index

    def install(self) -> None:
        observer = self._observer
        if observer.is_first:
            self._shield = Shield(_run_without_mode)
            observer.context.threads.on_task_begin.append(self._lend)
        if self._kernels:
            self._kernels.install()
        observer.in_own_thread(self._enter_thread)

    def _lend(self, task: Task) -> None:
        if self._recorder.active and not isinstance(private.top_mode(), RecordingMode):
            private.push_mode(self)
            task.on_end.append(partial(private.pop_mode, self))

    def _enter_thread(self) -> None:
        lent = private.top_mode()
        if isinstance(lent, RecordingMode) and lent.is_guest_here():
            private.pop_mode(lent)
            private.push_mode(self)
            self._pushed = True
        self._task.on_end.append(self._leave_thread)
        self.follow_window()

    def is_guest_here(self) -> bool:
        return not (self._observer.on_own_thread() or self._observer.on_device_thread())

    def run_shielded(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a composite op with the mode off, and record it as one op."""
        private.pop_mode(self)
        try:
            if self._observer.muted or not self._recorder.active or self.is_guest_here():
                return private.call_composite(op, *args, **kwargs)
            return self._record(op, private.call_composite, args, kwargs, sys._getframe(2).f_back)
        finally:
            private.push_mode(self)

    def follow_window(self) -> None:
        """Leave the dispatcher alone in steps that are not recorded."""
        # Leaving `inference_mode` or an autograd node restores the dispatcher's state, undoing any change.
        if self._pushed == self._recorder.active or (self._pushed and _state_will_be_restored()):
            return
        if self._pushed:
            self._pushed = not private.pop_mode(self)
        elif _state_will_be_restored() and self._recorder.steps.number:
            self._recorder.gaps.blind_spot("Ops were not observed in a window that began inside inference mode.")
        else:
            private.push_mode(self)
            self._pushed = True

    def _leave_thread(self) -> None:
        if self._pushed:
            self._pushed = not private.pop_mode(self)

    def remove(self) -> None:
        self._leave_thread()
        if self._kernels:
            self._kernels.stop()
        if self._shield:
            self._shield.remove()
            self._shield = None


def _run_without_mode(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode = private.top_mode()
    if isinstance(mode, RecordingMode):
        return mode.run_shielded(op, args, kwargs)
    return private.call_composite(op, *args, **kwargs)


@contextmanager
def lent_mode_off() -> Iterator[None]:
    """For a backward pass in a thread with no recording, which a mode could make round differently."""
    lent = private.top_mode()
    if not (isinstance(lent, RecordingMode) and lent.is_guest_here()):
        yield
        return
    private.pop_mode(lent)
    try:
        yield
    finally:
        private.push_mode(lent)


def _state_will_be_restored() -> bool:
    return torch.is_inference_mode_enabled() or private.running_node() is not None


private.hide_from_dynamo(RecordingMode.__torch_dispatch__)
private.hide_from_dynamo(RecordingMode._run_unexpected)
private.hide_from_dynamo(RecordingMode.run_shielded)
private.hide_from_dynamo(private.top_mode)

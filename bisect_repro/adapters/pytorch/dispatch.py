"""The dispatch mode, and the few ops that must not see it."""

import sys
import warnings
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.inner_ops import run_op
from bisect_repro.adapters.pytorch.kernels import KernelNames
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.op_saver import OpSaver
from bisect_repro.adapters.pytorch.ops import OpRecorder

# Under any mode these compute singular vectors or eigenvectors too, with an algorithm that rounds differently.
# `ctc_loss` would divide a loss on the GPU by lengths on the CPU, and raise.
# `pinverse` calls `linalg_pinv` with autocast off, which the mode could not tell from a direct call.
_MODE_SHY_COMPOSITES = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "ctc_loss.Tensor", "pinverse")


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
    def __init__(self, observer: Observer, ops: OpRecorder) -> None:
        super().__init__()
        self._observer = observer
        self._recorder = observer.recorder
        self._ops = ops
        self._kernels = KernelNames(observer.recorder) if observer.recorder.options.kernels else None
        self._library: torch.library.Library | None = None
        self._pushed = False
        self.saver: OpSaver | None = None

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        if self._observer.paused or not recorder.active or private.is_jit_tracing():
            return run_op(op, *args, **kwargs)
        if types and any(map(private.is_distributed, types)):
            return NotImplemented  # it comes back as ops on this rank's shard, and collectives
        if private.working_out_shapes() or (get_ident() != self._observer.thread and not self._observer.listening()):
            return run_op(op, *args, **kwargs)
        return self._record(op, run_op, args, kwargs)

    def _record(self, op: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, call = self._recorder, None
        try:
            with recorder.lock, private.no_torch_function():
                call = self._ops.begin(op, args, kwargs)
                if self.saver and call:
                    self.saver.offer(call.info.name, op, args, kwargs)
        except Exception as error:
            recorder.fail(error)
        if call is None:
            return run(op, *args, **kwargs)
        kernels = self._kernels if call.info.heavy else None
        result = kernels.run(run, (op, *args), kwargs) if kernels else run(op, *args, **kwargs)
        try:
            with recorder.lock, private.no_torch_function():
                index = self._ops.end(call, op, args, kwargs, result, sys._getframe(1).f_back)
                if kernels:
                    kernels.attach(index)
        except Exception as error:
            recorder.fail(error)
        return result

    def install(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            for name in _MODE_SHY_COMPOSITES:
                base, _, overload = name.partition(".")
                kernel = self._shielded(getattr(getattr(torch.ops.aten, base), overload or "default"))
                for key in ("AutogradCPU", "AutogradCUDA"):
                    self._library.impl(name, kernel, key, allow_override=True)  # another capture may be open
        self.follow_window()

    def _shielded(self, op: Any) -> Callable[..., Any]:
        run = private.call_composite

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if not private.pop_mode(self):
                return run(op, *args, **kwargs)
            try:
                if self._observer.paused or not self._recorder.active:
                    return run(op, *args, **kwargs)
                return self._record(op, run, args, kwargs)
            finally:
                private.push_mode(self)

        private.hide_from_dynamo(run)
        private.hide_from_dynamo(kernel)
        return kernel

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

    def remove(self) -> None:
        if self._pushed:
            self._pushed = not private.pop_mode(self)
        if self._library:
            private.remove_library(self._library)
            self._library = None


def _state_will_be_restored() -> bool:
    return torch.is_inference_mode_enabled() or private.running_node() is not None


private.hide_from_dynamo(RecordingMode.__torch_dispatch__)

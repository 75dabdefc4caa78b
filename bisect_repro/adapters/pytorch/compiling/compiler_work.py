"""Keeps the compiler's own work out of the recording, and our wrappers out of what it compiles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.compiling.inductor.hooks import Inductor
from bisect_repro.adapters.pytorch.compiling.stepping_aside import SteppingAside
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.dispatch import RecordingMode
from bisect_repro.recording.hooking.patches import original_of
from bisect_repro.recording.hooking.switchboard import builds_a_model
from bisect_repro.recording.objects.inert import is_a


class CompilerWork:
    def __init__(
        self, observer: Observer, mode: RecordingMode | None, aside: SteppingAside, inductor: Inductor
    ) -> None:
        self._inductor = inductor
        self._observer = observer
        self._mode = mode
        self._aside = aside

    def install(self) -> None:
        imports = self._observer.context.imports
        for module, name in private.TRACERS:
            imports.when_imported(module, partial(self._stand_aside_for, name))
        imports.when_imported(private.CLASSIFY_VALUE[0], self._show_originals)
        imports.when_imported(private.COMPILING[0], self._ignore_draws_while_compiling)
        if private.COMPILES_BACKWARD_APART:
            imports.when_imported(private.COMPILING_BACKWARD[0], self._ignore_draws_while_compiling_backward)

    def _stand_aside_for(self, name: str, module: ModuleType) -> None:
        if hasattr(module, name):
            self._observer.intercept(module, name, self._trace, wakes=builds_a_model, lasting=True)

    def _trace(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`torch.export` computes no values, and would trace our hooks as part of the model."""
        if not self._observer.listening():
            return original(*args, **kwargs)
        with self._aside.during(self._observer):
            popped = self._mode is not None and private.pop_mode(self._mode)
            try:
                return original(*args, **kwargs)
            finally:
                if self._mode is not None and popped:
                    private.push_mode(self._mode)

    def _show_originals(self, module: ModuleType) -> None:
        _, class_name, name = private.CLASSIFY_VALUE
        self._observer.intercept(getattr(module, class_name), name, _classify_original, lasting=True)

    def _ignore_draws_while_compiling(self, module: ModuleType) -> None:
        _, class_name, name = private.COMPILING
        owner = getattr(module, class_name, None)
        if hasattr(owner, name):
            self._observer.intercept(owner, name, self._compiling, lasting=True)

    def _ignore_draws_while_compiling_backward(self, module: ModuleType) -> None:
        self._observer.intercept(module, private.COMPILING_BACKWARD[1], self._compiling, lasting=True)

    @contextmanager
    def _compiling(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The compiler uses generators only while its cache is cold, which would tell equal runs apart."""
        private.forget_tensor_methods()
        with self._observer.context.generators.pausing(), self._inductor.busy(), original(*args, **kwargs) as entered:
            yield entered


def _classify_original(classify: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Have Dynamo take a wrapper of ours for the built-in function or the method that it stands in for.

    Dynamo knows those by identity. Lifting the patches restores `random.uniform`, but not the script's own reference
    to it, as after `from random import uniform`.
    """
    original = original_of(value)
    # Dynamo reads a Python function's defaults and closure through the script's reference, where it finds the wrapper.
    return classify(builder, value if is_a(original, FunctionType) else original)

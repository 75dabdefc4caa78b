"""Keeps out of the recording what the compiler itself does outside a compiled call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.dispatch import RecordingMode
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.stepping_aside import SteppingAside
from bisect_repro.recording.switchboard import builds_a_model


class CompilerWork:
    def __init__(self, observer: Observer, mode: RecordingMode | None, aside: SteppingAside) -> None:
        self._observer = observer
        self._mode = mode
        self._aside = aside

    def install(self) -> None:
        imports = self._observer.context.imports
        for module, name in private.TRACERS:
            imports.when_imported(module, partial(self._stand_aside_for, name))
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
        watch = self._observer.context.generators
        before, watch.paused = watch.paused, True
        try:
            with original(*args, **kwargs) as entered:
                yield entered
        finally:
            watch.paused = before

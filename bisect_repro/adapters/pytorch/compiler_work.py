"""Keeps out of the recording what the compiler itself does outside a compiled call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.dispatch import RecordingMode
from bisect_repro.adapters.pytorch.observer import Observer


class CompilerWork:
    def __init__(self, observer: Observer, mode: RecordingMode | None, set_paused: Callable[[bool], None]) -> None:
        self._observer = observer
        self._mode = mode
        self._set_paused = set_paused

    def install(self) -> None:
        imports = self._observer.context.imports
        for module, name in private.TRACERS:
            imports.when_imported(module, partial(self._stand_aside_for, name))
        imports.when_imported(private.COMPILING[0], self._ignore_draws_while_compiling)

    def _stand_aside_for(self, name: str, module: ModuleType) -> None:
        """`torch.export` computes no values, and would trace our hooks as part of the model."""
        original = getattr(module, name, None)
        if original is None:
            return

        @wraps(original)
        def trace(*args: Any, **kwargs: Any) -> Any:
            if not self._observer.listening():
                return original(*args, **kwargs)
            self._set_paused(True)
            popped = self._mode is not None and private.pop_mode(self._mode)
            try:
                return original(*args, **kwargs)
            finally:
                if self._mode is not None and popped:
                    private.push_mode(self._mode)
                self._set_paused(False)

        private.hide_from_dynamo(trace)
        self._observer.lasting_patches.replace(module, name, trace)

    def _ignore_draws_while_compiling(self, module: ModuleType) -> None:
        """The compiler uses generators only while its cache is cold, which would tell equal runs apart."""
        _, class_name, name = private.COMPILING
        owner = getattr(module, class_name, None)
        original = getattr(owner, name, None)
        if original is None:
            return
        watch = self._observer.context.generators

        @contextmanager
        def compiling(*args: Any, **kwargs: Any) -> Iterator[Any]:
            # Pausing from another thread would hide the recorded thread's own draws.
            pauses = not watch.paused and self._observer.listening()
            if pauses:
                watch.paused = True
            try:
                with original(*args, **kwargs) as entered:
                    yield entered
            finally:
                if pauses:
                    watch.paused = False

        self._observer.lasting_patches.replace(owner, name, compiling)

"""Launches of Triton's kernels, each recorded under the kernel's own name."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.advice import TRITON_KERNEL, TUNING
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels, Named
from bisect_repro.adapters.pytorch.memory.tensors import capturing_graph
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.adapters.pytorch.ops.dispatch import RecordingMode
from bisect_repro.recording.core.recorder import Reading, scalar_reading
from bisect_repro.trace.events import Kind, Role, Setting, Tag
from bisect_repro.trace.facts import Fact

# An autotuner runs a kernel as often as the clock says, so only the outermost launch is recorded.
_LAUNCHERS = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
    "triton.runtime.autotuner": "Autotuner",
}
_ADDS_IN_ANY_ORDER = re.compile(r"\batomic_(add|cas|xchg)\(")


class TritonLaunches:
    def __init__(self, observer: Observer, kernels: CustomKernels) -> None:
        self._observer = observer
        self._kernels = kernels

    def install(self) -> None:
        for module, launcher in _LAUNCHERS.items():
            self._observer.context.imports.when_imported(module, partial(self._watch, launcher))

    def _watch(self, launcher: str, module: ModuleType) -> None:
        if self._observer.attached and hasattr(module, launcher):
            self._observer.wrap(getattr(module, launcher), "run", self._run)

    def _run(self, original: Callable[..., Any], launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        # Without the mode, it runs inside a custom op, which is recorded as a whole.
        is_seen = observer.recorder.active and isinstance(private.top_mode(), RecordingMode)
        if not is_seen or kwargs.get("warmup"):
            return original(launcher, *args, **kwargs)
        tensors: Named = []
        inputs: list[Reading] = []
        with observer.guard:
            tensors, inputs = self._read_arguments(_function_of(launcher), args, kwargs)
        result = observer.unheard(original, launcher, *args, **kwargs)
        if tensors:
            with observer.guard:
                self._record(launcher, tensors, inputs)
        return result

    def _read_arguments(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Named, list[Reading]]:
        named = [*zip(function.__code__.co_varnames, args, strict=False), *kwargs.items()]
        tensors = [(name, value) for name, value in named if is_tensor(value)]
        if any(capturing_graph(tensor) for _, tensor in tensors):
            return [], []
        numbers = [scalar_reading(name, value) for name, value in named if type(value) in (int, float)]
        return tensors, [*self._observer.look_inside(tensors, Role.INPUT), *numbers]

    def _record(self, launcher: Any, tensors: Named, inputs: list[Reading]) -> None:
        """Nothing says which arguments a kernel writes, so on a device any may be a result."""
        memory, function = self._observer.memory, _function_of(launcher)
        written = [
            (name, tensor)
            for name, tensor in tensors
            if memory.unwritten(tensor) or memory.has_changed(tensor) is not False
        ]
        settings: dict[str, Setting] = {}
        tags = {Tag.CUSTOM}
        if (chosen := getattr(launcher, "best_config", None)) is not None:
            settings[TUNING] = str(chosen)
        if tensors[0][1].is_cuda and _can_race(function):
            settings[Fact.THREADS_FROM] = TRITON_KERNEL
            tags.add(Tag.RACING)
        node = self._observer.stacks.at(sys._getframe())
        site = self._observer.site(Kind.CALL, function.__name__, node.frames)
        site = site._replace(settings=(*site.settings, *settings.items()), tags=frozenset(tags), library=node.library)
        blocks = [memory.block_of(tensor) for _, tensor in tensors]
        self._kernels.record(site, inputs, written, from_model=any(block and block.derived for block in blocks))


def _function_of(launcher: Any) -> FunctionType:
    while not isinstance(launcher, FunctionType):
        launcher = launcher.fn
    return launcher


@lru_cache(maxsize=1024)
def _can_race(function: FunctionType) -> bool:
    return _ADDS_IN_ANY_ORDER.search(inspect.getsource(function)) is not None

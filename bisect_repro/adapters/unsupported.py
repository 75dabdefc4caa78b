"""Stands in for the adapter of a release whose internals have moved. The run goes on, and the capture says so."""

import sys
from types import ModuleType
from typing import Any

from bisect_repro.recording.core.recorder import Reading, Recorder
from bisect_repro.recording.objects.named import array_reading

# Other frameworks import these and leave them idle. Each has a module, and a function in it that says it is in use.
_IN_USE = {"jax": ("jax._src.xla_bridge", "backends_are_initialized")}


class Unsupported:
    def __init__(self, recorder: Recorder, framework: ModuleType, error: Exception) -> None:
        release = f"{framework.__name__} {getattr(framework, '__version__', '')}".strip()
        self._problem = f"{release} is not supported ({type(error).__name__}: {error}), so its work was not recorded."
        self._recorder = recorder
        self._framework = framework.__name__
        self._warned = False

    def attach(self) -> None:
        self._recorder.commits.before.append(self._warn)
        self._warn()

    def _warn(self) -> None:
        module, function = _IN_USE.get(self._framework, ("", ""))
        if not self._warned and getattr(sys.modules.get(module), function, lambda: True)():
            self._warned = True
            self._recorder.gaps.blind_spot(self._problem)
            self._recorder.warn(f"{self._problem} The run goes on.", self._problem)

    def owns(self, value: Any) -> bool:
        return False  # so its tensors are recorded by hand, as NumPy's are

    def reading(self, name: str, tensor: Any) -> Reading:
        return array_reading(name, tensor)

    def name_model(self, model: Any) -> bool:
        return True  # it may be this framework's, and refusing it would end the user's run

    def finish(self) -> None:
        self._warn()

    def detach(self) -> None:
        self._recorder.commits.before.remove(self._warn)

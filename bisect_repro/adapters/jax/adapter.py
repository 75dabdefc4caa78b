"""Chooses between recording JAX and, for a version whose internals we do not know, saying that we cannot."""

import sys
from typing import Any

import jax

from bisect_repro.plan import OpToSave
from bisect_repro.recording.context import Adapter, Context
from bisect_repro.recording.named import array_reading
from bisect_repro.recording.recorder import Reading


def _choose(context: Context) -> Adapter:
    try:
        from bisect_repro.adapters.jax import private
        from bisect_repro.adapters.jax.hooks import Hooks

        private.check()
    except Exception as error:
        return Unsupported(context, f"{type(error).__name__}: {error}")
    return Hooks(context)


FrameworkAdapter = _choose


class Unsupported:
    """It says nothing until JAX has been used, since other frameworks import it and leave it idle."""

    def __init__(self, context: Context, reason: str) -> None:
        self._recorder = context.recorder
        self._reason = reason
        self._warned = False

    def attach(self) -> None:
        self._recorder.on_commit.append(self._warn)

    def _warn(self) -> None:
        started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", lambda: True)
        if not self._warned and started():
            self._warned = True
            text = f"JAX {jax.__version__} is not supported, so its work was not observed ({self._reason})."
            self._recorder.blind_spot(text)
            print(f"bisect-repro: {text} Use JAX 0.10, or record arrays with run.record.", file=sys.stderr)

    def owns(self, value: Any) -> bool:
        return False  # so its arrays are recorded by hand, as NumPy's are

    def reading(self, name: str, tensor: Any) -> Reading:
        return array_reading(name, tensor)

    def name_model(self, model: Any) -> bool:
        return any(kind.__module__.startswith("flax.") for kind in type(model).__mro__)

    def save_op(self, wanted: OpToSave) -> None:
        """No op was recorded."""

    def finish(self) -> None:
        self._warn()

    def detach(self) -> None:
        self._recorder.on_commit.remove(self._warn)

"""`bisect_repro.capture`: recording from inside the user's own loop."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from bisect_repro.errors import UsageError
from bisect_repro.options import DEFAULT_BUDGET, Options, parse_size, parse_steps
from bisect_repro.outputs import check_output
from bisect_repro.recording.named import array_reading, leaves
from bisect_repro.recording.recorder import Reading
from bisect_repro.recording.values import Keep
from bisect_repro.startup.session import Session
from bisect_repro.trace.events import Kind, Site


class Run:
    """A recording in progress. Get one from `bisect_repro.capture`."""

    def __init__(self, path: Path, options: Options, model: Any, force: bool) -> None:
        self.path = path
        self._options = options
        self._model = model
        self._force = force
        self._session: Session | None = None

    def __enter__(self) -> Self:
        if self._session:
            raise UsageError("This capture is already running.")
        check_output(self.path, self._force, "pass force=True")
        self._process = os.getpid()
        self._spool = Path(tempfile.mkdtemp(prefix=".bisect-repro-", dir=self.path.parent))
        part = self._spool / "capture.h5"
        session = self._session = Session(part, self._options, self._spool, from_start=False)
        try:
            session.recorder.commit()
            session.open()
            if self._model is not None and not any(adapter.name_model(self._model) for adapter in session.adapters):
                raise UsageError(f"model must be a model of an imported framework, not {type(self._model).__name__}.")
            os.replace(part, self.path)
        except BaseException:
            self._close("cut short", "it could not start")
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self._close("complete", "")
        else:
            self._close("cut short", f"it ended with {kind.__name__}")

    def _close(self, status: str, reason: str) -> None:
        session, self._session = self._session, None
        if session:
            session.close(status, reason)
            if os.getpid() == self._process:
                shutil.rmtree(self._spool, ignore_errors=True)

    def record(self, name: str, value: Any) -> None:
        """Record an array, a number, or a list or dict of them. A difference in it always counts."""
        session = self._running()
        if not isinstance(name, str) or not name:
            raise UsageError("The name comes first, and must be a string: run.record('logits', logits).")
        recorder = session.recorder
        if not recorder.active:
            return
        readings = [self._reading(session, *leaf) for leaf in leaves(value, name, _is_leaf)]
        try:
            recorder.training_began()
            stack = session.stacks.at(sys._getframe(1)).frames
            session.generators.poll(stack)
            site = Site(Kind.RECORD, name, recorder.phase, (), stack, recorder.scope.module, recorder.scope.model)
            recorder.emit(site, readings, keep=Keep.BATCH)
        except Exception as error:
            recorder.fail(error)

    def _reading(self, session: Session, name: str, value: Any) -> Reading:
        adapter = next((adapter for adapter in session.adapters if adapter.owns(value)), None)
        return adapter.reading(name, value) if adapter else array_reading(name, value)

    def step(self) -> None:
        """End a step. Needed only where no optimizer does it; after an optimizer's update it does nothing."""
        recorder = self._running().recorder
        try:
            recorder.mark_step()
        except Exception as error:
            recorder.fail(error)

    def _running(self) -> Session:
        if self._session is None:
            raise UsageError("The capture is not running. Use it as `with bisect_repro.capture(path) as run:`.")
        return self._session


def _is_leaf(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float | complex) for item in value)
    return not isinstance(value, dict)


def capture(
    path: str | os.PathLike[str],
    *,
    model: Any = None,
    level: str = "ops",
    steps: str | int | range | None = None,
    layers: str | Iterable[str] = (),
    budget: str | int = DEFAULT_BUDGET,
    kernels: bool = False,
    inside: bool = False,
    digest: str = "auto",
    force: bool = False,
) -> Run:
    """Record everything inside a `with` block to an HDF5 file.

    Args:
        path: The file to write.
        model: The model whose `named_modules()` give the layer paths. Models are found without it.
        level: "ops" for every op, "layers" for module boundaries, "steps" for one look at each step.
        steps: The steps to record, such as `range(10, 20)` or "0,100:110". All by default.
        layers: Glob patterns for the layers whose activations and gradients are kept. All by default.
        budget: How many bytes of tensor values to keep, such as "1GB". Beyond it, tensors get sketches.
        kernels: Also record the names of the kernels beneath convolution, RNN, attention and matrix ops.
        inside: Also look inside JAX's and TensorFlow's compiled calls.
        digest: Where to digest tensors: "host", "device", or "auto" for wherever they are.
        force: Replace an existing file.
    """
    patterns = (layers,) if isinstance(layers, str) else tuple(layers)
    options = Options(
        level=level,
        steps=parse_steps(steps),
        layers=patterns,
        budget=parse_size(budget),
        kernels=kernels,
        inside=inside,
        digest=digest,
    )
    return Run(Path(path).absolute(), options, model, force)

"""`bisect_repro.capture`: recording from inside the user's own loop."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from bisect_repro.errors import UsageError
from bisect_repro.options import DEFAULT_BUDGET, Grain, Options, parse_size, parse_steps
from bisect_repro.outputs import (
    check_can_record,
    check_capture_output,
    check_output,
    is_capture_or_empty,
    make_work_folder,
    say,
)
from bisect_repro.plan import for_rank, further_name
from bisect_repro.recording.statements.storing import add_statements
from bisect_repro.source.notes import add_source_notes
from bisect_repro.startup import process
from bisect_repro.startup.endings import describe_error
from bisect_repro.startup.recording import Recording
from bisect_repro.startup.scribe import Scribe
from bisect_repro.startup.session import Session
from bisect_repro.trace.events import Phase
from bisect_repro.trace.journal import append_note
from bisect_repro.trace.notes import End


class Run:
    """A recording in progress. Get one from `bisect_repro.capture`.

    A value is an array of any framework, a number, or lists, tuples, dicts and dataclasses of them.
    """

    def __init__(
        self, path: Path | None, options: Options, model: Any = None, force: bool = False, *, joins: bool = True
    ) -> None:
        self.path = path
        self._options = options
        self._model = model
        self._force = force
        self._joins = joins
        self._running = False
        self._own_session: Session | None = None
        self._scribe: Scribe | None = None
        self._end_statements: Callable[[], object] = tuple

    def __enter__(self) -> Self:
        if self._running:
            raise UsageError("This capture is already running.")
        if self._joins and process.launched:
            if self.path:
                say(f"{self.path.name} is not written: this run has its own output.")
            process.launched[-1].start_again()
            self._record_into(process.launched[-1].recording_here())
        elif self.path:
            self._open(self.path)
        self._running = True
        return self

    def _open(self, path: Path) -> None:
        check_can_record()
        check_output(path)
        self._process = os.getpid()
        self._spool = make_work_folder(path)
        part = self._spool / "capture.h5"
        session = self._own_session = Session(part, self._options, self._spool, from_start=False)
        try:
            session.first.recorder.commits.now()
            session.open()
            self._record_into(session.first)
            self.path = for_rank(path, session.first.recorder.training.find_rank()[0])
            check_capture_output(self.path, self._force, "pass force=True")
            os.replace(part, self.path)
            self._end_statements = session.record_statements()
        except BaseException:
            self._close("cut short", "it could not start")
            raise

    def _record_into(self, recording: Recording) -> None:
        if self._model is not None and not any(adapter.name_model(self._model) for adapter in recording.adapters):
            raise UsageError(f"model must be a model of an imported framework, not {type(self._model).__name__}.")
        self._scribe = Scribe(recording)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        reason = describe_error(error)
        if self._scribe and not self._own_session:
            process.ending.block_ended(reason)
        self._close("cut short" if reason else "complete", reason)

    def __deepcopy__(self, _: object) -> Self:
        """A model that keeps its run as an attribute can be copied, and the copy records into the same run."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """An unpickled run records nothing."""
        return vars(self) | {"_model": None, "_own_session": None, "_scribe": None, "_end_statements": tuple}

    def _close(self, status: str, reason: str) -> None:
        session, self._own_session = self._own_session, None
        has_begun = self._running
        self._running, self._scribe = False, None
        if session:
            self._end_statements()
            session.close(status, reason)
            if os.getpid() == self._process:
                if has_begun:
                    self._complete(session)
                shutil.rmtree(self._spool, ignore_errors=True)

    def _complete(self, session: Session) -> None:
        """Do for the closed captures what the launcher does for a command's."""
        assert self.path is not None
        captures = [self.path, *self._keep_threads(session)]
        for capture in captures:
            add_source_notes(capture, session.stacks.full_name)
        if self._options.lines:
            add_statements(captures, self._spool)

    def _keep_threads(self, session: Session) -> list[Path]:
        """Move the recordings of the threads that the block started to their places beside its own."""
        assert self.path is not None
        candidates = (further_name(self.path, "thread", number) for number in itertools.count(2))
        free = (name for name in candidates if not os.path.lexists(name) or (self._force and is_capture_or_empty(name)))
        names = []
        for recording, name in zip(session.with_a_model(), free, strict=False):
            names.append(name.name)
            with contextlib.suppress(OSError):  # a comparison then says that it is missing
                os.replace(recording.path, name)
        if names:
            append_note(self.path, End(other_processes=names))
        return [self.path.with_name(name) for name in names]

    def record(
        self, name: str, value: Any, *, inputs: Mapping[str, Any] | None = None, phase: str | None = None
    ) -> None:
        """Record a result. A difference in it always counts.

        Args:
            inputs: What it was computed from, by name: arrays, numbers such as a learning rate, and strings.
            phase: "setup", "data", "forward", "backward" or "optimizer", for the report.
        """
        _check_name("record", name)
        if not (inputs is None or isinstance(inputs, Mapping)):
            raise UsageError(f"inputs must be a dict, as in run.record({name!r}, y, inputs={{'x': x, 'w': w}}).")
        if phase is not None and phase not in list(Phase):
            raise UsageError(f"Unknown phase {phase!r}. Choose setup, data, forward, backward or optimizer.")
        if scribe := self._listening():
            scribe.record(name, value, inputs or {}, Phase(phase) if phase else None)

    def data(self, name: str, value: Any) -> None:
        """Record values that come from outside the model, such as a batch, with one sample to a row."""
        _check_name("data", name)
        if scribe := self._listening():
            scribe.data(name, value)

    def state(self, name: str, value: Any) -> None:
        """Record what one step leaves for the next: recurrent state, running statistics, an optimizer's moments."""
        _check_name("state", name)
        if scribe := self._listening():
            scribe.look("state", name, value)

    def parameters(self, value: Any) -> None:
        """Record the weights as they stand, such as before the first step."""
        if scribe := self._listening():
            scribe.look("parameters", "", value)

    def gradients(self, value: Any) -> None:
        """Record the weights' gradients, under the same keys as the weights."""
        if scribe := self._listening():
            scribe.look("gradients", "", value)

    def config(self, **values: Any) -> None:
        """Note hyperparameters. One that differs is blamed only once a recorded value differs too."""
        if scribe := self._listening():
            scribe.config(values)

    def step(self, parameters: Any = None) -> None:
        """End a step, and record the updated weights if they are given.

        Needed only where no optimizer ends the steps; after an optimizer's update it starts no further step.
        """
        if parameters is not None and (scribe := self._listening()):
            scribe.look("step", "", parameters)
        if scribe := self._started():
            scribe.step()

    def _listening(self) -> Scribe | None:
        scribe = self._started()
        return scribe if scribe and scribe.active else None

    def _started(self) -> Scribe | None:
        if not self._running:
            raise UsageError("The capture is not running. Use it as `with bisect_repro.capture(path) as run:`.")
        return self._scribe


def record_result(run: Run, value: Any) -> None:
    """Record the arrays and numbers in what a function returned, and pass over models, text and the like."""
    if scribe := run._listening():
        scribe.record_readable("result", value)


def _check_name(method: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise UsageError(f"The name comes first, and must be a string: run.{method}('x', x).")


def capture(
    path: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    level: str = "ops",
    steps: str | int | range | None = None,
    layers: str | Iterable[str] = (),
    budget: str | int = DEFAULT_BUDGET,
    kernels: bool = False,
    inside: bool = False,
    lines: bool = False,
    digest: str = "auto",
    force: bool = False,
) -> Run:
    """Record everything inside a `with` block to an HDF5 file.

    Under `bisect-repro capture` or `bisect-repro check`, the block adds to that command's recording instead, and
    that command's output and options apply.

    Args:
        path: The file to write. With none, the block records only under one of those commands. In a distributed
            run, rank 1 writes a.rank1.h5 beside a.h5.
        model: The model whose `named_modules()` give the layer paths. Models are found without it.
        level: "ops" for every op, "layers" for module boundaries, "steps" for only whole steps.
        steps: The steps to record, such as `range(10, 20)` or "0,100:110". All by default.
        layers: Glob patterns for the layers whose activations and gradients are kept. All by default.
        budget: How many bytes of tensor values to keep, such as "1GB". Beyond it, tensors get sketches.
        kernels: Also record the names of the kernels beneath convolution, RNN, attention and matrix ops.
        inside: Also look inside JAX's and TensorFlow's compiled calls.
        lines: Also record your own statements, to find a line outside the framework.
        digest: Where to digest tensors: "host", "device", or "auto" for wherever they are.
        force: Replace an existing capture. Any other file is left alone.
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
        lines=Grain() if lines else None,
    )
    return Run(None if path is None else Path(path).absolute(), options, model, force)

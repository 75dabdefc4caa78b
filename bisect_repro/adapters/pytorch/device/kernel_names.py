"""The names of the kernels beneath an op, through the profiler. No getter tells which algorithm cuDNN chose."""

import itertools
import json
import tempfile
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.device.streams import capturing
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.trace.layout import Form

TraceEvent = Mapping[str, Any]


_MAX_WAITING = 4096  # ops; the profiler is then read and started again, which bounds its memory


class ProfilerTrace:
    def __init__(self, events: Iterable[TraceEvent]) -> None:
        self._timed = sorted((event for event in events if event.get("ph") == "X"), key=lambda event: event["ts"])
        self._starts = [event["ts"] for event in self._timed]
        self._kernels = {_correlation(event): event["name"] for event in self._timed if _category(event) == "kernel"}
        self.labels = [event for event in self._timed if _category(event) == "user_annotation"]

    def kernels_beneath(self, op: TraceEvent, *, on_gpu: bool) -> list[str]:
        """The kernels that an op launched on a GPU, in order, or the ops beneath it on a CPU.

        A kernel runs later and on another timeline, so it is joined to its op through the launch call's correlation id.
        """
        end, thread = op["ts"] + op["dur"], (op.get("pid"), op.get("tid"))
        meanwhile = self._timed[bisect_left(self._starts, op["ts"]) : bisect_right(self._starts, end)]
        on_its_thread = [event for event in meanwhile if (event.get("pid"), event.get("tid")) == thread]
        inside = [event for event in on_its_thread if event is not op and event["ts"] + event["dur"] <= end]
        if not on_gpu:
            return [event["name"] for event in inside if _category(event) in ("cpu_op", "operator")]
        launches = [event for event in inside if _category(event) in ("cuda_runtime", "cuda_driver", "runtime")]
        return [self._kernels[launch] for launch in map(_correlation, launches) if launch in self._kernels]


def _category(event: TraceEvent) -> str:
    return str(event.get("cat", "")).lower()


def _correlation(event: TraceEvent) -> object:
    return event.get("args", {}).get("correlation")


class KernelNames:
    """Profiles a window of steps as a whole, with a label around each convolution, RNN, attention and matrix op.

    The profiler belongs to the thread that starts it, and autograd lends it to its own threads.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._profiler: profile | None = None
        self._sees_gpu = False
        self._labels = itertools.count()
        self._running: dict[int, tuple[str, bool]] = {}  # by thread, an op's label and whether it is on a GPU
        self._waiting: dict[str, tuple[int, bool]] = {}  # by label, the same with its event
        self._is_starting = False

    def install(self) -> None:
        self._recorder.steps.on_begin.append(self._step_began)
        self._recorder.before_ending.append(self.stop)
        self._observer.context.on_fork.append(self._waiting.clear)
        for owner, name in private.START_PROFILER:
            self._observer.wrap(owner, name, self._make_way)

    def _make_way(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only one profiler can run, and the script's comes first."""
        if not self._is_starting:
            self.stop()
        return original(*args, **kwargs)

    def _step_began(self) -> None:
        if not self._recorder.active or len(self._waiting) >= _MAX_WAITING:
            self.stop()

    def run(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._running.pop(get_ident(), None)
        on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in args)
        if capturing() or (self._profiler is None and private.profiler_running()):
            self._recorder.gaps.blind_spot(
                "Kernel names were not recorded under the script's own profiler or CUDA graph."
            )
            return op(*args, **kwargs)
        if self._profiler is None or (on_gpu and not self._sees_gpu):
            self._start(on_gpu)
        if self._profiler is None:
            return op(*args, **kwargs)
        label = f"bisect-repro op {next(self._labels)}"
        self._running[get_ident()] = label, on_gpu
        with torch.profiler.record_function(label):
            return op(*args, **kwargs)

    def attach(self, event: int) -> None:
        if running := self._running.pop(get_ident(), None):
            label, on_gpu = running
            self._waiting[label] = event, on_gpu

    def _may_switch_profiler(self) -> bool:
        """Autograd puts a thread's profiler back after each node. Stopping one waits, which breaks a CUDA graph."""
        return self._observer.on_own_thread() and not private.in_backward() and not capturing()

    def _start(self, on_gpu: bool) -> None:
        if not self._may_switch_profiler():
            return
        self.stop()
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        self._is_starting = True
        with self._harmless():
            profiler = profile(activities=activities)
            profiler.start()
            self._profiler, self._sees_gpu = profiler, on_gpu
        self._is_starting = False

    def stop(self) -> None:
        if self._profiler is None or not self._may_switch_profiler():
            return
        profiler, self._profiler = self._profiler, None
        with self._harmless():
            profiler.stop()
            self._keep_names(profiler)
        self._waiting.clear()

    def _keep_names(self, profiler: profile) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(path))
            trace = ProfilerTrace(json.loads(path.read_text())["traceEvents"])
        for label in trace.labels:
            event, on_gpu = self._waiting.get(label["name"], (None, False))
            # Without CUPTI no GPU kernel is listed, and two empty lists would read as the same algorithm.
            if event is not None and (names := "\n".join(trace.kernels_beneath(label, on_gpu=on_gpu))):
                self._recorder.writer.keep(event, 0, Form.KERNELS, np.frombuffer(names.encode(), np.uint8))

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """The profiler's warnings and errors are ours, not the script's."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._recorder.fail(error)

"""The names of the kernels beneath an op, through the profiler. No getter tells which algorithm cuDNN chose."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.device_streams import capturing
from bisect_repro.recording.recorder import Recorder
from bisect_repro.trace.layout import Form

TraceEvent = Mapping[str, Any]


def kernels_beneath(events: Iterable[TraceEvent], op: TraceEvent, *, on_gpu: bool) -> list[str]:
    """The kernels that an op launched on a GPU, in order, or the ops beneath it on a CPU.

    A kernel runs later and on another timeline, so it is joined to its op through the launch call's correlation id.
    """
    timed = sorted((event for event in events if event.get("ph") == "X"), key=lambda event: event["ts"])
    inside = [
        event
        for event in timed
        if event is not op
        and (event.get("pid"), event.get("tid")) == (op.get("pid"), op.get("tid"))
        and op["ts"] <= event["ts"] <= event["ts"] + event["dur"] <= op["ts"] + op["dur"]
    ]
    if not on_gpu:
        return [event["name"] for event in inside if _category(event) in ("cpu_op", "operator")]
    launches = [
        _correlation(event) for event in inside if _category(event) in ("cuda_runtime", "cuda_driver", "runtime")
    ]
    kernels = {_correlation(event): event["name"] for event in timed if _category(event) == "kernel"}
    return [kernels[launch] for launch in launches if launch in kernels]


def _category(event: TraceEvent) -> str:
    return str(event.get("cat", "")).lower()


def _correlation(event: TraceEvent) -> object:
    return event.get("args", {}).get("correlation")


class KernelNames:
    """Profiles each convolution, RNN, attention and matrix op on its own. That is slow, so it is an option."""

    _LABEL = "bisect-repro op"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._finished: dict[int, tuple[profile, bool]] = {}  # by thread, with whether the op ran on a GPU

    def run(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._finished.pop(get_ident(), None)
        if private.profiler_running() or capturing():
            self._recorder.gaps.blind_spot(
                "Kernel names were not recorded under the script's own profiler or CUDA graph."
            )
            return op(*args, **kwargs)
        on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in args)
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        profiling = ExitStack()
        with self._harmless():
            self._finished[get_ident()] = profiling.enter_context(profile(activities=activities)), on_gpu
            profiling.enter_context(torch.profiler.record_function(self._LABEL))
        try:
            return op(*args, **kwargs)
        finally:
            with self._harmless():
                profiling.close()

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """The profiler's warnings and errors are ours, not the script's."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._recorder.fail(error)

    def attach(self, event: int) -> None:
        profiled, on_gpu = self._finished.pop(get_ident(), (None, False))
        if profiled is None:
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            profiled.export_chrome_trace(str(path))
            events = json.loads(path.read_text())["traceEvents"]
        label = next(
            item for item in events if item.get("name") == self._LABEL and _category(item) == "user_annotation"
        )
        # Without CUPTI no GPU kernel is listed, and two empty lists would read as the same algorithm.
        if names := "\n".join(kernels_beneath(events, label, on_gpu=on_gpu)):
            self._recorder.writer.keep(event, 0, Form.KERNELS, np.frombuffer(names.encode(), np.uint8))

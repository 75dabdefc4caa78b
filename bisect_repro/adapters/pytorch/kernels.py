"""The names of the kernels beneath an op, through the profiler. No getter tells which algorithm cuDNN chose."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from bisect_repro.adapters.pytorch import private
from bisect_repro.recording.recorder import Recorder
from bisect_repro.trace.layout import Form

TraceEvent = Mapping[str, Any]


def kernels_beneath(events: Iterable[TraceEvent], op: TraceEvent) -> list[str]:
    """The device kernels that an op launched, in order, or the ops beneath it if it launched none.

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
    launches = [
        _correlation(event) for event in inside if _category(event) in ("cuda_runtime", "cuda_driver", "runtime")
    ]
    kernels = {_correlation(event): event["name"] for event in timed if _category(event) == "kernel"}
    launched = [kernels[launch] for launch in launches if launch in kernels]
    return launched or [event["name"] for event in inside if _category(event) in ("cpu_op", "operator")]


def _category(event: TraceEvent) -> str:
    return str(event.get("cat", "")).lower()


def _correlation(event: TraceEvent) -> object:
    return event.get("args", {}).get("correlation")


class KernelNames:
    """Profiles each convolution, RNN, attention and matrix op on its own. That is slow, so it is an option."""

    _LABEL = "bisect-repro op"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._profile: profile | None = None

    def run(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._profile = None
        on_gpu = torch.cuda.is_initialized()
        if private.profiler_running() or (on_gpu and torch.cuda.is_current_stream_capturing()):
            self._recorder.blind_spot("Kernel names were not recorded under the script's own profiler or CUDA graph.")
            return op(*args, **kwargs)
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch.profiler")
            with profile(activities=activities) as self._profile, torch.profiler.record_function(self._LABEL):
                return op(*args, **kwargs)

    def attach(self, event: int) -> None:
        if self._profile is None:
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            events = json.loads(path.read_text())["traceEvents"]
        label = next(
            item for item in events if item.get("name") == self._LABEL and _category(item) == "user_annotation"
        )
        names = "\n".join(kernels_beneath(events, label))
        self._recorder.writer.keep(event, 0, Form.KERNELS, np.frombuffer(names.encode(), np.uint8))

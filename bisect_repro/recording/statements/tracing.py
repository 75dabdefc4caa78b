"""Has Python report the calls, the lines and the returns of the user's code."""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol, cast

from bisect_repro.recording.hooking.patches import Patches

TraceFunction = Callable[[FrameType, str, Any], Any]

_TOOLS = (4, 3)  # the ids in `sys.monitoring` that no debugger, coverage tool or profiler is meant to take


class Listener(Protocol):
    def is_own(self, file: str) -> bool: ...

    def wants(self, code: CodeType) -> bool: ...

    def entered(self, frame: FrameType) -> bool:
        """A function begins or resumes. Returns whether its lines are wanted."""

    def at_line(self, frame: FrameType, line: int) -> bool:
        """Returns False if this line is not wanted until every line is asked for again."""

    def left(self, frame: FrameType, result: Any) -> None: ...


class Monitoring:
    """For Python 3.12 and later. A library's code is asked about once, and then runs at full speed."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._monitoring = vars(sys)["monitoring"]
        self._tool = next(tool for tool in _TOOLS if self._monitoring.get_tool(tool) is None)
        self._watched: list[CodeType] = []

    def start(self, running: list[FrameType]) -> None:
        """`running` are frames of the user's that have already begun, from the outside in."""
        monitoring, events = self._monitoring, self._monitoring.events
        monitoring.use_tool_id(self._tool, "bisect-repro")
        callbacks: dict[int, Callable[..., Any]] = {
            **dict.fromkeys((events.PY_START, events.PY_RESUME), self._entered),
            events.LINE: self._at_line,
            **dict.fromkeys((events.PY_RETURN, events.PY_YIELD), self._left),
            events.PY_UNWIND: self._unwound,
        }
        for event, callback in callbacks.items():
            monitoring.register_callback(self._tool, event, callback)
        monitoring.set_events(self._tool, events.PY_START | events.PY_RESUME | events.PY_UNWIND)
        for frame in running:
            self._watch(frame)

    def stop(self) -> None:
        self._monitoring.set_events(self._tool, 0)
        for code in self._watched:
            self._monitoring.set_local_events(self._tool, code, 0)
        self._monitoring.restart_events()
        self._monitoring.free_tool_id(self._tool)

    def report_every_line_again(self) -> None:
        self._monitoring.restart_events()

    @property
    def callbacks(self) -> list[Callable[..., Any]]:
        return [self._entered, self._at_line, self._left, self._unwound]

    def _entered(self, code: CodeType, _: int) -> Any:
        if not self._listener.wants(code):
            return self._monitoring.DISABLE
        return self._watch(sys._getframe(1))

    def _watch(self, frame: FrameType) -> None:
        monitoring, events = self._monitoring, self._monitoring.events
        if self._listener.entered(frame) and not monitoring.get_local_events(self._tool, frame.f_code):
            self._watched.append(frame.f_code)
            monitoring.set_local_events(self._tool, frame.f_code, events.LINE | events.PY_RETURN | events.PY_YIELD)

    def _at_line(self, _: CodeType, line: int) -> Any:
        return None if self._listener.at_line(sys._getframe(1), line) else self._monitoring.DISABLE

    def _left(self, _: CodeType, offset: int, result: Any) -> None:
        self._listener.left(sys._getframe(1), result)

    def _unwound(self, _: CodeType, offset: int, error: BaseException) -> None:
        self._listener.left(sys._getframe(1), None)


class SharedTrace:
    """For Python 3.11, where a thread has one trace function. A debugger's or coverage.py's is called from ours."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._patches = Patches()
        self._theirs = threading.local()
        self._set_trace = sys.settrace
        self._trace = self._make_trace()

    def start(self, running: list[FrameType]) -> None:
        """`running` are frames of the user's that have already begun, from the outside in."""
        os.environ.setdefault("COVERAGE_CORE", "pytrace")  # its tracer in C would push ours out
        self._share(cast(TraceFunction, sys.gettrace()))
        self._patches.replace(sys, "settrace", lambda function: self._share(function))
        self._patches.replace(sys, "gettrace", lambda: getattr(self._theirs, "trace", None))
        begin_thread = vars(threading.Thread)["_bootstrap_inner"]

        def begin_traced(thread: threading.Thread) -> None:
            self._set_trace(self._trace)
            begin_thread(thread)

        self._patches.replace(threading.Thread, "_bootstrap_inner", begin_traced)
        for frame in running:
            if self._listener.entered(frame):
                frame.f_trace = self._beside(frame.f_trace, self._in_frame)

    def stop(self) -> None:
        self._patches.remove()
        self._set_trace(getattr(self._theirs, "trace", None))

    def report_every_line_again(self) -> None:
        """A trace function is told of every line anyway."""

    def _share(self, function: TraceFunction | None) -> None:
        self._theirs.trace = function
        self._set_trace(self._trace if function is None else self._trace_for_both)

    def _make_trace(self) -> TraceFunction:
        """Python calls this for every function of every library, so it does as little as it can."""
        listener, unwanted = self._listener, set[str]()

        def in_frame(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line":
                listener.at_line(frame, frame.f_lineno)
            elif event == "return":
                listener.left(frame, argument)

        def trace(frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
            if frame.f_code.co_filename in unwanted:
                return None
            if not listener.is_own(frame.f_code.co_filename):
                unwanted.add(frame.f_code.co_filename)
            return in_frame if listener.wants(frame.f_code) and listener.entered(frame) else None

        self._in_frame = in_frame
        return trace

    def _trace_for_both(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        theirs: TraceFunction | None = self._theirs.trace(frame, event, argument)
        return self._beside(theirs, self._trace(frame, event, argument))

    def _beside(self, theirs: TraceFunction | None, ours: TraceFunction | None) -> TraceFunction | None:
        """One function for a frame. Theirs stops as soon as they end their tracing, though ours goes on."""

        def in_frame(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal theirs
            if ours:
                ours(frame, event, argument)
            if theirs and self._theirs.trace:
                theirs = theirs(frame, event, argument) or theirs

        return in_frame if theirs else ours

    @property
    def callbacks(self) -> list[Callable[..., Any]]:
        return [self._trace, self._in_frame]


def tracer_for(listener: Listener) -> Monitoring | SharedTrace:
    return Monitoring(listener) if hasattr(sys, "monitoring") else SharedTrace(listener)

"""A clock that gives every run the same times, with which an experiment tells a time from a result."""

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from bisect_repro.plan import Clock
from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.recording.hooking.imports import ImportWatcher
from bisect_repro.recording.hooking.patches import Patches

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")


class SteadyClock:
    """The standard library keeps the real time, by which it waits. Only `logging` and `timeit` never wait."""

    def __init__(self, clock: Clock, stacks: Stacks) -> None:
        self._start, self._tick = clock
        self._stacks = stacks
        self._readings: Counter[tuple[int, str]] = Counter()
        self._patches = Patches()

    def install(self, imports: ImportWatcher) -> None:
        os.environ.setdefault("SOURCE_DATE_EPOCH", str(int(self._start)))  # for the dates in documents and archives
        for name in _CLOCKS:
            start = self._start if name == "time" else 0.0
            self._patches.replace(time, name, partial(self._read, getattr(time, name), start, float))
            in_nanoseconds = partial(self._read, getattr(time, f"{name}_ns"), start, _nanoseconds)
            self._patches.replace(time, f"{name}_ns", in_nanoseconds)
        imports.when_imported("datetime", self._hold_dates)
        imports.when_imported("logging", self._hold_start_of_logging)

    def _hold_start_of_logging(self, module: ModuleType) -> None:
        """`relativeCreated` counts from this time, which is in nanoseconds since Python 3.13."""
        is_in_nanoseconds = isinstance(getattr(module, "_startTime", None), int)
        self._patches.replace(module, "_startTime", _nanoseconds(self._start) if is_in_nanoseconds else self._start)

    def _hold_dates(self, module: ModuleType) -> None:
        def now(kind: Any, tz: Any = None) -> Any:
            passed = self._next(sys._getframe(1))
            return kind.fromtimestamp(time.time() if passed is None else self._start + passed, tz)

        self._patches.replace(module.datetime, "now", classmethod(now))

    def _read(self, real: Callable[[], float], start: float, convert: Callable[[float], float]) -> float:
        passed = self._next(sys._getframe(1))
        return real() if passed is None else convert(start + passed)

    def _next(self, caller: FrameType) -> float | None:
        """The seconds that have passed for a caller, or None if it gets the real time.

        Each library has a count of its own, since one that polls reads the clock as often as it has time to.
        """
        owner = self._stacks.owner(caller.f_code.co_filename)
        only_measures = caller.f_globals.get("__name__") == "logging" or caller.f_code.co_filename == "<timeit-src>"
        if owner not in (Owner.USER, Owner.LIBRARY) and not only_measures:
            return None
        package = "" if owner is Owner.USER else str(caller.f_globals.get("__name__")).partition(".")[0]
        reader = threading.get_ident(), package
        self._readings[reader] += 1
        return self._tick * self._readings[reader]


def _nanoseconds(seconds: float) -> int:
    whole, fraction = divmod(seconds, 1)
    return int(whole) * 10**9 + int(fraction * 1e9)

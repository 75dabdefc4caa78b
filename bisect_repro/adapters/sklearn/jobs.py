"""Keeps the work of `n_jobs` out of the recording, in this process and in joblib's workers."""

from collections.abc import Callable
from typing import Any

from sklearn.utils.parallel import Parallel

from bisect_repro.adapters.sklearn import private
from bisect_repro.adapters.sklearn.calls import Calls
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.trace.events import Missing


class Jobs:
    def __init__(self, observer: Observer, calls: Calls, after_workers: Callable[[], None]) -> None:
        self._observer = observer
        self._calls = calls
        self._after_workers = after_workers
        self._running_in_turn = 0  # how many `Parallel` calls are running their tasks in this thread

    def install(self) -> None:
        self._observer.wrap(Parallel, "__call__", self._parallel)
        self._observer.wrap(private.Task, "__call__", self._task)

    def _parallel(self, original: Callable[..., Any], parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
        observer, work, workers = self._observer, self._calls.open, 1
        if observer.forked:
            return observer.unheard(original, parallel, *args, **kwargs)
        with observer.guard:
            workers = private.worker_count(parallel)
        if workers > 1:
            return self._in_workers(workers, original, parallel, *args, **kwargs)
        if work and not work.shows_inner_calls and observer.is_alone:
            return observer.unwatched(original, parallel, *args, **kwargs)
        self._running_in_turn += 1
        try:
            return original(parallel, *args, **kwargs)
        finally:
            self._running_in_turn -= 1

    def _in_workers(self, workers: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        observer, work = self._observer, self._calls.open
        with observer.guard:
            if work:
                work.workers = max(work.workers, workers)
            elif observer.is_alone and observer.is_called_by_user():  # no recorded call gets the results
                observer.recorder.gaps.missing(Missing.WORKER, observer.stack())
        result = observer.unwatched(original, *args, **kwargs)
        with observer.guard:
            self._after_workers()
        return result

    def _task(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A task that no `Parallel` of this thread is running has come to a worker."""
        if self._running_in_turn:
            return original(*args, **kwargs)
        if self._observer.forked:
            return self._observer.unheard(original, *args, **kwargs)
        return self._observer.unwatched(original, *args, **kwargs)

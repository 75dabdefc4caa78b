"""Keeps the work of `n_jobs` out of the recording, in this process and in joblib's workers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sklearn.utils.parallel import Parallel

from bisect_repro.adapters.sklearn import private
from bisect_repro.adapters.sklearn.calls import Calls, Original
from bisect_repro.trace.events import Missing

_END = object()


class _InTurn(threading.local):
    depth = 0  # how many `Parallel` calls may be running their tasks in this thread


class Jobs:
    """The hooks of one thread. Those of the first also get the calls of threads that have no recording."""

    def __init__(self, calls: Calls, after_workers: Callable[[], None]) -> None:
        self._calls = calls
        self._observer = calls.observer
        self._after_workers = after_workers
        self._in_turn = calls.observer.context.shared.get(_InTurn, _InTurn)

    def install(self) -> None:
        self._observer.intercept(Parallel, "__call__", self._parallel)
        self._observer.intercept(private.Task, "__call__", self._task)

    def _parallel(self, original: Original, parallel: Any, /, iterable: Iterable[Any]) -> Any:
        observer, work, workers = self._observer, self._calls.open, 1
        if not observer.listening():
            return self._run_in_turn(original, parallel, iterable)
        if observer.forked:
            return observer.unheard(original, parallel, iterable)
        with observer.guard:
            workers = private.worker_count(parallel)
        if workers > 1:
            self._note_workers(workers)
            return self._run_in_workers(original, parallel, iterable)
        if work and not work.shows_inner_calls and observer.is_alone:
            return observer.unwatched(original, parallel, iterable)
        return self._run_in_turn(original, parallel, iterable)

    def _run_in_turn(self, original: Original, parallel: Any, tasks: Iterable[Any]) -> Any:
        self._in_turn.depth += 1
        try:
            return original(parallel, tasks)
        finally:
            self._in_turn.depth -= 1

    def _note_workers(self, workers: int) -> None:
        observer, calls = self._observer, self._calls
        with observer.guard:
            if calls.open:
                calls.open.workers = max(calls.open.workers, workers)
            elif observer.is_alone and observer.is_called_by_user():  # no recorded call gets the results
                observer.recorder.gaps.missing(Missing.WORKER, observer.stack())

    def _run_in_workers(self, original: Original, parallel: Any, tasks: Iterable[Any]) -> Any:
        result = self._observer.unwatched(original, parallel, self._made_as_jobs(iter(tasks)))
        with self._observer.guard:
            self._after_workers()
        return result

    def _made_as_jobs(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """joblib asks for each task, and so for each fold of a splitter, in whichever thread is free."""
        while (task := self._observer.as_a_job(next, tasks, _END)) is not _END:
            yield task

    def _task(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """A task that no `Parallel` of this thread is running has come to a worker."""
        if self._in_turn.depth:
            return original(*args, **kwargs)
        return self._observer.as_a_job(original, *args, **kwargs)

"""Keeps the work of `n_jobs` out of the recording, in this process and in joblib's workers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sklearn.utils.parallel import Parallel

from bisect_repro.adapters.sklearn import private
from bisect_repro.adapters.sklearn.calls import Calls
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.routing import Original, Router
from bisect_repro.trace.events import Missing

_END = object()


class _InTurn(threading.local):
    depth = 0  # how many `Parallel` calls may be running their tasks in this thread


class Jobs:
    def __init__(self, first: Observer, router: Router, after_workers: Callable[[], None]) -> None:
        self._first = first
        self._router = router
        self._after_workers = after_workers
        self._in_turn = _InTurn()

    def install(self) -> None:
        self._first.intercept(Parallel, "__call__", self._parallel)
        self._first.intercept(private.Task, "__call__", self._task)

    def _parallel(self, original: Original, parallel: Any, /, iterable: Iterable[Any]) -> Any:
        calls = self._router.listener()
        if calls is None:
            return self._run_in_turn(original, parallel, iterable)
        observer, work, workers = calls.observer, calls.open, 1
        if observer.forked:
            return observer.unheard(original, parallel, iterable)
        with observer.guard:
            workers = private.worker_count(parallel)
        if workers > 1:
            self._note_workers(calls, workers)
            return self._run_in_workers(observer, original, parallel, iterable)
        if work and not work.shows_inner_calls and observer.is_alone:
            return observer.unwatched(original, parallel, iterable)
        return self._run_in_turn(original, parallel, iterable)

    def _run_in_turn(self, original: Original, parallel: Any, tasks: Iterable[Any]) -> Any:
        self._in_turn.depth += 1
        try:
            return original(parallel, tasks)
        finally:
            self._in_turn.depth -= 1

    def _note_workers(self, calls: Calls, workers: int) -> None:
        observer = calls.observer
        with observer.guard:
            if calls.open:
                calls.open.workers = max(calls.open.workers, workers)
            elif observer.is_alone and observer.is_called_by_user():  # no recorded call gets the results
                observer.recorder.gaps.missing(Missing.WORKER, observer.stack())

    def _run_in_workers(self, observer: Observer, original: Original, parallel: Any, tasks: Iterable[Any]) -> Any:
        result = observer.unwatched(original, parallel, self._made_as_jobs(iter(tasks)))
        with observer.guard:
            self._after_workers()
        return result

    def _made_as_jobs(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """joblib asks for each task, and so for each fold of a splitter, in whichever thread is free."""
        while (task := self._first.as_a_job(next, tasks, _END)) is not _END:
            yield task

    def _task(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """A task that no `Parallel` of this thread is running has come to a worker."""
        if self._in_turn.depth:
            return original(*args, **kwargs)
        return self._first.as_a_job(original, *args, **kwargs)

"""Hooks each function once for all threads, and sends a call to the recording of the thread that makes it.

There are about a thousand such functions, so a thread's recording cannot afford hooks of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from bisect_repro.adapters.sklearn import catalog
from bisect_repro.adapters.sklearn.arguments import Signature
from bisect_repro.adapters.sklearn.calls import Calls
from bisect_repro.adapters.sklearn.kinds import ClassFacts, is_estimator
from bisect_repro.adapters.sklearn.makers import Makers
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.recording.hooks import Hook
from bisect_repro.recording.threads import Task, Work

Original = Callable[..., Any]


class Router:
    def __init__(self, first: Observer) -> None:
        self.makers = Makers(first)
        self._first = first
        self._threads = first.context.threads
        self._calls: dict[Task | None, Calls] = {}

    def add(self, observer: Observer) -> Calls:
        """Begin to send the calls of one more thread to its recording."""
        calls = self._calls[observer.task] = Calls(observer, self.makers)
        return calls

    def listener(self) -> Calls | None:
        """What records the calling thread, if anything does at this moment."""
        calls = self._calls.get(self._threads.here.task)
        return calls if calls and calls.observer.listening() else None

    def has_a_model(self) -> bool:
        """Whether any thread's recording has one."""
        return any(calls.observer.recorder.training.has_begun for calls in list(self._calls.values()))

    def hook_for_method(self, name: str, function: Original) -> Hook:
        if name == "__init__":
            return self.makers.construct
        signature = Signature(function, is_method=True)
        if name == "split":
            return partial(self._route, Calls.split, (signature,))
        return partial(self._method, name, signature)

    def hook_for_function(self, function: Original) -> Hook:
        package = function.__module__.partition(".")[0]
        is_boosters = package in catalog.BOOSTERS
        name = f"{package}.{function.__qualname__}" if is_boosters else function.__name__
        is_a_model = is_boosters or catalog.holds_models(function.__module__)
        kind = ClassFacts(name, package, is_users=False, predicts=is_boosters, is_a_model=is_a_model, parameters=())
        return partial(self._function, kind, Signature(function, is_method=False))

    def _method(self, method: str, signature: Signature, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_newcomer() and args and is_estimator(args[0]):
            self._wake(trains=method in catalog.FITTING_METHODS, is_a_model=self._first.kinds.of(args[0]).is_a_model)
        return self._route(Calls.method, (method, signature), original, *args, **kwargs)

    def _function(
        self, kind: ClassFacts, signature: Signature, original: Original, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_newcomer():
            self._wake(trains=not catalog.only_predicts(kind.name), is_a_model=kind.is_a_model)
        return self._route(Calls.function, (kind, signature), original, *args, **kwargs)

    def _route(self, hook: Hook, facts: tuple[Any, ...], original: Original, /, *args: Any, **kwargs: Any) -> Any:
        calls = self.listener()
        if calls is None:
            return original(*args, **kwargs)
        try:
            return hook(calls, *facts, original, *args, **kwargs)
        except BaseException:
            calls.observer.guard.reset()
            raise

    def _is_newcomer(self) -> bool:
        """Whether the calling thread has no recording, and does work of its own."""
        return self._threads.here.task not in self._calls and not self._first.job.is_running

    def _wake(self, *, trains: bool, is_a_model: bool) -> None:
        """Begin the calling thread's recording. Beside another framework, most such threads only prepare its data."""
        if self._first.is_alone:
            self._threads.works_with_a_model(Work.RUNS if is_a_model else Work.BUILDS)
        elif trains and is_a_model:
            self._threads.works_with_a_model(Work.RUNS)

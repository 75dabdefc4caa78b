"""Makes the wrapper of each hooked method and function, and says which calls give a thread a recording."""

from functools import partial
from typing import Any

from bisect_repro.adapters.sklearn import catalog
from bisect_repro.adapters.sklearn.arguments import Signature
from bisect_repro.adapters.sklearn.calls import Calls, HookedFunction, HookedMethod, Original
from bisect_repro.adapters.sklearn.kinds import ClassFacts, is_estimator
from bisect_repro.adapters.sklearn.makers import Makers
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.recording.threads import Work


class Wrappers:
    """Each thread makes one, which adds its hooks. Only that of the first thread is asked for wrappers."""

    def __init__(self, observer: Observer, calls: Calls, makers: Makers) -> None:
        self._observer = observer
        self._constructors = observer.junction("constructors", makers.construct, always=True)
        self._splits = observer.junction("splits", calls.split)
        self._methods = observer.junction("methods", calls.method)
        self._functions = observer.junction("functions", calls.function)

    def for_method(self, name: str, function: Original) -> Original:
        if name == "__init__":
            return self._constructors.wrapper_for(function)
        hooked = HookedMethod(function, name, Signature(function, is_method=True))
        if name == "split":
            return self._splits.wrapper_for(function, subject=hooked)
        return self._methods.wrapper_for(function, partial(self._work_of_method, name), hooked)

    def for_function(self, function: Original) -> Original:
        package = function.__module__.partition(".")[0]
        is_boosters = package in catalog.BOOSTERS
        name = f"{package}.{function.__qualname__}" if is_boosters else function.__name__
        is_a_model = is_boosters or catalog.holds_models(function.__module__)
        kind = ClassFacts(name, package, is_users=False, predicts=is_boosters, is_a_model=is_a_model, parameters=())
        hooked = HookedFunction(function, kind, Signature(function, is_method=False))
        return self._functions.wrapper_for(function, partial(self._work_of_function, kind), hooked)

    def _work_of_method(self, name: str, estimator: Any, *_: object) -> Work | None:
        if not is_estimator(estimator):
            return None
        is_a_model = self._observer.kinds.of(estimator).is_a_model
        return self._work(trains=name in catalog.FITTING_METHODS, is_a_model=is_a_model)

    def _work_of_function(self, kind: ClassFacts, *_: object) -> Work | None:
        return self._work(trains=not catalog.only_predicts(kind.name), is_a_model=kind.is_a_model)

    def _work(self, *, trains: bool, is_a_model: bool) -> Work | None:
        """What a call shows of a thread with no recording. None if it should get none."""
        if self._observer.job.is_running:
            return None
        if self._observer.is_alone:
            return Work.RUNS if is_a_model else Work.BUILDS
        # Beside another framework, most such threads only prepare its data.
        return Work.RUNS if trains and is_a_model else None

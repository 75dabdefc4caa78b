"""The hooks around each call, and the choice of which calls within another are recorded.

A pipeline, a search or a class of the user's shows the calls that it makes. Any other estimator is recorded as a whole,
and so is whatever runs in the workers of `n_jobs`, whose order varies. Their results come back to the call around them.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import GeneratorType
from typing import Any, NamedTuple

from bisect_repro.adapters.sklearn import catalog, private
from bisect_repro.adapters.sklearn.arguments import Signature, sort_arguments
from bisect_repro.adapters.sklearn.clock import Clock
from bisect_repro.adapters.sklearn.contents import Contents
from bisect_repro.adapters.sklearn.descriptions import Descriptions
from bisect_repro.adapters.sklearn.events import Events
from bisect_repro.adapters.sklearn.fits import Fits
from bisect_repro.adapters.sklearn.fitted import FittedStates
from bisect_repro.adapters.sklearn.kinds import ClassFacts, attributes_of, is_estimator
from bisect_repro.adapters.sklearn.makers import PINNED_SEED, Makers, takes_weak_references
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.adapters.sklearn.parameters import ParameterReader
from bisect_repro.adapters.sklearn.work import Work
from bisect_repro.trace.events import Missing
from bisect_repro.trace.notes import RunNote

Original = Callable[..., Any]

_BLIND_SPOT = "Work in NumPy, pandas and plain Python was compared only where it reaches scikit-learn."
_END = object()


class HookedMethod(NamedTuple):
    original: Original
    name: str
    signature: Signature


class HookedFunction(NamedTuple):
    original: Original
    kind: ClassFacts
    signature: Signature


class Calls:
    """The hooks of one thread."""

    def __init__(self, observer: Observer, makers: Makers) -> None:
        self.open: Work | None = None  # the innermost recorded call in progress
        self.observer = observer
        self._has_prepared_data = False
        self._has_results = False  # a model or a metric was called
        self._began_training = False
        self._recorder = observer.recorder
        self._makers = makers
        self._clock = Clock(observer)
        self._kinds = observer.kinds
        self._contents = Contents(observer.context, self._kinds)
        self._parameters = ParameterReader(self._kinds, self._contents)
        states = FittedStates(self._contents)
        self._events = Events(observer, self._contents, states, Descriptions(observer, self._kinds, makers))
        self._fits = Fits(observer, self._contents, states)

    def method(self, hooked: HookedMethod, /, *args: Any, **kwargs: Any) -> Any:
        original, method, signature = hooked
        around = self.open
        if not args or not is_estimator(args[0]) or not takes_weak_references(args[0]):
            return original(*args, **kwargs)
        if self.observer.forked:
            return self._in_forked_child(method, original, args, kwargs)
        if around and around.estimator is args[0]:  # as when `fit_transform` calls `fit`
            return original(*args, **kwargs)
        if around and not around.shows_inner_calls:
            return self._within_whole_call(original, args, kwargs)
        work = None
        with self.observer.guard:
            work = self._describe(args[0], self._kinds.of(args[0]), method, signature.name(args[1:], kwargs))
        return self._run(work, partial(original, *args, **kwargs))

    def _within_whole_call(self, original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The draws of a member that its ensemble has given a seed follow from that seed."""
        if self.observer.is_alone and type(attributes_of(args[0]).get(catalog.SEED)) is int:
            return self.observer.unwatched(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _in_forked_child(self, method: str, original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A child that fits a model begins a recording of its own, whose hooks then take the call."""
        if method not in catalog.FITTING_METHODS or not self._kinds.of(args[0]).is_a_model:
            return original(*args, **kwargs)
        self.observer.forked = False
        self.observer.context.start_again()
        if self.observer.attached:
            return original(*args, **kwargs)
        return getattr(type(args[0]), method)(*args, **kwargs)

    def function(self, hooked: HookedFunction, /, *args: Any, **kwargs: Any) -> Any:
        original, kind, signature = hooked
        if not self._would_be_recorded():
            return original(*args, **kwargs)
        work = None
        with self.observer.guard:
            if signature.takes_by_keyword(catalog.SEED, len(args)) and self._makers.is_pinned(self.observer.stack()):
                kwargs[catalog.SEED] = PINNED_SEED
            named = signature.name(args, kwargs)
            # Another framework's script may score timings and batches, and its predictions are recorded already.
            if self.observer.is_alone or catalog.TRUE_LABELS.isdisjoint(named):
                work = self._describe(None, kind, "", named)
        return self._run(work, partial(original, *args, **kwargs))

    def _would_be_recorded(self) -> bool:
        return not self.observer.forked and (self.open is None or self.open.shows_inner_calls)

    def split(self, hooked: HookedMethod, /, *args: Any, **kwargs: Any) -> Any:
        folds = hooked.original(*args, **kwargs)
        if type(folds) is not GeneratorType or not args or not is_estimator(args[0]):
            return folds
        return self._recorded_folds(folds, args[0], partial(hooked.signature.name, args[1:], kwargs))

    def _recorded_folds(self, folds: Any, splitter: Any, arguments: Callable[[], dict[str, Any]]) -> Iterator[Any]:
        """Pass on a splitter's folds, and record each as a call.

        A splitter works as each fold is asked for, which may be in another thread. Only the first reads the data.
        """
        is_first = True
        while True:
            work = None
            is_own_call = self.open is not None and self.open.estimator is splitter
            if self.observer.listening() and self._would_be_recorded() and not is_own_call:
                with self.observer.guard:
                    work = self._describe(splitter, self._kinds.of(splitter), "split", arguments() if is_first else {})
            fold = self._run(work, partial(next, folds, _END))
            if fold is _END:
                return
            is_first = False
            yield fold

    def _run(self, work: Work | None, call: Callable[[], Any]) -> Any:
        if work is None:
            return call()
        self._clock.before(work)
        with self.observer.guard:
            self._begin(work)
        self.open = work
        try:
            result = call() if work.is_recorded else self.observer.unheard(call)
        finally:
            self.open = work.parent
        if result is not _END and self._recorder.alive:
            with self.observer.guard:
                self._end(work, result)
            self._clock.after(work)
        return result

    def _describe(self, estimator: Any, kind: ClassFacts, method: str, named: dict[str, Any]) -> Work:
        arguments = sort_arguments(named, self._contents)
        own = arguments.parameters if estimator is None else self._kinds.parameters_of(estimator) | arguments.parameters
        parameters = self._parameters.read(own)
        kinds = [kind, *(self._kinds.of(member.estimator) for member in parameters.members)]
        return Work(
            estimator=estimator,
            kind=kind,
            method=method,
            parent=self.open,
            stack=self.observer.stack(),
            path=self._path_of(estimator, kind),
            own_parameters=own,
            parameters=parameters,
            predicts=any(each.predicts for each in kinds),
            has_a_model=any(each.is_a_model for each in kinds),
            scores=kind.name.endswith("_score") or not catalog.TRUE_LABELS.isdisjoint(named),
            data=arguments.data,
        )

    def _begin(self, work: Work) -> None:
        work.is_recorded = self._recorder.active
        if work.parent is None:
            self._announce(work)
        if work.is_recorded:
            self._events.begin(work)

    def _announce(self, work: Work) -> None:
        observer = self.observer
        observer.advise()
        self._has_prepared_data = True
        self._has_results |= work.has_a_model or work.scores
        if observer.is_alone:
            self._recorder.gaps.blind_spot(_BLIND_SPOT)
        if self._recorder.training.has_begun or not self._shows_a_model(work):
            return
        if _is_worker_process() and private.runs_a_task_of_joblib():
            self._recorder.note(RunNote(pool_worker=True))
        self._began_training = True
        self._recorder.training.begin()

    def _shows_a_model(self, work: Work) -> bool:
        """Whether a call makes this recording one with results. Another framework's script decides that for itself."""
        if self.observer.is_alone:
            return work.predicts or (self._is_thread and work.has_a_model)
        return work.trains_a_model and (self._is_thread or _is_worker_process())

    def _path_of(self, estimator: Any, kind: ClassFacts) -> str | None:
        """A step's name within its pipelines. The `estimator` of a search adds nothing to it."""
        around = self.open
        if around is None:
            return None
        members = around.parameters.members
        same = [each.path for each in members if each.estimator is estimator]
        clones = [each.path for each in members if self._makers.are_clones(each.estimator, estimator)]
        name = next(iter(same or clones), kind.name)
        segments = [around.path, *(part for part in name.split("__") if part != "estimator")]
        return ".".join(filter(None, segments)) or None

    def _end(self, work: Work, result: Any) -> None:
        if work.name == "learning_curve":
            result = result[:3]  # the rest are timings
        is_alone = self.observer.is_alone
        learned = self._events.end(work, result) if work.is_recorded else []
        if is_alone and not work.is_recorded:
            self._fits.note_unrecorded(work, result)
        if work.parent is None and self._leaves_a_model(work):
            self._fits.note_fit(work, learned)
        if work.parent is None and is_alone:
            self._recorder.commits.between_steps()

    def _leaves_a_model(self, work: Work) -> bool:
        """A function such as `cross_val_score` only evaluates, unless it is a task that a pool's worker was given."""
        if not work.trains_a_model:
            return False
        return work.fits or not work.is_composite or self._is_thread or _is_worker_process()

    @property
    def _is_thread(self) -> bool:
        return self.observer.task is not self.observer.context.threads.first

    def finish(self, *, others_have_models: bool) -> None:
        """Record how the run ends, unless its results are another framework's."""
        has_begun = self._recorder.training.has_begun
        if self.observer.is_alone or self._began_training or not has_begun:
            self._fits.finish()
        shows_results = self._has_results or has_begun or others_have_models
        if self.observer.is_alone and self._has_prepared_data and not shows_results:
            self._recorder.gaps.missing(Missing.MODEL)


def _is_worker_process() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())

"""Knows the user's line that made each estimator, and gives it a seed there when an experiment asks for one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sklearn.base import BaseEstimator

from bisect_repro.adapters.sklearn.catalog import SEED
from bisect_repro.adapters.sklearn.kinds import attributes_of
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.recording.objects.inert import ByIdentity
from bisect_repro.trace.events import Stack

PINNED_SEED = 0


def takes_weak_references(value: object) -> bool:
    return bool(type(value).__weakrefoffset__)


@dataclass(frozen=True, eq=False)
class _Origin:
    """One object, which an estimator shares with all its clones."""

    stack: Stack


class Makers:
    """One serves all threads, since an estimator may be made in one and fitted in another."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._origins: ByIdentity[_Origin] = ByIdentity()

    def install(self) -> None:
        self._observer.intercept(BaseEstimator, "__sklearn_clone__", self._clone)

    def line_of(self, estimator: object) -> Stack:
        """Empty if a library made it, or it was loaded, or it is older than the recording."""
        origin = self._origins.get(estimator)
        return origin.stack if origin else ()

    def are_clones(self, first: object, second: object) -> bool:
        origin = self._origins.get(first)
        return origin is not None and origin is self._origins.get(second)

    def is_pinned(self, stack: Stack) -> bool:
        return bool(stack) and stack[0][:2] in self._observer.context.generators.pinned_lines

    def construct(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            if args and takes_weak_references(args[0]) and self._observer.is_called_by_user():
                self._note_line(args[0], self._observer.stack())
        except Exception as error:
            self._observer.recorder.fail(error)
        return result

    def _note_line(self, estimator: object, stack: Stack) -> None:
        self._origins.set(estimator, _Origin(stack))
        attributes = attributes_of(estimator)
        if SEED in attributes and self.is_pinned(stack):
            attributes[SEED] = PINNED_SEED

    def _clone(self, original: Callable[..., Any], estimator: Any) -> Any:
        copy = original(estimator)
        if takes_weak_references(estimator) and takes_weak_references(copy):
            origin = self._origins.get(estimator) or self._origins.set(estimator, _Origin(()))
            self._origins.set(copy, origin)
        return copy

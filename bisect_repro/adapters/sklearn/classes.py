"""Hooks the methods of every estimator and splitter class: those that exist, and each new one as it is defined."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from bisect_repro.adapters.sklearn import catalog, private
from bisect_repro.adapters.sklearn.observer import Observer
from bisect_repro.recording.objects.inert import ByIdentity

Wrap = Callable[[str, Callable[..., Any]], Callable[..., Any]]  # given a method's name and its function


class _PicklesAsOriginal:
    """A hooked method of a class outside scikit-learn.

    joblib sends a script's own classes to its workers by value, with their methods. A hook cannot go with them.
    """

    def __init__(self, original: Callable[..., Any], hooked: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._hooked = hooked

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._hooked.__get__(instance, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hooked(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)


class Classes:
    def __init__(self, observer: Observer, wrap: Wrap) -> None:
        self._observer = observer
        self._wrap = wrap
        self._seen: ByIdentity[bool] = ByIdentity()
        self._foreign: list[weakref.ref[type]] = []
        self._being_defined: set[int] = set()

    def install(self) -> None:
        for base in private.BASES:
            self._watch_subclassing(base)
            for kind in _descendants(base):
                self._hook_class(kind)

    def hook_again(self) -> None:
        """A class that comes back from a worker by value overwrites its own methods here, with unhooked ones."""
        for reference in self._foreign:
            if (kind := reference()) is not None:
                self._hook_own_methods(kind, (FunctionType,))

    def _watch_subclassing(self, base: type) -> None:
        """Hook the methods of each subclass of `base` as it is defined.

        This only installs hooks, so it runs in every thread, and whether or not anything is being recorded.
        """
        original = vars(base)["__init_subclass__"].__func__

        def init_subclass(kind: type, /, **options: Any) -> None:
            # One base calls the other, and then wraps `transform`. Our hook goes on last, to see what the user sees.
            is_outermost = id(kind) not in self._being_defined
            self._being_defined.add(id(kind))
            try:
                original(kind, **options)
            finally:
                if is_outermost:
                    self._being_defined.discard(id(kind))
            if is_outermost and self._observer.attached:
                self._hook_new_class(kind)

        self._observer.patches.replace(base, "__init_subclass__", classmethod(init_subclass))

    def _hook_new_class(self, kind: type) -> None:
        try:
            self._hook_class(kind)
        except Exception as error:
            self._observer.recorder.fail(error)

    def _hook_class(self, kind: type) -> None:
        """Each method is hooked in the class that defines it, which may be a mixin."""
        for owner in kind.__mro__[:-1]:
            if self._seen.get(owner) or not _may_define_estimator_methods(owner):
                continue
            self._seen.set(owner, True)
            self._hook_own_methods(owner, (FunctionType, _PicklesAsOriginal))
            if not _is_scikit_learns(owner):
                self._foreign.append(weakref.ref(owner))

    def _hook_own_methods(self, owner: type, kinds: tuple[type, ...]) -> None:
        """Hook those that are of one of these kinds."""
        for name in ("__init__", "split", *catalog.METHODS):
            holder: Any = owner
            attribute = name
            method: Any = vars(owner).get(name)
            if private.is_conditional(method):
                holder, attribute = method, private.CONDITIONAL_FUNCTION
                method = getattr(holder, attribute)
            if type(method) not in kinds or getattr(method, "__isabstractmethod__", False):
                continue
            wrapper = self._wrap(name, method)
            if not _is_scikit_learns(owner):
                wrapper = _PicklesAsOriginal(method, wrapper)
            self._observer.patches.replace(holder, attribute, wrapper)


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for kind in children:
        yield kind
        yield from _descendants(kind)


def _is_scikit_learns(kind: type) -> bool:
    return str(kind.__module__).startswith("sklearn.")


def _may_define_estimator_methods(owner: type) -> bool:
    """Whether a base class is the estimator's own, and not one that serves others, such as a framework's module."""
    is_estimators_own = issubclass(owner, private.BASES)
    return is_estimators_own or str(owner.__module__).partition(".")[0] not in ("torch", "keras", "flax", "typing")

"""Hooks the public functions that split data, draw, evaluate an estimator or score predictions."""

import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from bisect_repro.adapters.sklearn import catalog
from bisect_repro.adapters.sklearn.observer import Observer

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_HOOKED_PACKAGES = ("sklearn", *catalog.BOOSTERS)


class Functions:
    def __init__(self, observer: Observer, wrap: Wrap) -> None:
        self._observer = observer
        self._wrap = wrap
        self._wrappers: dict[int, Callable[..., Any]] = {}  # by the id of the function beneath all wrappers

    def install(self) -> None:
        for package in catalog.PACKAGES_OF_FUNCTIONS:
            self._observer.context.imports.when_imported(package, self._hook_package)
        for package in catalog.BOOSTERS:
            self._observer.context.imports.when_imported(package, self._hook_training)
        if not self._observer.context.from_start:
            self._replace_names_taken_earlier()

    def _hook_package(self, package: ModuleType) -> None:
        if not self._observer.attached:
            return
        for name in vars(package).get("__all__", ()):
            function = vars(package).get(name)
            if type(function) is FunctionType and _is_worth_recording(function):
                self._hook(package, name)

    def _hook_training(self, package: ModuleType) -> None:
        """A script that splits its data with scikit-learn and trains a booster natively has its result there."""
        if not self._observer.attached:
            return
        for name in ("train", "cv"):
            if type(vars(package).get(name)) is FunctionType:
                self._hook(package, name)
        booster = vars(package).get("Booster", object)
        for name in catalog.BOOSTERS_PREDICTIONS:
            if type(vars(booster).get(name)) is FunctionType:
                self._hook(booster, name)

    def _hook(self, owner: object, name: str) -> None:
        function = vars(owner)[name]
        wrapper = self._wrap(function)
        self._observer.patches.replace(owner, name, wrapper)
        self._wrappers[id(inspect.unwrap(function))] = wrapper

    def _replace_names_taken_earlier(self) -> None:
        """Put our wrappers into the user's modules, where those imported a function before it was wrapped.

        A script has most often run `from sklearn.model_selection import ...` before its `capture` block.
        """
        for module in self._observer.recorder.stacks.own_modules():
            for name, value in list(vars(module).items()):
                if type(value) is not FunctionType or not str(value.__module__).startswith(_HOOKED_PACKAGES):
                    continue
                if wrapper := self._wrappers.get(id(inspect.unwrap(value))):
                    self._observer.patches.replace(module, name, wrapper)


def _is_worth_recording(function: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    if not names or function.__name__.startswith(("fetch_", "check_")):
        return False
    evaluates = names[0] == "estimator" and "X" in names
    return evaluates or catalog.SEED in names or names[0] in catalog.TRUE_LABELS

"""Calling back once a module is imported, so that we never import a framework that the script has not."""

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]
_LOADING = "_initializing"  # private to importlib


class ImportWatcher:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._waiting: dict[str, list[Callback]] = {}
        self._searching: set[str] = set()
        self._loaded: set[str] = set()

    def when_imported(self, name: str, callback: Callback) -> None:
        module = sys.modules.get(name)
        if module is not None and (name in self._loaded or not _is_loading(module)):
            callback(module)
            return
        self._waiting.setdefault(name, []).append(callback)
        if module is not None:  # as optax is, when its own import brings in JAX
            _after_loading(module, self._notify)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, self._notify)  # type: ignore[assignment]
        return spec

    def _notify(self, module: ModuleType) -> None:
        self._loaded.add(module.__name__)
        parent, _, name = module.__name__.rpartition(".")
        if parent in sys.modules:  # the import system does this only after we return, and a callback may need it
            setattr(sys.modules[parent], name, module)
        for callback in self._waiting.pop(module.__name__, []):
            try:
                callback(module)
            except Exception as error:
                self._on_error(error)


def file_of(module: object) -> str | None:
    """A module's file, read past `__getattr__`, through which a lazy module would load itself."""
    file = inspect.getattr_static(module, "__file__", None)
    return file if isinstance(file, str) else None


def _is_loading(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), _LOADING, False) is True


def _after_loading(module: ModuleType, notify: Callback) -> None:
    """Its loader is already running, so the only sign of the end is the import system's clearing of a flag."""
    spec: Any = module.__spec__
    kind: Any = type(spec)
    plain = next(base for base in kind.__mro__ if base.__module__ != __name__)  # beneath other captures' watches

    def set_attribute(_: object, name: str, value: object) -> None:
        kind.__setattr__(spec, name, value)
        if name == _LOADING and not value:
            object.__setattr__(spec, "__class__", plain)
            if sys.modules.get(spec.name) is module:  # or the import has failed
                notify(module)

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute, "__module__": __name__})


class _NotifyingLoader:
    def __init__(self, loader: Any, notify: Callback) -> None:
        self._loader = loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module)

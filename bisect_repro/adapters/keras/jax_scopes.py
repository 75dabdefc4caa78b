"""JAX's adapter reads layer paths from named scopes. Keras names its scopes with serial numbers, so we rename them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from bisect_repro.adapters.keras import private
from bisect_repro.adapters.keras.names import LayerPath, Names
from bisect_repro.adapters.keras.observer import Observer


class Scopes:
    """A scope is only a label on the equations, and changes nothing that they compute."""

    def __init__(self, observer: Observer, names: Names) -> None:
        self._observer = observer
        self._names = names
        self._open: LayerPath | None = None

    def install(self) -> None:
        self._observer.wrap(*private.OPEN_SCOPE, self._open_scope)

    def _open_scope(self, original: Callable[..., Any], layer: Any) -> Any:
        scope = original(layer)
        with self._observer.guard:
            if self._names.is_placed(layer):
                private.replace_jax_scope(scope, self._scopes_of(self._names.place_of(layer)))
        return scope

    @contextmanager
    def _scopes_of(self, place: LayerPath) -> Iterator[None]:
        outer = self._open
        if outer is None:  # a model's own scope is known by its capital
            names = [place.model.capitalize(), *place.path.split(".")]
        else:
            names = place.path.removeprefix(outer.path).split(".")
        with ExitStack() as scopes:
            for name in filter(None, names):
                scopes.enter_context(jax.named_scope(name))
            self._open = place
            try:
                yield
            finally:
                self._open = outer

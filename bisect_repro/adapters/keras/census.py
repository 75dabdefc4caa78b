"""The layers, optimizers and seed generators of the process, in the order in which they were made."""

import weakref
from collections.abc import Callable
from typing import Any

import keras

from bisect_repro.adapters.keras import private
from bisect_repro.recording.objects.heap import instances_of, with_subclasses

KINDS = keras.layers.Layer, private.Optimizer, keras.random.SeedGenerator


class Census:
    def __init__(self, found_older: Callable[[Any], None], *, complete: bool) -> None:
        self._found_older = found_older
        self._members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._complete = complete

    def add(self, thing: Any) -> None:
        self._members[id(thing)] = thing

    def complete(self) -> None:
        """Find those that are older than the capture. It is slow, so it waits until Keras is used."""
        if not self._complete:
            self._complete = True
            for thing in instances_of(with_subclasses(*KINDS)):
                if "name" in vars(thing):
                    self.add(thing)
                    self._found_older(thing)

    def of_kind(self, kind: type) -> list[Any]:
        self.complete()
        return [thing for thing in list(self._members.values()) if issubclass(type(thing), kind)]

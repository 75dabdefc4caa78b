"""Takes our hooks off while the compiler reads the program, which would trace them as part of the model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bisect_repro.adapters.pytorch.model.optimizers import Optimizers
from bisect_repro.adapters.pytorch.observer import Observer


class SteppingAside:
    """All threads have one of these between them, since the hooks are the whole process's."""

    def __init__(self, first: Observer, optimizers: Optimizers) -> None:
        self._board = first.board
        self._watch = first.context.generators
        self._threads = first.context.threads
        self._optimizers = optimizers
        self._observers: set[Observer] = set()  # whose threads are inside the compiler

    def begin(self, observer: Observer) -> None:
        observer.muted = self._watch.paused = True
        with self._board.lock:
            self._observers.add(observer)
            self._board.patches.lift()
            self._watch.functions.lift()
            self._optimizers.remove_hooks()
            self._warn_others(observer)

    def end(self, observer: Observer) -> None:
        with self._board.lock:
            self._warn_others(observer)
            self._observers.discard(observer)
            if not self._observers:
                self._board.patches.reapply()
                self._watch.functions.reapply()
                self._optimizers.add_hooks()
        observer.muted = self._watch.paused = False

    @contextmanager
    def during(self, observer: Observer) -> Iterator[None]:
        self.begin(observer)
        try:
            yield
        finally:
            self.end(observer)

    def _warn_others(self, observer: Observer) -> None:
        for task in self._threads.recording:
            if task is not observer.task and task.recorder:
                task.recorder.gaps.disturbed()

    def after_fork(self) -> None:
        self._board.lock = threading.RLock()  # a thread that is gone may have held it

"""Data loaders: each batch with the loader's settings, and the start of each worker."""

import functools
import inspect
import sys
from typing import Any

from torch.utils.data import DataLoader

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.generators import Generators
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.recording.inert import ByIdentity, is_a, stored_attribute
from bisect_repro.recording.recorder import Scope
from bisect_repro.recording.values import Keep
from bisect_repro.trace.events import Kind, Phase, Settings


class Loaders:
    def __init__(self, observer: Observer, generators: Generators) -> None:
        self._observer = observer
        self._generators = generators
        self._settings: ByIdentity[Settings] = ByIdentity()

    def install(self) -> None:
        self._watch_iteration()
        self._watch_batches()
        self._watch_workers()

    def _watch_iteration(self) -> None:
        original, observer = DataLoader.__iter__, self._observer

        @functools.wraps(original)
        def iterate(loader: DataLoader[Any]) -> Any:
            iterator = original(loader)
            # A subclass may return any iterator, and only PyTorch's own reach `next_batch`.
            if not observer.paused and is_a(iterator, private.NEXT_BATCH[0]):
                with observer.guard():
                    self._settings.set(iterator, _describe(loader))
            return iterator

        private.hide_from_dynamo(iterate)
        observer.patches.replace(DataLoader, "__iter__", iterate)

    def _watch_batches(self) -> None:
        original, observer, recorder = getattr(*private.NEXT_BATCH), self._observer, self._observer.recorder

        @functools.wraps(original)
        def next_batch(iterator: Any) -> Any:
            if observer.paused or not recorder.active or recorder.scope.phase or not observer.listening():
                return original(iterator)
            outer, recorder.scope = recorder.scope, Scope(Phase.DATA)
            try:
                batch = original(iterator)
                with observer.guard():
                    site = observer.site(Kind.BATCH, "DataLoader", sys._getframe())
                    self._generators.poll(site.stack)
                    site = site._replace(settings=self._settings.get(iterator) or ())
                    recorder.emit(site, observer.look_inside([("batch", batch)]), keep=Keep.ENTRY)
            finally:
                recorder.scope = outer
            return batch

        private.hide_from_dynamo(next_batch)
        observer.patches.replace(*private.NEXT_BATCH, next_batch)

    def _watch_workers(self) -> None:
        original = getattr(*private.WORKER_LOOP)

        @functools.wraps(original)
        def worker_loop(*args: Any, **kwargs: Any) -> Any:
            with self._observer.guard():
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                self._generators.in_worker = True
                self._observer.context.become_worker(f"{given['worker_id']} of seed {given['base_seed']}")
            return original(*args, **kwargs)

        self._observer.patches.replace(*private.WORKER_LOOP, worker_loop)


def _describe(loader: DataLoader[Any]) -> Settings:
    sampler = stored_attribute(loader.batch_sampler, "sampler")
    return (
        ("batch_size", loader.batch_size),
        ("sampler", type(loader.sampler if sampler is None else sampler).__name__),
        ("num_workers", loader.num_workers),
        ("drop_last", loader.drop_last),
        ("generator", "given" if loader.generator is not None else None),
        ("worker_init_fn", "given" if loader.worker_init_fn is not None else None),
        ("persistent_workers", loader.persistent_workers),
        ("in_order", getattr(loader, "in_order", True)),
    )

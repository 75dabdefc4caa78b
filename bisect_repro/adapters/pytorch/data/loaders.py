"""Data loaders: each batch with the loader's settings, and the start of each worker."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.chance.generators import Generators
from bisect_repro.adapters.pytorch.data.samples import Samples
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.inert import ByIdentity, is_a, stored_attribute
from bisect_repro.trace.events import Kind, Phase, Settings


class Loaders:
    def __init__(self, observer: Observer, generators: Generators) -> None:
        self._observer = observer
        self._generators = generators
        self._settings: ByIdentity[Settings] = observer.context.shared.get(Loaders, ByIdentity)
        self._samples = Samples(observer, observer.recorder.note)

    def install(self) -> None:
        observer = self._observer
        observer.intercept(DataLoader, "__iter__", self._iterate)
        observer.wrap(*private.NEXT_BATCH, self._next_batch)
        observer.intercept(*private.WORKER_LOOP, self._run_worker)
        if observer.tracks_ops:
            for owner, name in private.FETCHES:
                observer.wrap(owner, name, self._fetch)

    def _iterate(self, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = original(loader)
        # A subclass may return any iterator, and only PyTorch's own reach `_next_batch`.
        if not self._observer.muted and is_a(iterator, private.NEXT_BATCH[0]):
            with self._observer.guard:
                self._settings.set(iterator, _describe(loader))
        return iterator

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        observer, recorder = self._observer, self._observer.recorder
        if not recorder.active or recorder.scope.phase:
            return original(iterator)
        outer, recorder.scope = recorder.scope, Scope(Phase.DATA)
        try:
            batch = original(iterator)
            with observer.guard:
                site = observer.site(Kind.BATCH, "DataLoader", sys._getframe())
                self._generators.poll(site.stack)
                site = site._replace(settings=self._settings.get(iterator) or ())
                recorder.emit(site, observer.look_inside([("batch", batch)]), keep=Keep.ENTRY)
        finally:
            recorder.scope = outer
        return batch

    def _fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if not self._observer.recorder.active:
            return original(fetcher, indices)
        return self._samples.fetch(original, fetcher, indices)

    def _run_worker(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        with observer.guard:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            self._generators.in_worker = True
            log = observer.context.become_worker(f"{given['worker_id']} of seed {given['base_seed']}")
            if observer.tracks_ops:
                Samples(observer, log.note, log.size).watch_worker()
        return original(*args, **kwargs)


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

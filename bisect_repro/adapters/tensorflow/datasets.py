"""`tf.data`: each batch, with what in its pipeline can make it vary."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from bisect_repro.adapters.tensorflow import private
from bisect_repro.adapters.tensorflow.generators import Generators
from bisect_repro.adapters.tensorflow.graphs import first_draw, frames_of
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.tensors import RESOURCE, Tensors
from bisect_repro.adapters.tensorflow.variables import Variables
from bisect_repro.recording.compiled.variables import site_here
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import Kind, Phase, Settings
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import InnerOp


class Datasets:
    def __init__(self, observer: Observer, tensors: Tensors, variables: Variables, generators: Generators) -> None:
        self._observer = observer
        self._tensors = tensors
        self._variables = variables
        self._generators = generators
        self._settings: dict[int, Settings] = {}  # by iterator, and by the optional values that iterators give

    def install(self) -> None:
        self._observer.wrap(*private.NEW_ITERATOR, self._create_iterator)

    def _create_iterator(self, original: Callable[..., None], iterator: Any, dataset: Any) -> None:
        original(iterator, dataset)
        with self._observer.guard:
            resource = private.iterator_resource(iterator)
            if isinstance(resource, private.EagerTensor):
                stages = list(private.stages_of(dataset))
                self._share_variables(stages)
                self._label(resource, () if private.determinism_is_on() else self._describe(stages))

    def _share_variables(self, stages: list[Any]) -> None:
        for given in (given for stage in stages for given in private.captured_by(stage)):
            if private.type_number(given) == RESOURCE and (cell := self._variables.of_handle(given)):
                cell.shared = True

    def _label(self, tensor: Any, settings: Settings) -> None:
        if settings:
            self._settings[id(tensor)] = settings
            weakref.finalize(tensor, self._settings.pop, id(tensor), None)

    def _describe(self, stages: list[Any]) -> Settings:
        graphs = list(filter(None, map(private.parallel_function_of, stages)))
        for draw in filter(None, map(first_draw, graphs)):
            self._generators.advise()
            stack = frames_of(draw, self._observer.recorder.stacks)
            self._observer.recorder.note(InnerOp(draw.type, stack))
            return ((Fact.PARALLEL_DRAW, draw.type),)
        if graphs and any(map(private.gives_up_order, stages)):
            self._generators.advise()
            return ((Fact.ORDERED, False),)
        return ()

    def pass_on(self, iterator: Any, optional: Any) -> None:
        self._label(optional, self._settings.get(id(iterator), ()))

    def record_batch(self, source: Any, batch: Sequence[Any]) -> None:
        recorder = self._observer.recorder
        site = site_here(recorder, Kind.BATCH, "tf.data", self._observer.stack())
        site = site._replace(phase=Phase.DATA, settings=self._settings.get(id(source), ()))
        with self._observer.queue:
            results = [self._tensors.result(f"batch.{position}", tensor) for position, tensor in enumerate(batch)]
            index = recorder.emit(site, [reading for reading, _ in results], keep=Keep.ENTRY)
        for _, known in results:
            known.source = index

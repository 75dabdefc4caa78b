"""Records each kernel of a compiled graph, and the outputs of the layers that have a buffer.

These events locate a difference within a compiled call. Whether there is one is decided by the call's own results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private as torch_private
from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.advice import COMPILERS_TUNING
from bisect_repro.adapters.pytorch.compiling.inductor import private
from bisect_repro.adapters.pytorch.compiling.inductor.graphs import Graph, Placing
from bisect_repro.adapters.pytorch.compiling.inductor.launches import Access, Launch, access_of
from bisect_repro.adapters.pytorch.compiling.inductor.saver import KernelSaver
from bisect_repro.adapters.pytorch.device.custom_kernels import Named
from bisect_repro.adapters.pytorch.memory.blocks import written_by
from bisect_repro.adapters.pytorch.memory.layouts import Spec, locate
from bisect_repro.adapters.pytorch.memory.writers import Memory
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.races import race_in
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.core.values import Keep
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import NO_EVENT, Entry, Note, Role, Setting, Site, Tag
from bisect_repro.trace.facts import Fact


class _Unrecorded:
    """What reaches a graph from outside is the compiled call's to record."""

    def entered(self, tensor: torch.Tensor, how: Entry, digest: int, spec: Spec, last_touched: int) -> int:
        return NO_EVENT

    def landed(self, launch: Any, digest: int, spec: Spec) -> int:
        return NO_EVENT


def memory_for_kernels(observer: Observer) -> Memory:
    """Apart from the ops' own, so that those still lead back to the compiled call as a whole."""
    return Memory(observer.digests, _Unrecorded())


class GraphRun:
    """One run of one graph."""

    def __init__(
        self, observer: Observer, memory: Memory, graph: Graph, placing: Placing, saver: KernelSaver | None
    ) -> None:
        self._observer = observer
        self._memory = memory
        self._graph = graph
        self._placing = placing
        self._saver = saver
        self._filled: set[str] = set()
        memory.epoch += 1  # anything may have run since the last graph

    def launch(self, number: int, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observer, launch = self._observer, self._graph.launches[number]
        inputs: list[Reading] = []
        if observer.recorder.active:
            with observer.guard:
                inputs = [self._read(name, tensor) for name, tensor in self._inputs(launch, args, kwargs)]
        result = kernel(*args, **kwargs)
        if observer.recorder.active:
            with observer.guard:
                site = self._site(number, kernel, args, kwargs)
                for position in _scratch_positions(kernel):
                    if is_tensor(result[position]):
                        self._memory.scratch(result[position])  # so that the backward kernel does not read its garbage
                self._record(site, inputs, _outputs(launch, kernel, args, kwargs, result))
        return result

    def _inputs(self, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
        if not launch.generated:
            given = {name: value for name, value in kwargs.items() if name != "out"}
            return _dense([*leaves(args, "input", is_tensor), *leaves(given, "input", is_tensor)])
        arguments = zip(launch.parameters, launch.buffers, args, strict=False)
        return _dense([(name, value) for name, buffer, value in arguments if self._may_read(name, buffer, value)])

    def _may_read(self, parameter: str, buffer: str, value: Any) -> bool:
        """A kernel can add to what it writes, unless that is memory which nothing has filled."""
        access = access_of(parameter)
        if not is_tensor(value) or access is Access.NONE:
            return False
        if access is Access.READS or buffer in self._filled or self._graph.is_input(buffer):
            return True
        return bool(access & Access.READS) and self._memory.block_of(value) is not None

    def _read(self, name: str, tensor: torch.Tensor) -> Reading:
        view = self._memory.read(tensor)
        return Reading(self._observer.digests.slot(Role.INPUT, name, view.spec), view.digest, view.source)

    def _site(self, number: int, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site:
        launch, site = self._graph.launches[number], self._graph.kernel_site(number, self._placing)
        device = next((value.device.type for value in args if is_tensor(value)), "cpu")
        in_force: dict[str, Setting] = dict(site.settings + settings.common_settings(settings.common_state()))
        in_force |= dict(settings.kernel_settings(None, device) + self._observer.digests.streams.setting())
        if launch.generated:
            in_force |= {Fact.GENERATED_CODE: launch.code_digest, COMPILERS_TUNING: private.tuning_of(kernel)}
            races = Tag.RACING in site.tags and (device != "cpu" or in_force.get(Fact.THREADS) != 1)
        else:
            info = _info_of(kernel)
            race = race_in(info.base, info.named(args, kwargs), device, in_force) if info else None
            races = race is not None
            in_force |= race or {}
        tags = site.tags | {Tag.RACING} if races else site.tags - {Tag.RACING}
        return site._replace(settings=tuple(item for item in in_force.items() if item[1] is not None), tags=tags)

    def _record(self, site: Site, inputs: list[Reading], outputs: list[tuple[str, str, torch.Tensor]]) -> None:
        observer = self._observer
        touched = [self._memory.wrote(tensor, derived=True) for _, _, tensor in outputs]
        readings = [
            Reading(observer.digests.slot(Role.OUTPUT, name, view.spec), view.digest)
            for (name, _, _), (view, _) in zip(outputs, touched, strict=True)
        ]
        index = observer.recorder.emit(site, [*inputs, *readings])
        written_by(index, touched)
        self._filled.update(buffer for _, buffer, _ in outputs)
        if self._saver:
            self._saver.offer(site.op, [(buffer, tensor) for _, buffer, tensor in outputs])
        for (_, buffer, tensor), (view, _) in zip(outputs, touched, strict=True):
            for layer, last in self._graph.layers.get(buffer, ()):
                layer_site = self._graph.layer_site(layer, last, self._placing)
                if layer_site.module and observer.recorder.options.wants_layer(layer_site.module):
                    reading = self._layer_output(tensor, view.digest, view.spec, index)
                    observer.recorder.emit(layer_site, [reading], keep=Keep.VALUES)

    def _layer_output(self, tensor: torch.Tensor, digest: int, spec: Spec, writer: int) -> Reading:
        """In row-major order, as an eager layer's is."""
        digests, layout = self._observer.digests, spec[0]
        if spec[1] is Note.PERMUTED and (located := locate(tensor)):
            digest, spec = digests.of(tensor, *located, False) or 0, (layout, Note.NONE)
        return digests.reading(digests.slot(Role.OUTPUT, "output", spec), digest, writer, tensor, layout)


def _outputs(
    launch: Launch, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[tuple[str, str, torch.Tensor]]:
    """What a kernel wrote: for each tensor, its name in the kernel and the name of its buffer."""
    if launch.generated:
        arguments = zip(launch.parameters, launch.buffers, args, strict=False)
        written = [argument for argument in arguments if Access.WRITES in access_of(argument[0])]
    elif "out" in kwargs or is_tensor(result):
        written = [("result", launch.result or launch.buffers[0], kwargs.get("out", result))]
    else:
        results = enumerate(result if isinstance(result, Sequence) else ())
        scratch = _scratch_positions(kernel)
        written = [(f"result.{position}", "", value) for position, value in results if position not in scratch]
    return [(name, buffer, value) for name, buffer, value in written if is_tensor(value) and locate(value)]


def _scratch_positions(kernel: Any) -> tuple[int, ...]:
    info = _info_of(kernel)
    return info.scratch_outputs if info else ()


def _dense(tensors: Named) -> Named:
    return [(name, tensor) for name, tensor in tensors if locate(tensor)]


_infos: dict[Any, OpInfo] = {}


def _info_of(kernel: Any) -> OpInfo | None:
    op = torch.ops.aten.index_put_.default if kernel is torch.ops.aten.index_put_ else kernel
    if not isinstance(op, torch_private.OpOverload):
        return None
    if op not in _infos:
        _infos[op] = OpInfo(op)
    return _infos[op]

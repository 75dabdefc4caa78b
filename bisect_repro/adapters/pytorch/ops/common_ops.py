"""Records the common kind of op: PyTorch's own, on ordinary tensors, which returns new ones or updates its first.

Nine ops in ten are such, and they cost what Python runs for them. So a visit only digests the tensors, looks up its
site and appends, and the usual case of each thing that `Memory` does is written out behind a guard. `other_ops.py`
takes the other ops, and a test holds it to the same events for these.
"""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels
from bisect_repro.adapters.pytorch.memory.blocks import Touched
from bisect_repro.adapters.pytorch.memory.layouts import LAYOUTS, UNREADABLE
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.op_events import (
    KnownSite,
    OpEvents,
    add_number,
    add_output,
    device_of,
    named_results,
)
from bisect_repro.adapters.pytorch.ops.op_sites import INTEGERS, OUTPUTS, SiteParts
from bisect_repro.trace.events import NO_EVENT, Note, scalar_digest

# A piece of the key for each argument, the digests and the sources. Then whether autograd tracks an input, and whether
# one comes from a model.
Inputs = tuple[list[Any], list[int], list[int], bool, bool]

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_UNWRITTEN = Note.UNWRITTEN
_NOT_KNOWN = (KeyError, *UNREADABLE)
_OPTIONS = frozenset({type(None), bool, str, torch.dtype, torch.layout, torch.memory_format})


class CommonOps:
    def __init__(self, observer: Observer, events: OpEvents, kernels: CustomKernels) -> None:
        self._memory = observer.memory
        self._blocks = observer.memory.blocks
        self._digest = observer.digests.of_whole_block
        self._streams = observer.digests.streams
        self._events = events
        self._kernels = kernels

    def begin(
        self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
    ) -> Inputs | None:
        """Read the inputs before the op can change them. None if one of them turns out not to be ordinary."""
        if kwargs:
            # A beta of 0 makes the op ignore an input, and a copy that does not block ends later.
            if info.has_beta or kwargs.get("non_blocking"):
                return None
            args = *args, *kwargs.values()
        key: list[Any] = []
        digests: list[int] = []
        sources: list[int] = []
        tracked = derived = False
        epoch = self._memory.epoch
        for value in args:
            kind = type(value)
            if kind is _Tensor or kind is _Parameter:
                if value.requires_grad:
                    tracked = info.needs_values
                    if kind is _Tensor and private.version(value):
                        self._kernels.after_function(value, frame)
                try:
                    storage = value.untyped_storage()
                    block = self._blocks[id(storage)]
                    layout = LAYOUTS[value.dtype, value.shape, value.stride(), value.is_cpu or value.device]
                    view = block.views[value.storage_offset() * layout.itemsize, layout]  # type: ignore[index]
                    is_fresh = view.epoch == epoch and view.digest and not block.unwritten and storage.resizable()
                    if block.stream is not None and block.is_on_another_stream(layout):
                        is_fresh = False
                except _NOT_KNOWN:
                    is_fresh = False
                if not is_fresh or (layout.is_small and self._digest(value, storage, layout) != view.digest):
                    view = self._memory.read(value, info.glances and not key, info.needs_values)
                    if view.spec[1] is _UNWRITTEN:
                        return None
                key.append(view.spec)
                digests.append(view.digest)
                sources.append(view.source)
                if view.derived:
                    derived = True
            elif kind is float or kind is int:
                key.append(kind)
                digests.append(scalar_digest(value))
                sources.append(NO_EVENT)
            elif kind in _OPTIONS:
                key.append(value)
            elif kind is list and INTEGERS.issuperset(map(type, value)):
                key.append(str(value))
            else:
                return None
        return key, digests, sources, tracked, derived

    def end(
        self,
        info: OpInfo,
        inputs: Inputs,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        frame: FrameType | None,
    ) -> KnownSite | None:
        """Digest the results, record the op, and return its site. None if it only ran on fake tensors."""
        key, digests, sources, tracked, derived = inputs
        situation, link = self._events.situate(frame, tracked, derived)
        derived = situation[0]  # the situation knows of more ways to be so
        partly = False
        if type(result) is _Tensor or (info.updates and result is args[0]):
            if not info.updates:
                written = self._memory.produced(result, derived, info.aliasing)
            elif info.pointwise and (rewritten := self._memory.rewrote(result, key[0][0], derived)):
                written = rewritten
            else:
                written = self._memory.wrote(result, derived)
                partly = written[1] is not None and not written[1].wholly_written
            outputs: tuple[Any, ...] = info.result_name, written[0].spec
            touched = [written]
            digests.append(written[0].digest)
            sources.append(NO_EVENT)
        elif type(result) is float:
            outputs, touched = ("result", float), []
            digests.append(scalar_digest(result))
            sources.append(NO_EVENT)
        elif private.working_out_shapes():
            return None
        else:
            outputs, touched = self._several_results(info, result, derived, digests, sources)
        kernel = settings.kernel_settings(info.tags, device_of(args)) if info.heavy else ()
        if self._streams.latest_gpu is not None:
            kernel += self._streams.setting()
        lookup = info, situation, kernel, partly, outputs, tuple(kwargs), tuple(key)
        known = self._events.sites.get(lookup)
        if known is None:
            arguments = info.named(args, kwargs)
            named_key = [*_with_names(arguments, key), OUTPUTS, None, *outputs]
            parts = SiteParts(info, *situation, kernel, partly)
            known = self._events.define(lookup, parts, named_key, arguments, frame)
        self._events.append(known, situation, link, digests, sources, touched)
        return known

    def _several_results(
        self, info: OpInfo, result: Any, derived: bool, digests: list[int], sources: list[int]
    ) -> tuple[tuple[Any, ...], list[Touched]]:
        key: list[Any] = []
        touched = []
        for name, value in named_results(result):
            if isinstance(value, _Tensor):
                touched.append(self._memory.produced(value, derived, info.aliasing))
                add_output((key, digests, sources), name, touched[-1][0])
            elif type(value) in (float, int, bool):
                add_number((key, digests, sources), "result", value)
        return tuple(key), touched


def _with_names(names: Iterable[str], pieces: list[Any]) -> list[Any]:
    """The key as `build_site` reads it. An option is given as text, and left out if it is None."""
    key: list[Any] = []
    for name, piece in zip(names, pieces, strict=True):
        if piece is not None:
            key += name, str(piece) if type(piece) in _OPTIONS else piece
    return key

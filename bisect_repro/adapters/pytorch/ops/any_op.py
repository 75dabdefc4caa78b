"""Records any op in full: one that was not expected, or that draws, allocates, communicates or has unusual tensors."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.chance.generators import Generators, generator_of, state_of
from bisect_repro.adapters.pytorch.chance.rnn_dropout import RnnDropout
from bisect_repro.adapters.pytorch.device.custom_kernels import CustomKernels
from bisect_repro.adapters.pytorch.memory.blocks import Touched, written_by
from bisect_repro.adapters.pytorch.memory.layouts import is_part, layout_of
from bisect_repro.adapters.pytorch.observer import Observer, is_tensor
from bisect_repro.adapters.pytorch.ops.catalog import RESIZES, SCATTERS, OpInfo, Use
from bisect_repro.adapters.pytorch.ops.collectives import Launch, uses_on_this_rank
from bisect_repro.adapters.pytorch.ops.op_events import (
    KnownSite,
    Operands,
    OpEvents,
    Situation,
    add_number,
    add_output,
    named_results,
)
from bisect_repro.adapters.pytorch.ops.op_sites import INTEGERS, OUTPUTS, SiteParts
from bisect_repro.recording.chance.draws import Draw, Stream
from bisect_repro.trace.events import NO_EVENT, Note, Settings

_Tensor = torch.Tensor
_READ, _GLANCE, _SHAPE, _UPDATE, _OVERWRITE = Use
_PRINTABLE = frozenset({bool, str, list, complex, torch.dtype, torch.layout, torch.memory_format})


class Call:
    """One op between its start and its end."""

    __slots__ = ("derived", "draw", "garbage", "info", "launch", "operands", "targets", "tracked")

    def __init__(self, info: OpInfo) -> None:
        self.info = info
        self.operands: Operands = [], [], []
        self.targets: list[tuple[str, torch.Tensor]] = []
        self.derived = self.tracked = self.garbage = False
        self.launch: Launch | None = None
        self.draw: tuple[torch.Generator, int] | None = None

    def add_input(self, name: str, kind: object, digest: int, source: int) -> None:
        key, digests, sources = self.operands
        key += name, kind
        digests.append(digest)
        sources.append(source)


class Visit(NamedTuple):
    """A call of an op that has just been recorded."""

    op: Any
    info: OpInfo
    known: KnownSite
    key: list[Any]  # as in `Operands`
    situation: Situation
    kernel: Settings
    tracked: bool


class AnyOp:
    def __init__(self, observer: Observer, events: OpEvents, generators: Generators, kernels: CustomKernels) -> None:
        self._kernels = kernels
        self._rnn_dropout = RnnDropout(observer)
        self._observer = observer
        self._memory = observer.memory
        self._generators = generators
        self._events = events

    def begin(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Read the inputs before the op can change them. None if this call of it is not recorded."""
        call, uses = Call(info), info.uses
        if info.base == "lift_fresh":  # marks values from Python or NumPy, which the entry event already says
            self._memory.read(args[0], True)
            return None
        if info.base == "set_" or (info.base == "empty" and args[0] == [0]):
            return None  # these carry no values, and rebuild a worker's batch whenever it happens to arrive
        if info.has_beta and kwargs.get("beta") == 0:
            uses = uses | {"self": _OVERWRITE if uses["self"] is _UPDATE else _SHAPE}
        elif info.collective:
            uses, call.launch = uses_on_this_rank(info, info.named(args, kwargs)), Launch()
        for (name, use), value in zip(uses.items(), args, strict=False):
            self._argument(call, name, value, use)
        for name, value in kwargs.items():
            self._argument(call, name, value, uses[name])
        if info.random:
            self._before_draw(call, args, kwargs)
        return call

    def _argument(self, call: Call, name: str, value: Any, use: Use) -> None:
        kind = type(value)
        if kind is float or kind is int:
            add_number(call.operands, name, value)
        elif isinstance(value, _Tensor):
            self._tensor(call, name, value, use)
        elif kind is list and not INTEGERS.issuperset(map(type, value)):
            for position, item in enumerate(value):
                self._argument(call, f"{name}.{position}", item, use)
        elif value is not None and name != "generator":
            text = str(value) if kind in _PRINTABLE else private.describe_object(name, value)
            call.operands[0].extend((name, text))

    def _tensor(self, call: Call, name: str, tensor: torch.Tensor, use: Use) -> None:
        info = call.info
        if use is _UPDATE or use is _OVERWRITE:
            call.targets.append((name, tensor))
        if use is _SHAPE or use is _OVERWRITE or (use is _UPDATE and self._is_destination(call, tensor)):
            source = NO_EVENT if use is _SHAPE else self._memory.source_of(tensor)
            call.add_input(name, (layout_of(tensor), Note.IGNORED), 0, source)
            return
        if tensor.requires_grad:
            call.tracked |= not info.aliasing
            self._kernels.after_function(tensor, sys._getframe())
        view = self._memory.read(tensor, use is _GLANCE, info.needs_values)
        if view.spec[1] is Note.UNWRITTEN and info.needs_values and not (use is _UPDATE and info.base in SCATTERS):
            self._kernels.before_use(tensor)
            view = self._memory.read(tensor, use is _GLANCE)
        call.add_input(name, view.spec, view.digest, view.source)
        if view.derived:
            call.derived = True
        if info.copies and view.spec[1] is Note.UNWRITTEN:
            unwritten = self._memory.unwritten(tensor)
            call.garbage = unwritten is not None and unwritten.untouched

    def _is_destination(self, call: Call, tensor: torch.Tensor) -> bool:
        """Custom ops and collectives do not say whether they read a target. Fresh memory is meant for writing."""
        unwritten = self._memory.unwritten(tensor) if "." in call.info.base else None
        return unwritten is not None and unwritten.untouched

    def _before_draw(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        generator = generator_of(args, kwargs)
        if generator is not None:
            call.draw = generator, state_of(generator)

    def end(
        self, call: Call, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, frame: FrameType | None
    ) -> tuple[int, Visit]:
        """Digest the outputs and record the op. Returns its event, and what can be learned from it."""
        info, observer, operands = call.info, self._observer, call.operands
        drawn = self._after_draw(call) if call.draw else None
        dropout = self._read_rnn_dropout(call, args, kwargs, frame) if info.in_cudnn_rnn else None
        situation, link = self._events.situate(frame, call.tracked, call.derived)
        derived, node, scope = situation[:3]
        operands[0].extend((OUTPUTS, None))
        touched = self._outputs(call, op, args, kwargs, result, derived)
        if info.allocates:
            self._kernels.allocated(result, node, scope, frame)
        partial = any(is_part(target) for _, target in call.targets)
        key, digests, sources = operands
        kernel = self._events.kernel_settings(info, args)
        lookup = info, situation, kernel, partial, *key
        known = self._events.sites.get(lookup)
        if known is None:
            parts = SiteParts(info, *situation, kernel, partial)
            known = self._events.define(lookup, parts, key, info.named(args, kwargs), frame)
        index = self._events.append(known, situation, link, digests, sources)
        written_by(index, touched)
        if call.launch:
            call.launch.describe(index, known.site, digests, sources)
        if drawn:
            generator, stream, before, after = drawn
            draw = Draw(info.name, before, node.frames, observer.stacks.via(frame), library=node.library)
            self._generators.drew(observer, generator, stream, index, draw, after)
        if dropout:
            observer.context.generator_events.link(dropout, index)
        return index, Visit(op, info, known, key, situation, kernel, call.tracked)

    def _read_rnn_dropout(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
    ) -> Stream | None:
        drawn = self._rnn_dropout.after_op(call.info.named(args, kwargs), frame)
        if drawn:
            self._add_generator(call, *drawn)
        return drawn and drawn[0]

    def _add_generator(self, call: Call, stream: Stream, state: int) -> None:
        reading = self._observer.context.generator_events.state_reading(stream, state)
        call.add_input(stream.name, torch.Generator, reading.digest, reading.source)

    def _after_draw(self, call: Call) -> tuple[torch.Generator, Stream, int, int] | None:
        """Attention without dropout is tagged as random but draws nothing, so its generator is no input."""
        generator, before = call.draw  # type: ignore[misc]
        after = state_of(generator)
        if after == before:
            return None
        stream = self._generators.stream_of(generator, before)
        self._add_generator(call, stream, before)
        return generator, stream, before, after

    def _outputs(
        self, call: Call, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, derived: bool
    ) -> list[Touched]:
        """Digest what the op wrote into, and then what it returned besides."""
        arguments = call.info.named(args, kwargs)
        touched = []
        for name, target in call.targets:
            touched.append(self._written_target(call, op, arguments, target, derived))
            add_output(call.operands, name, touched[-1][0])
        targets = {id(target) for _, target in call.targets}
        for position, (name, value) in enumerate(named_results(result)):
            if type(value) in (float, int, bool):
                add_number(call.operands, "result", value)
            elif isinstance(value, _Tensor) and id(value) not in targets:
                touched.append(self._returned(call, arguments, position, value, derived))
                add_output(call.operands, name, touched[-1][0])
        return touched

    def _written_target(
        self, call: Call, op: Any, arguments: dict[str, Any], target: torch.Tensor, derived: bool
    ) -> Touched:
        info, memory = call.info, self._memory
        if info.collective:
            return memory.launched(target, derived, call.launch, arguments.get("async_op", True))
        if (source := _gpu_source_of_late_copy(arguments, target)) is not None:
            return memory.copying_to_host(target, derived, source)
        filled = not call.garbage
        if filled and info.base in SCATTERS and (unwritten := memory.unwritten(target)):
            filled = unwritten.note_scatter(op, SCATTERS[info.base], arguments)
        return memory.wrote(target, derived, filled)

    def _returned(
        self, call: Call, arguments: dict[str, Any], position: int, tensor: torch.Tensor, derived: bool
    ) -> Touched:
        info, memory = call.info, self._memory
        copies_garbage = call.garbage and not info.aliasing
        if info.allocates or copies_garbage:
            return memory.allocated(tensor)
        if info.base in RESIZES and tensor.numel() > (kept := _elements_before(call)):
            return memory.grown(tensor, kept)
        if position in info.scratch_outputs:
            return memory.scratch(tensor)
        if position in info.filled_views:
            return memory.wrote(tensor, derived)
        if info.collective:
            return memory.launched(tensor, derived, call.launch, arguments.get("async_op", True))
        if (source := _gpu_source_of_late_copy(arguments, tensor)) is not None:
            return memory.copying_to_host(tensor, derived, source)
        return memory.produced(tensor, derived, info.aliasing)


def _elements_before(call: Call) -> int:
    """How many the op's first argument had as the op began."""
    layout, _ = call.operands[0][1]
    return torch.Size(layout.shape).numel()


def _gpu_source_of_late_copy(arguments: dict[str, Any], result: torch.Tensor) -> torch.Tensor | None:
    """The tensor on a GPU that an op copies to the host, if it does so without blocking."""
    if not (arguments.get("non_blocking") and result.is_cpu):
        return None
    return next(
        (value for _, value in named_results(list(arguments.values())) if is_tensor(value) and value.is_cuda), None
    )

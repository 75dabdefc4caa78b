"""Records each op that passes through PyTorch's dispatcher. This is the hot path."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.blocks import Touched, View
from bisect_repro.adapters.pytorch.catalog import SCATTERS, OpInfo, Use
from bisect_repro.adapters.pytorch.collectives import Launch, uses_on_this_rank
from bisect_repro.adapters.pytorch.custom_kernels import CustomKernels
from bisect_repro.adapters.pytorch.generators import Generators, generator_of, state_of
from bisect_repro.adapters.pytorch.layouts import layout_of, locate
from bisect_repro.adapters.pytorch.links import ForwardLinks
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.op_sites import OUTPUTS, SiteParts, build_site
from bisect_repro.adapters.pytorch.rnn_dropout import RnnDropout
from bisect_repro.recording.commits import MAX_PENDING_EVENTS
from bisect_repro.recording.draws import Draw, Stream
from bisect_repro.trace.events import NO_EVENT, Note, Phase, Site, scalar_digest
from bisect_repro.trace.writer import SiteHandle

_MAX_SITES = 50_000
_Tensor = torch.Tensor
_READ, _GLANCE, _SHAPE, _UPDATE, _OVERWRITE = Use
_BACKWARD = Phase.BACKWARD


class Call:
    """One op between its start and its end. `key` alternates names with specs, scalar types or argument text."""

    __slots__ = ("derived", "digests", "draw", "garbage", "info", "key", "launch", "sources", "targets", "tracked")

    def __init__(self, info: OpInfo) -> None:
        self.info = info
        self.key: list[Any] = []
        self.digests: list[int] = []
        self.sources: list[int] = []
        self.targets: list[tuple[str, torch.Tensor]] = []
        self.derived = self.tracked = self.garbage = False
        self.launch: Launch | None = None
        self.draw: tuple[torch.Generator, int] | None = None


class OpRecorder:
    def __init__(self, observer: Observer, generators: Generators, links: ForwardLinks, kernels: CustomKernels) -> None:
        self._kernels = kernels
        self._rnn_dropout = RnnDropout(observer)
        self._observer = observer
        self._recorder = observer.recorder
        self._memory = observer.memory
        self._generators = generators
        self._links = links
        self._infos: dict[Any, OpInfo | None] = {}
        self._sites: dict[Any, tuple[SiteHandle, int, Site]] = {}
        self.on_new_op: list[Callable[[OpInfo], None]] = []

    def begin(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Read the inputs before the op can change them."""
        try:
            info = self._infos[op]
        except KeyError:
            info = self._learn(op)
        if info is None:
            return None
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
        for (name, use), value in zip(info.positional if uses is info.uses else uses.items(), args):  # noqa: B905
            if type(value) is _Tensor:
                self._tensor(call, name, value, use)
            else:
                self._argument(call, name, value, use)
        for name, value in kwargs.items():
            self._argument(call, name, value, uses[name])
        if info.random:
            self._before_draw(call, args, kwargs)
        return call

    def _learn(self, op: Any) -> OpInfo | None:
        info = OpInfo(op) if isinstance(op, private.OpOverload) else None
        if info is None:
            self._recorder.gaps.blind_spot(f"Ops inside {op} were not observed.")
        else:
            for callback in self.on_new_op:
                callback(info)
        self._infos[op] = info if info and info.recorded else None
        return self._infos[op]

    def _argument(self, call: Call, name: str, value: Any, use: Use) -> None:
        kind = type(value)
        if kind is float or kind is int:
            call.key += name, kind
            call.digests.append(scalar_digest(value))
            call.sources.append(NO_EVENT)
        elif isinstance(value, _Tensor):
            self._tensor(call, name, value, use)
        elif kind is list and not _INTEGERS.issuperset(map(type, value)):
            for position, item in enumerate(value):
                self._argument(call, f"{name}.{position}", item, use)
        elif value is not None and name != "generator":
            call.key += name, str(value) if kind in _PRINTABLE else private.describe_object(name, value)

    def _tensor(self, call: Call, name: str, tensor: torch.Tensor, use: Use) -> None:
        info = call.info
        if use is _UPDATE or use is _OVERWRITE:
            call.targets.append((name, tensor))
        if use is _SHAPE or use is _OVERWRITE or (use is _UPDATE and self._is_destination(call, tensor)):
            call.key += name, (layout_of(tensor), Note.IGNORED)
            call.digests.append(0)
            call.sources.append(NO_EVENT if use is _SHAPE else self._memory.source_of(tensor))
            return
        if tensor.requires_grad:
            call.tracked |= not info.aliasing
            self._kernels.after_function(tensor, sys._getframe())
        view = self._memory.read(tensor, use is _GLANCE, info.needs_values)
        if view.spec[1] is Note.UNWRITTEN and info.needs_values and not (use is _UPDATE and info.base in SCATTERS):
            self._kernels.before_use(tensor)
            view = self._memory.read(tensor, use is _GLANCE)
        call.key += name, view.spec
        call.digests.append(view.digest)
        call.sources.append(view.source)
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
    ) -> int:
        info, recorder, observer = call.info, self._recorder, self._observer
        drawn = self._after_draw(call) if call.draw else None
        dropout = self._read_rnn_dropout(call, args, kwargs, frame) if info.in_cudnn_rnn else None
        state = settings.common_state()
        scope, phase, link = recorder.scope, recorder.scope.phase, NO_EVENT
        tracked = call.tracked and state[2]
        derived = call.derived or tracked or phase is _BACKWARD
        node = observer.stacks.at(frame)
        if phase is _BACKWARD and scope.module is None and (forward := self._links.forward_of_running_node()):
            link, scope, forward_node = forward
            call_node = self._links.backward_call
            if (call_node and node.users is call_node.users) or not node.frames:  # else in their own backward or hook
                node = forward_node
        elif not node.frames and observer.backward_passes:  # a device thread has none of the script's frames
            node = self._links.place_of_running_node() or node
        if phase is None:
            if tracked:
                observer.after_backward = False
            phase = (
                recorder.training.idle_phase
                if not derived
                else Phase.OPTIMIZER
                if observer.after_backward
                else Phase.FORWARD
            )
        call.key += OUTPUTS, None
        if type(result) is _Tensor and info.ordinary and not call.targets and not call.garbage:
            touched = [self._memory.produced(result, derived, info.aliasing)]
            _add_output(call, "result", touched[0][0])
        else:
            touched = self._outputs(call, op, args, kwargs, result, derived)
            if info.allocates:
                self._kernels.allocated(result, node, scope, frame)
        kernel = settings.kernel_settings(info.tags, _device_of(args)) if info.heavy else ()
        partial = any(map(_is_part, call.targets)) if call.targets else False
        parts = (
            info,
            node,
            scope,
            phase,
            frame and frame.f_code.co_qualname,
            state,
            kernel,
            derived,
            partial,
            *call.key,
        )
        known = self._sites.get(parts)
        if known is None:
            known = self._define(parts, info.named(args, kwargs), frame)
        writer = recorder.writer
        index = writer.add(known[0], call.digests, call.sources, link)
        recorder.gaps.unseen_tensors += known[1]
        self._memory.written_by(index, touched)
        if call.launch:
            call.launch.describe(index, known[2], call.digests, call.sources)
        if drawn:
            generator, stream, before, after = drawn
            draw = Draw(info.name, before, node.frames, observer.stacks.via(frame), library=node.library)
            self._generators.drew(observer, generator, stream, index, draw, after)
        if dropout:
            observer.context.generator_events.link(dropout, index)
        if phase is not _BACKWARD or (state[2] and recorder.scope.module is not None):  # or a layer is recomputed
            self._links.note(index, scope, node)
        if len(writer.pending) > MAX_PENDING_EVENTS:
            recorder.commits.now()
        return index

    def _read_rnn_dropout(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
    ) -> Stream | None:
        drawn = self._rnn_dropout.after_op(call.info.named(args, kwargs), frame)
        if drawn:
            self._add_generator(call, *drawn)
        return drawn and drawn[0]

    def _add_generator(self, call: Call, stream: Stream, state: int) -> None:
        reading = self._observer.context.generator_events.state_reading(stream, state)
        call.key += stream.name, torch.Generator
        call.digests.append(reading.digest)
        call.sources.append(reading.source)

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
        info, memory = call.info, self._memory
        touched = []
        maybe_running = info.collective and info.named(args, kwargs).get("async_op", True)
        for name, target in call.targets:
            filled = not call.garbage
            if filled and info.base in SCATTERS and (unwritten := memory.unwritten(target)):
                filled = unwritten.note_scatter(op, SCATTERS[info.base], info.named(args, kwargs))
            if info.collective:
                touched.append(memory.launched(target, derived, call.launch, maybe_running))
            else:
                touched.append(memory.wrote(target, derived, filled))
            _add_output(call, name, touched[-1][0])
        if len(touched) == 1 and result is call.targets[0][1]:
            return touched
        results = _flatten(result) if isinstance(result, tuple | list) else ((0, result),)
        for position, value in results:
            if not isinstance(value, _Tensor):
                if type(value) in (float, int, bool):
                    call.key += "result", float if type(value) is float else int
                    call.digests.append(scalar_digest(value))
                    call.sources.append(NO_EVENT)
                continue
            if call.targets and any(value is target for _, target in call.targets):
                continue
            if info.allocates or (call.garbage and not info.aliasing) or self._grew(call, value):
                touched.append(memory.allocated(value))
            elif position in info.scratch_outputs:
                touched.append(memory.scratch(value))
            elif position in info.filled_views:
                touched.append(memory.wrote(value, derived))
            elif info.collective:
                touched.append(memory.launched(value, derived, call.launch, maybe_running))
            else:
                touched.append(memory.produced(value, derived, info.aliasing))
            _add_output(call, "result" if value is result else f"result.{position}", touched[-1][0])
        return touched

    def _grew(self, call: Call, tensor: torch.Tensor) -> bool:
        return call.info.base in ("resize_", "resize_as_") and tensor.numel() > torch.Size(call.key[1][0].shape).numel()

    def _define(
        self, parts: tuple[Any, ...], arguments: dict[str, Any], frame: FrameType | None
    ) -> tuple[SiteHandle, int, Site]:
        if len(self._sites) >= _MAX_SITES:
            self._sites.clear()
        site = build_site(
            SiteParts(*parts[:9]), parts[9:], arguments, self._observer.stacks.via(frame), self._observer.digests
        )
        for slot in site.slots:
            self._observer.note_device(slot.device or "cpu")
        unseen = sum(slot.note is Note.UNSEEN for slot in site.slots)
        known = self._sites[parts] = self._recorder.writer.define(site), unseen, site
        return known


_INTEGERS = frozenset({int})
_PRINTABLE = frozenset({bool, str, list, complex, torch.dtype, torch.layout, torch.memory_format})


def _add_output(call: Call, name: str, view: View) -> None:
    call.key += name, view.spec
    call.digests.append(view.digest)
    call.sources.append(NO_EVENT)


def _flatten(results: Any) -> list[tuple[int, Any]]:
    flat = [item for result in results for item in (result if isinstance(result, list | tuple) else (result,))]
    return list(enumerate(flat))


def _is_part(target: tuple[str, torch.Tensor]) -> bool:
    located = locate(target[1])
    return located is not None and located[1][1].nbytes < located[0].nbytes()


def _device_of(args: tuple[Any, ...]) -> str:
    return args[0].device.type if args and isinstance(args[0], _Tensor) else "cpu"

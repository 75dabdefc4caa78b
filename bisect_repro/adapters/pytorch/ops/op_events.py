"""Makes an event of an op whose operands have been read. Each site is described once, and looked up after that."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.memory.blocks import View
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.links import ForwardLinks
from bisect_repro.adapters.pytorch.ops.op_sites import SiteParts, build_site
from bisect_repro.recording.core.gaps import count_unseen
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import NO_EVENT, Phase, Settings, Site, scalar_digest
from bisect_repro.trace.writer import SiteHandle

# An op's key, its digests and its sources. The key alternates names with specs, scalar types or argument text.
Operands = tuple[list[Any], list[int], list[int]]
# Where and how an op runs: whether it works on what a model computed, and then as in `SiteParts`.
# It is a plain tuple because one is made for each op, and a named one takes five times as long.
Situation = tuple[bool, Node, Scope, Phase, str | None, settings.CommonState]

_MAX_SITES = 50_000
_FORWARD, _BACKWARD, _OPTIMIZER = Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER


@dataclass(slots=True)
class KnownSite:
    handle: SiteHandle
    site: Site
    unseen: int  # how many of its tensors cannot be read
    may_make_a_node: bool
    moves: dict[tuple[Any, ...], Any]  # those learned here, by the kinds of their arguments
    visits: int = 0  # those that were recorded in full


class OpEvents:
    def __init__(self, observer: Observer, links: ForwardLinks) -> None:
        self.on_new_op: list[Callable[[OpInfo], None]] = []
        self.unrecorded: set[int] = set()  # ops go by their ids, since hashing one runs Python
        self._infos: dict[int, OpInfo | None] = {}
        self._observer = observer
        self._recorder = observer.recorder
        self._writer = observer.recorder.writer
        self._stacks = observer.stacks
        self.links = links
        self._ops_seen: list[Any] = []  # kept alive, so that no id is used again
        self.sites: dict[tuple[Any, ...], KnownSite] = {}  # by all that `define` was given to make them

    def info_of(self, op: Any) -> OpInfo | None:
        """None for an op that is not recorded."""
        if id(op) not in self._infos:
            self._ops_seen.append(op)
            self._infos[id(op)] = self._learn(op)
            if self._infos[id(op)] is None:
                self.unrecorded.add(id(op))
        return self._infos[id(op)]

    def _learn(self, op: Any) -> OpInfo | None:
        if not isinstance(op, private.OpOverload):
            self._recorder.gaps.blind_spot(f"Ops inside {op} were not observed.")
            return None
        info = OpInfo(op)
        for callback in self.on_new_op:
            callback(info)
        return info if info.recorded else None

    def situate(self, frame: FrameType | None, tracked: bool, derived: bool) -> tuple[Situation, int]:
        """The situation of the op that a frame has just run, and the forward op that it is the backward of."""
        scope = self._recorder.scope
        phase, link = scope[0], NO_EVENT
        state = settings.common_state()
        tracked = tracked and state[2]
        derived = derived or tracked or phase is _BACKWARD
        anchor, node = self._stacks.anchor
        if frame is not anchor:
            node = self.node_at(frame)
        if phase is _BACKWARD and scope[1] is None and (forward := self.links.forward_of_running_node()):
            link, scope, forward_node = forward
            call_node = self.links.backward_call
            if (call_node and node.users is call_node.users) or not node.frames:  # else in their own backward or hook
                node = forward_node
        elif not node.frames and self._observer.backward_passes:  # a device thread has none of the script's frames
            node = self.links.place_of_running_node() or node
        if phase is None:
            phase = self._phase_of_loose_op(tracked, derived)
        return (derived, node, scope, phase, frame and frame.f_code.co_qualname, state), link

    def node_at(self, frame: FrameType | None) -> Node:
        node = self._stacks.at(frame)
        # Hundreds of ops may come from this frame. The anchor is dropped as the update ends.
        if self._recorder.scope[0] is _OPTIMIZER and frame:
            self._stacks.anchor_deeper(frame, node)
        return node

    def _phase_of_loose_op(self, tracked: bool, derived: bool) -> Phase:
        """For an op outside every model, backward pass and optimizer."""
        if tracked:
            self._observer.after_backward = False
        if not derived:
            return self._recorder.training.idle_phase
        return _OPTIMIZER if self._observer.after_backward else _FORWARD

    def kernel_settings(self, info: OpInfo, args: tuple[Any, ...]) -> Settings:
        """Those that choose this op's kernel, and the stream that it runs on."""
        of_kernel = settings.kernel_settings(info.tags, _device_of(args)) if info.heavy else ()
        return of_kernel + self._observer.digests.streams.setting()

    def define(
        self,
        lookup: tuple[Any, ...],
        parts: SiteParts,
        key: list[Any],
        arguments: dict[str, Any],
        frame: FrameType | None,
    ) -> KnownSite:
        """Describe a site at its first visit, and put it in `sites`."""
        if len(self.sites) >= _MAX_SITES:
            self.sites.clear()
        site = build_site(parts, key, arguments, self._stacks.via(frame), self._observer.digests)
        for slot in site.slots:
            self._observer.note_device(slot.device or "cpu")
        unseen = count_unseen(site.slots)
        # In an update, autograd makes no node. In a backward pass it does only when a layer is computed again.
        tracks_gradients = parts.state[2]
        if parts.phase is _BACKWARD:
            may_make_a_node = tracks_gradients
        else:
            may_make_a_node = tracks_gradients or parts.scope.phase is not _OPTIMIZER
        known = self.sites[lookup] = KnownSite(self._writer.define(site), site, unseen, may_make_a_node, {})
        return known

    def append(self, known: KnownSite, situation: Situation, link: int, digests: list[int], sources: list[int]) -> int:
        """Record the event, and return its number."""
        index = self._writer.add(known.handle, digests, sources, link)
        if known.unseen:
            self._recorder.gaps.unseen_tensors += known.unseen
        if known.may_make_a_node:
            self.note_node(index, situation)
        return index

    def note_node(self, event: int, situation: Situation) -> None:
        """Tie any autograd node that has just been made to this event."""
        _, node, scope, phase, _, _ = situation
        if phase is not _BACKWARD or self._recorder.scope.module is not None:
            self.links.note(event, scope, node)


def add_number(operands: Operands, name: str, value: float) -> None:
    key, digests, sources = operands
    key += name, float if type(value) is float else int
    digests.append(scalar_digest(value))
    sources.append(NO_EVENT)


def add_output(operands: Operands, name: str, view: View) -> None:
    key, digests, sources = operands
    key += name, view.spec
    digests.append(view.digest)
    sources.append(NO_EVENT)


def named_results(result: Any) -> list[tuple[str, Any]]:
    """What an op returned, with lists laid flat."""
    if not isinstance(result, list | tuple):
        return [("result", result)]
    flat = [item for part in result for item in (part if isinstance(part, list | tuple) else (part,))]
    return [(f"result.{position}", item) for position, item in enumerate(flat)]


def _device_of(args: tuple[Any, ...]) -> str:
    if not (args and isinstance(args[0], torch.Tensor)) or args[0].is_cpu:
        return "cpu"
    return args[0].device.type

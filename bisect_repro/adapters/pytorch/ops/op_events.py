"""Makes an event of an op whose operands have been read. Each site is described once, and looked up after that."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from bisect_repro.adapters.pytorch import private, settings
from bisect_repro.adapters.pytorch.memory.blocks import Touched, View, written_by
from bisect_repro.adapters.pytorch.observer import Observer
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.links import ForwardLinks
from bisect_repro.adapters.pytorch.ops.op_sites import SiteParts, build_site
from bisect_repro.recording.core.gaps import count_unseen
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import NO_EVENT, Phase, Site, scalar_digest
from bisect_repro.trace.writer import SiteHandle

# An op's key, its digests and its sources. The key alternates names with specs, scalar types or argument text.
Operands = tuple[list[Any], list[int], list[int]]
# Where and how an op runs: whether it works on what a model computed, and then as in `SiteParts`.
# It is a plain tuple because one is made for each op, and a named one takes five times as long.
Situation = tuple[bool, Node, Scope, Phase, str | None, settings.CommonState]

_MAX_SITES = 50_000
_FORWARD, _BACKWARD, _OPTIMIZER = Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER


class KnownSite(NamedTuple):
    handle: SiteHandle
    site: Site
    unseen: int  # how many of its tensors cannot be read
    may_make_a_node: bool


class OpEvents:
    def __init__(self, observer: Observer, links: ForwardLinks) -> None:
        self.on_new_op: list[Callable[[OpInfo], None]] = []
        self.infos: dict[int, OpInfo | None] = {}  # by the op's id, since hashing an op runs Python
        self._observer = observer
        self._recorder = observer.recorder
        self._writer = observer.recorder.writer
        self._stacks = observer.stacks
        self._links = links
        self._ops_seen: list[Any] = []  # kept alive, so that no id is used again
        self.sites: dict[tuple[Any, ...], KnownSite] = {}  # by all that `define` was given to make them

    def info_of(self, op: Any) -> OpInfo | None:
        """None for an op that is not recorded."""
        if id(op) not in self.infos:
            self._ops_seen.append(op)
            self.infos[id(op)] = self._learn(op)
        return self.infos[id(op)]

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
            node = self._stacks.at(frame)
            # Hundreds of ops may come from this frame. The anchor is dropped as the update ends.
            if phase is _OPTIMIZER and frame:
                self._stacks.anchor_deeper(frame, node)
        if phase is _BACKWARD and scope[1] is None and (forward := self._links.forward_of_running_node()):
            link, scope, forward_node = forward
            call_node = self._links.backward_call
            if (call_node and node.users is call_node.users) or not node.frames:  # else in their own backward or hook
                node = forward_node
        elif not node.frames and self._observer.backward_passes:  # a device thread has none of the script's frames
            node = self._links.place_of_running_node() or node
        if phase is None:
            phase = self._phase_of_loose_op(tracked, derived)
        return (derived, node, scope, phase, frame and frame.f_code.co_qualname, state), link

    def _phase_of_loose_op(self, tracked: bool, derived: bool) -> Phase:
        """For an op outside every model, backward pass and optimizer."""
        if tracked:
            self._observer.after_backward = False
        if not derived:
            return self._recorder.training.idle_phase
        return _OPTIMIZER if self._observer.after_backward else _FORWARD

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
        known = self.sites[lookup] = KnownSite(self._writer.define(site), site, unseen, may_make_a_node)
        return known

    def append(
        self,
        known: KnownSite,
        situation: Situation,
        link: int,
        digests: list[int],
        sources: list[int],
        touched: list[Touched],
    ) -> int:
        """Record the event as the writer of what it has `touched`, and return its number."""
        # The garbage collector soon stops looking at tuples of numbers, but not at lists.
        index = self._writer.add(known.handle, tuple(digests), tuple(sources), link)
        written_by(index, touched)
        if known.unseen:
            self._recorder.gaps.unseen_tensors += known.unseen
        if known.may_make_a_node:
            _, node, scope, phase, _, _ = situation
            if phase is not _BACKWARD or self._recorder.scope.module is not None:
                self._links.note(index, scope, node)
        return index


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


def device_of(args: tuple[Any, ...]) -> str:
    if not (args and isinstance(args[0], torch.Tensor)) or args[0].is_cpu:
        return "cpu"
    return args[0].device.type

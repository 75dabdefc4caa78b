"""Ranks and collectives. The recorder only watches them, and never starts one of its own."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo, Use
from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.trace.events import NO_EVENT, Role, Site


class Launch:
    """What the event that records a collective's result needs from the event that started it."""

    def __init__(self) -> None:
        self.event = NO_EVENT
        self.site: Site
        self.inputs: list[Reading] = []

    def describe(self, event: int, site: Site, digests: list[int], sources: list[int]) -> None:
        self.event, self.site = event, site
        readings = map(Reading, site.slots, digests, sources)
        self.inputs = [reading for reading in readings if reading.slot.role is not Role.OUTPUT]


class Membership(NamedTuple):
    rank: int
    ranks: int


def membership() -> Membership | None:
    if distributed.is_available() and distributed.is_initialized():
        return Membership(distributed.get_rank(), distributed.get_world_size())
    return None


def uses_on_this_rank(info: OpInfo, arguments: Mapping[str, Any]) -> dict[str, Use]:
    """What a broadcast overwrites on every rank but its root is no input."""
    if info.name == "c10d.broadcast_" and private.group_rank(arguments["process_group"]) != arguments["root_rank"]:
        return info.uses | {"tensors": Use.OVERWRITE}
    return info.uses


def is_replicated(model: nn.Module | None) -> bool:
    """Whether every rank is meant to hold the very same parameters."""
    if not isinstance(model, nn.parallel.DistributedDataParallel) or model.parameters_to_ignore:
        return False
    return distributed.is_initialized() and model.process_group.size() == distributed.get_world_size()


def when_joining(hooks: Hooks, callback: Callable[[], None]) -> None:
    """Call back as a process joins its first group."""

    def join(original: Callable[[Any], None], group: Any) -> None:
        original(group)
        if group is not None:
            callback()

    if distributed.is_available():
        hooks.intercept(*private.join_group(), join, lasting=True)


def around_callbacks(hooks: Hooks, unobserved: Callable[[], AbstractContextManager[None]]) -> None:
    """A gloo future runs its callback here or in gloo's thread, whichever is later, so it is never recorded."""

    def then(original: Callable[..., Any], future: Any, callback: Any) -> Any:
        with nullcontext() if torch.cuda.is_initialized() else unobserved():  # NCCL's always run here
            return original(future, callback)

    hooks.intercept(*private.FUTURE_THEN, then)


def when_reallocated(hooks: Hooks, callback: Callable[[torch.UntypedStorage], None]) -> None:
    """Sharding frees a parameter's storage and later gives it new memory, and neither is an op."""

    def resize_(original: Callable[..., Any], storage: torch.UntypedStorage, size: int) -> Any:
        was_empty = not storage.nbytes()
        result = original(storage, size)
        if was_empty and size:
            callback(storage)
        return result

    hooks.intercept(torch.UntypedStorage, "resize_", resize_)

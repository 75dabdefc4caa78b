"""Describes an op the first time that it is seen in a given place and shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.advice import NO_DETERMINISTIC_KERNEL
from bisect_repro.adapters.pytorch.catalog import OpInfo
from bisect_repro.adapters.pytorch.digests import Digests
from bisect_repro.adapters.pytorch.races import has_no_deterministic_kernel, may_race
from bisect_repro.recording.recorder import Scope
from bisect_repro.recording.stacks import Node
from bisect_repro.trace.events import Kind, Phase, Role, Settings, Site, Slot, Tag
from bisect_repro.trace.facts import Fact

OUTPUTS = object()  # in an op's key, separates what it was given from what it made
INTEGERS = frozenset({int})  # a list of these is one argument, and any other list is several
_TO_NUMBER = ("_local_scalar_dense", "item")
_TO_PYTHON = re.compile(
    r"\.(numpy|tolist|asarray|array)\("
)  # these conversions are no ops, so only the line shows them


class SiteParts(NamedTuple):
    info: OpInfo
    derived: bool
    node: Node
    scope: Scope
    phase: Phase
    caller: str | None
    state: settings.CommonState
    kernel: Settings
    partial: bool


def build_site(parts: SiteParts, key: Sequence[Any], arguments: Mapping[str, Any], via: str, digests: Digests) -> Site:
    info, scope = parts.info, parts.scope
    slots, texts = _slots_and_texts(key, digests)
    device = next((slot.device for slot in slots if slot.device not in ("", "cpu")), "cpu")
    in_force = dict(settings.common_settings(parts.state) + parts.kernel + scope.settings)
    tags = set(info.tags)
    if backend := settings.backend_of(info.base, arguments) if info.heavy else None:
        in_force[Fact.BACKEND] = backend
        tags |= {tag for tag, mark in ((Tag.CUDNN, "Cudnn"), (Tag.ONEDNN, "Mkldnn")) if backend.startswith(mark)}
    elif Tag.MATMUL in tags and device == "cpu" and any(slot.dtype in ("bfloat16", "float16") for slot in slots):
        tags.add(Tag.ONEDNN)
    if device != "cpu":
        tags.discard(Tag.ONEDNN)
    flags = {
        Tag.RANDOM: any(slot.role is Role.GENERATOR for slot in slots),
        Tag.TRANSPOSED: arguments.get("transposed") is True,
        Tag.PARTIAL: parts.partial,
        Tag.LEAVES: info.base in _TO_NUMBER or any(_TO_PYTHON.search(frame.source) for frame in parts.node.frames[:1]),
        Tag.RACING: may_race(info.base, arguments, device, in_force),
    }
    if flags[Tag.RACING] and has_no_deterministic_kernel(info.base, device):
        in_force[Fact.THREADS_FROM] = NO_DETERMINISTIC_KERNEL
    return Site(
        Kind.OP,
        info.name,
        parts.phase,
        slots,
        parts.node.frames,
        scope.module,
        scope.model,
        via if parts.phase is not Phase.BACKWARD else "",
        texts,
        tuple(in_force.items()),
        frozenset(tags | {tag for tag, holds in flags.items() if holds}),
        parts.derived,
        parts.node.library,
    )


def _slots_and_texts(key: Sequence[Any], digests: Digests) -> tuple[tuple[Slot, ...], Settings]:
    slots, texts, role = [], [], Role.INPUT
    for name, piece in zip(key[::2], key[1::2], strict=True):
        if name is OUTPUTS:
            role = Role.OUTPUT
        elif isinstance(piece, str):
            texts.append((name, piece))
        elif isinstance(piece, tuple):
            slots.append(digests.slot(role, name, piece))
        elif piece is torch.Generator:
            slots.append(Slot(Role.GENERATOR, name))
        else:
            slots.append(Slot(Role.SCALAR if role is Role.INPUT else role, name, piece.__name__))
    return tuple(slots), tuple(texts)

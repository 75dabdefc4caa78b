"""Describes an op the first time that it is seen in a given place and shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.races import race_in
from bisect_repro.recording.core.recorder import Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.trace.events import Kind, Phase, Role, Settings, Site, Slot, Tag
from bisect_repro.trace.facts import Fact

OUTPUTS = object()  # in an op's key, separates what it was given from what it made
INTEGERS = frozenset({int})  # a list of these is one argument, and any other list is several
_OPTIONS = frozenset({type(None), bool, str, torch.dtype, torch.layout, torch.memory_format, torch.device})
_OPTION_ITEMS = (frozenset[type](), INTEGERS, frozenset({bool}))
_TO_NUMBER = ("_local_scalar_dense", "item")
# These conversions are no ops, so only the line shows them.
_TO_PYTHON = re.compile(r"\.(numpy|tolist|asarray|array)\(")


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


def is_option(value: Any) -> bool:
    """Whether an op's argument is a plain value that has no slot in its event."""
    return type(value) in _OPTIONS or (type(value) is list and set(map(type, value)) in _OPTION_ITEMS)


def build_site(parts: SiteParts, key: Sequence[Any], arguments: Mapping[str, Any], via: str, digests: Digests) -> Site:
    info, scope = parts.info, parts.scope
    slots, texts = _slots_and_texts(key, digests)
    device = next((slot.device for slot in slots if slot.device not in ("", "cpu")), "cpu")
    in_force = dict(settings.common_settings(parts.state) + parts.kernel + scope.settings)
    backend = settings.backend_of(info.base, arguments) if info.heavy else None
    if backend:
        in_force[Fact.BACKEND] = backend
    tags = _with_library(info.tags, backend, device, slots)
    race = race_in(info.base, arguments, device, in_force)
    in_force |= race or {}
    flags = {
        Tag.RANDOM: any(slot.role is Role.GENERATOR for slot in slots),
        Tag.TRANSPOSED: arguments.get("transposed") is True,
        Tag.PARTIAL: parts.partial,
        Tag.LEAVES: info.base in _TO_NUMBER or any(_TO_PYTHON.search(frame.source) for frame in parts.node.frames[:1]),
        Tag.RACING: race is not None,
    }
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
        tags | {tag for tag, holds in flags.items() if holds},
        parts.derived,
        parts.node.library,
    )


def _with_library(tags: frozenset[str], backend: str | None, device: str, slots: Sequence[Slot]) -> frozenset[str]:
    """An op's tags, with that of the library whose kernel runs it."""
    if backend and backend.startswith("Cudnn"):
        tags |= {Tag.CUDNN}
    if device != "cpu":
        return tags - {Tag.ONEDNN}
    is_narrow = any(slot.dtype in ("bfloat16", "float16") for slot in slots)
    uses_onednn = backend.startswith("Mkldnn") if backend else Tag.MATMUL in tags and is_narrow
    return tags | {Tag.ONEDNN} if uses_onednn else tags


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

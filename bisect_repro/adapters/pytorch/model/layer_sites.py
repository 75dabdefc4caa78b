"""Describes the calls of layers. Each description is made once, since a model makes the same calls at every step."""

from typing import NamedTuple

import torch
from torch import nn

from bisect_repro.adapters.pytorch import settings
from bisect_repro.adapters.pytorch.model.models import LayerPath
from bisect_repro.recording.core.memo import Memo
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.stacks import Node
from bisect_repro.recording.objects.inert import kept_for_each_class
from bisect_repro.trace.events import Kind, Phase, Settings, Site, Tag
from bisect_repro.trace.facts import Fact, Mode

_MOST_REMEMBERED = 20_000
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TAGS: dict[type | tuple[type, ...], frozenset[str]] = {
    nn.Linear: frozenset({Tag.MATMUL}),
    _CONVOLUTIONS: frozenset({Tag.CONVOLUTION}),
    nn.RNNBase: frozenset({Tag.RNN, Tag.MATMUL}),
    nn.MultiheadAttention: frozenset({Tag.ATTENTION, Tag.MATMUL}),
}
_RUN_BY_A_LIBRARY = frozenset({Tag.CONVOLUTION, Tag.RNN})


class Sites(NamedTuple):
    layer: Site
    gradient: Site  # that of the layer's output


class LayerSites:
    def __init__(self) -> None:
        self.kernel_settings: Settings = ()  # below the `ops` level, those in force as the model was called
        self._scopes = Memo(_make_scope, _MOST_REMEMBERED)
        self._sites = Memo(_make_sites, _MOST_REMEMBERED)

    def scope_of(self, module: nn.Module, place: LayerPath, is_recomputed: bool) -> Scope:
        return self._scopes[place, is_recomputed, bool(module.training), settings.autocast_setting()]

    def sites_of(self, module: nn.Module, scope: Scope, node: Node, inputs: list[Reading]) -> Sites:
        tags = _tags_of(type(module))
        if inputs and not tags.isdisjoint(_RUN_BY_A_LIBRARY):
            tags = tags | _library_on(inputs[0].slot.device)
        return self._sites[type(module).__name__, tags, scope, node, settings.common_state(), self.kernel_settings]


def _make_scope(key: tuple[LayerPath, bool, bool, Settings]) -> Scope:
    place, is_recomputed, is_training, autocast = key
    in_force = ((Fact.MODE, Mode.TRAIN if is_training else Mode.EVAL), *autocast)
    return Scope(Phase.BACKWARD if is_recomputed else Phase.FORWARD, place.path, place.model.label, in_force)


def _make_sites(key: tuple[str, frozenset[str], Scope, Node, settings.CommonState, Settings]) -> Sites:
    name, tags, scope, node, state, of_kernels = key
    layer = Site(
        Kind.LAYER,
        name,
        Phase.FORWARD,
        stack=node.frames,
        module=scope.module,
        model=scope.model,
        settings=scope.settings + settings.common_settings(state) + of_kernels,
        tags=tags,
        derived=True,
        library=node.library,
    )
    return Sites(layer, layer._replace(kind=Kind.GRADIENT, phase=Phase.BACKWARD))


def _library_on(device: str) -> set[str]:
    """The tag of the library that runs convolutions and RNNs there, if one does."""
    if not device.startswith("cuda"):
        return {Tag.ONEDNN}
    return {Tag.CUDNN} if torch.backends.cudnn.enabled else set()


@kept_for_each_class
def _tags_of(kind: type) -> frozenset[str]:
    return next((tags for kinds, tags in _TAGS.items() if issubclass(kind, kinds)), frozenset())

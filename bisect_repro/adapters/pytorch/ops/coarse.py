"""An experiment: the model computes with fewer bits, which shows how far rounding alone moves each tensor.

Each op's inputs are rounded. That is no draw and keeps their order, so masks, ties and a maximum still work.
"""

from functools import cache
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo, Use
from bisect_repro.adapters.pytorch.ops.dispatch import QuietMode
from bisect_repro.adapters.pytorch.ops.inner_ops import run_op
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.trace.events import Phase
from bisect_repro.trace.precision import FRACTION_BITS, TRUSTED_BITS

_AS_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class CoarseMode(QuietMode):
    def __init__(self, most_bits: int, recorder: Recorder) -> None:
        super().__init__()
        self._most_bits = most_bits
        self._recorder = recorder

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(private.is_distributed, types)):
            return NotImplemented  # it comes back as ops on this rank's shard
        if not types and self._is_the_models(args) and not private.working_out_shapes():
            args = tuple(self._rounded(value) if place in _read_by(op) else value for place, value in enumerate(args))
        return run_op(op, *args, **(kwargs or {}))

    def _is_the_models(self, args: tuple[Any, ...]) -> bool:
        """The first weights, the data and the updates are left alone. A loss is known by what autograd tracks."""
        phase = self._recorder.scope.phase
        if phase is not None:
            return phase in (Phase.FORWARD, Phase.BACKWARD)
        is_tracked = any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in args)
        return is_tracked and self._recorder.training.has_begun

    def _rounded(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return list(map(self._rounded, value))
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested or value.is_meta:
            return value
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype not in TRUSTED_BITS or not value.is_floating_point():
            return value
        return with_fewer_bits(value, FRACTION_BITS[dtype] - min(TRUSTED_BITS[dtype], self._most_bits))


@cache
def _read_by(op: Any) -> frozenset[int]:
    """The places of the arguments that an op computes from, and neither changes nor hands on."""
    if not isinstance(op, private.OpOverload):
        return frozenset()
    info = OpInfo(op)
    if not (info.recorded and info.needs_values):
        return frozenset()
    return frozenset(place for place, use in enumerate(info.uses.values()) if use in (Use.READ, Use.GLANCE))


def with_fewer_bits(values: torch.Tensor, dropped: int) -> torch.Tensor:
    """Rounded to the nearest, and a tie to the even. A tensor of whole numbers may hold positions, and is kept."""
    if torch.equal(values, values.round()):
        return values
    bits = values.view(_AS_INTEGERS[values.element_size()])
    is_odd = (bits >> dropped) & 1
    rounded = ((bits + is_odd + (2 ** (dropped - 1) - 1)) >> dropped << dropped).view(values.dtype)
    return torch.where(values.isfinite() & rounded.isfinite(), rounded, values)


private.hide_from_dynamo(CoarseMode.__torch_dispatch__)

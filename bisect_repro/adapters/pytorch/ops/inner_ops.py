"""Runs an op from the dispatch mode as it runs without one.

While a mode's handler runs, PyTorch switches off every feature that comes before the mode: autocast, lazy conjugation,
and the tracking of views and versions. The op itself has already been through them, but the ops that its kernel calls
have not. Without them `linear` picks another algorithm, `einsum` ignores autocast, a complex `pinv` is wrong, and
`_foreach_add_` counts no new version. So they are switched on again for the kernels that call other ops.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.private import Features

_MAY_CONJUGATE = re.compile(r"linalg|cholesky|triangular|lu_|qr|fft")
# Autocast may call an op with autocast off, and we cannot tell. It never does that to these, on the devices given.
_AUTOCAST_INSIDE = {
    "_trilinear": private.AUTOCAST_ON_CPU,
    "_transformer_encoder_layer_fwd": private.AUTOCAST,
    "linalg_pinv": private.AUTOCAST,
}


def run_op(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the op that the mode was handed, with the features that the ops inside it would have had."""
    features = _features_inside(op, torch.is_inference_mode_enabled())
    # A mode of the user's switches them off in the plain run too.
    if not features or private.in_users_mode():
        return op(*args, **kwargs)
    switched = private.switch_on_again(features)
    try:
        return op(*args, **kwargs)
    finally:
        private.switch_off(switched)


def runners_of(op: Any) -> tuple[Callable[..., Any], ...]:
    """The quickest functions that run this op as `run_op` does: outside inference mode, and inside it."""
    careful, bare = functools.partial(run_op, op), private.bare_call(op)
    return tuple(careful if _features_inside(op, mode) else bare for mode in (False, True))


@functools.lru_cache(maxsize=8192)
def _features_inside(op: Any, in_inference_mode: bool) -> Features:
    """The features that act on the ops which this op's kernel calls. Empty for most ops, which keeps them fast."""
    if not isinstance(op, private.OpOverload):
        return ()
    namespace, _, name = private.schema(op).name.partition("::")
    is_composite = private.is_composite(op)
    if namespace == "profiler":  # these mark every update, and touch no values
        return ()
    if not is_composite and (op.is_view or torch.Tag.pointwise in op.tags):
        return ()
    # Autograd takes composite ops apart. Where it does not run, each op reaches the mode just as it was called.
    called_directly = in_inference_mode or is_composite or namespace != "aten"
    features: Features = ()
    if called_directly or _MAY_CONJUGATE.search(name):
        features += private.LAZY_VALUES
    features += private.AUTOCAST if called_directly else _AUTOCAST_INSIDE.get(name, ())
    # Autograd switches this off beneath itself, except for ops that leave the tracking to their parts.
    updates_a_list = name.startswith("_foreach_") and name.endswith("_")
    tracked_inside = in_inference_mode or updates_a_list or private.is_python_custom_op(op)
    if tracked_inside and not private.tracks_own_views_and_versions(op):
        features += private.VIEWS_AND_VERSIONS
    return features


private.hide_from_dynamo(run_op)
private.hide_from_dynamo(_features_inside.__wrapped__)

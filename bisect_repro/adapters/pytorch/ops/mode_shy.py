"""Composite ops that ask whether a dispatch mode is on, and compute otherwise if it is.

Autograd takes a composite op apart before a mode sees it, so these get a kernel of ours at autograd's place in the
dispatcher. That also catches the calls that PyTorch makes itself, as attention calls `matmul`. In PyTorch's sources,
look for `isTensorSubclassLike`, which holds for every tensor under a mode.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from bisect_repro.adapters.pytorch import private

Runner = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # is given an op, its arguments and keyword arguments
_KEYS = ("AutogradCPU", "AutogradCUDA")
_dtype_of = inspect.getattr_static(Tensor, "dtype").__get__  # past a subclass's property, which is the user's code


def _always(*_: object, **__: object) -> bool:
    return True


def _broadcasts_a_constant(left: Tensor, right: Tensor, **_: object) -> bool:
    """Under a mode, `matmul` squeezes a batch of one that needs no gradient, and calls `mm` in place of `bmm`."""
    if left.dim() != 3 or right.dim() != 3:
        return False
    if not (private.is_ordinary(left) and private.is_ordinary(right)):
        return False  # before the sizes are read, which may be the compiler's symbols
    if left.size(0) == right.size(0):
        return False
    single = left if left.size(0) == 1 else right
    return single.size(0) == 1 and not single.requires_grad


def _adds_a_bias_of_another_type(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Under a mode, `linear` does not add its bias in place, so a wider one gives the result its type."""
    if bias is None or _dtype_of(bias) == _dtype_of(values):
        return False
    return all(map(private.is_ordinary, (values, weight, bias)))


def _smooths_weighted_labels(
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> bool:
    """Under a mode, the sum of the weights has a zero for each ignored label, which changes its order."""
    return weight is not None and label_smoothing > 0 and all(map(private.is_ordinary, (scores, labels, weight)))


def _pools_strided_values(values: Tensor, *_: object) -> bool:
    """Under a mode, the result takes the layout of the input, and the ops after it round differently."""
    needs_gradient = values.requires_grad and torch.is_grad_enabled()
    return private.is_ordinary(values) and not needs_gradient and not values.is_contiguous()


# Each op, and a test of its arguments that tells whether a mode would change this call.
_MODE_SHY: dict[str, Callable[..., bool]] = {
    # These would compute singular vectors or eigenvectors too, with an algorithm that rounds differently.
    "linalg_svdvals": _always,
    "linalg_eigvalsh": _always,
    "linalg_eigvals": _always,
    # It would divide a loss on the GPU by lengths on the CPU, and raise.
    "ctc_loss.Tensor": _always,
    # It calls `linalg_pinv` with autocast off, which the mode could not tell from a direct call.
    "pinverse": _always,
    "matmul": _broadcasts_a_constant,
    "matmul.out": _broadcasts_a_constant,
    "linear": _adds_a_bias_of_another_type,
    "cross_entropy_loss": _smooths_weighted_labels,
    "max_pool1d": _pools_strided_values,
}


class Shield:
    """Sends each call that a mode would change to `run_unseen`, in every thread, until it is removed."""

    def __init__(self, run_unseen: Runner) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._ops = [_op_named(name) for name in _MODE_SHY]
        with warnings.catch_warnings(action="ignore"):
            for op, (name, is_changed) in zip(self._ops, _MODE_SHY.items(), strict=True):
                kernel = _kernel_of(op, is_changed, run_unseen)
                for key in _KEYS:
                    private.override_kernel(self._library, name, kernel, key)  # another capture may be open

    def remove(self) -> None:
        private.remove_kernels(self._library, self._ops, _KEYS)


def _op_named(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def _kernel_of(op: Any, is_changed: Callable[..., bool], run_unseen: Runner) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(args):
            # The call comes from C++, where no `__torch_function__` would have heard of it.
            with private.no_torch_function():
                return kernel(*args, **kwargs)
        if is_changed(*args, **kwargs):
            return run_unseen(op, args, kwargs)
        return private.call_composite(op, *args, **kwargs)

    for function in (kernel, is_changed, run_unseen, private.is_ordinary, private.call_composite):
        private.hide_from_dynamo(function)
    return kernel

"""The ops that a kernel calls behave as they do without a recording: in inference mode, under autocast, and so on."""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import bisect_repro

pytestmark = pytest.mark.quick


@torch.library.custom_op("bisect_repro_tests::project", mutates_args=())
def project(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return rows @ weight.mH


# Each takes a batch of sequences and a square weight that needs gradients, as a model's does.
OPS = {
    "linear": functional.linear,
    "linear with a bias": lambda x, w: functional.linear(x, w, w[0]),
    "matmul": lambda x, w: x @ w.t(),
    "matmul from the left": lambda x, w: w @ x.mT,
    "inner": torch.inner,
    "einsum": lambda x, w: torch.einsum("bti,oi->bto", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "bilinear": lambda x, w: functional.bilinear(x, x, w.expand(2, -1, -1)),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x[0], w, w]),
    "matrix_power": lambda x, w: torch.linalg.matrix_power(w, 3),
    "vecdot": lambda x, w: torch.linalg.vecdot(x, w[0]),
    "pinv": lambda x, w: torch.linalg.pinv(x),
    "pinverse": lambda x, w: torch.pinverse(x),
    "cov": lambda x, w: torch.cov(x[:, 0]),
    "cdist": lambda x, w: torch.cdist(x, w),
    "hfft2": lambda x, w: torch.fft.hfft2(x),
    "attention": lambda x, w: functional.scaled_dot_product_attention(x, x @ w, x),
    "conv1d": lambda x, w: functional.conv1d(x.mT, w[:, :, None]),
    "layer_norm": lambda x, w: functional.layer_norm(x, w[0].shape, w[0]),
    "rms_norm": lambda x, w: functional.rms_norm(x, w[0].shape, w[0]),
    "views of a weight": lambda x, w: (w.reshape(-1), w.mH, w.narrow(0, 1, 2), *w.tensor_split(2)),
    "a custom op": project,
}
LAYOUTS = {
    "dense": lambda x: x,
    "last position": lambda x: x[:, -1:],
    "every other position": lambda x: x[:, ::2],
    "transposed": lambda x: x.transpose(0, 1),
    "broadcast": lambda x: x[:1].expand(3, -1, -1),
}
GRADIENT_MODES = {"inference": torch.inference_mode, "no_grad": torch.no_grad, "grad": contextlib.nullcontext}


def describe(result):
    tensors = result if isinstance(result, tuple | list) else [result]
    return [(each.dtype, each.shape, each.requires_grad, bits(each)) for each in tensors]


def bits(tensor):
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def sweep(gradient_mode, dtype, autocast):
    torch.manual_seed(0)
    inputs, weight = torch.randn(3, 9, 64, dtype=dtype), torch.randn(64, 64, dtype=dtype, requires_grad=True)
    results = {}
    for op, layout in itertools.product(OPS, LAYOUTS):
        # Some ops take no complex numbers. Under a recording the same ones must be missing.
        with gradient_mode(), torch.autocast("cpu", enabled=autocast), contextlib.suppress(RuntimeError):
            results[op, layout] = OPS[op](LAYOUTS[layout](inputs), weight)
    return results


@pytest.mark.parametrize("gradient_mode", GRADIENT_MODES)
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.cfloat, False)])
def test_ops_that_call_other_ops_keep_their_bits(gradient_mode, dtype, autocast):
    plain = sweep(GRADIENT_MODES[gradient_mode], dtype, autocast)
    with bisect_repro.capture("a.h5"):
        recorded = sweep(GRADIENT_MODES[gradient_mode], dtype, autocast)
    assert len(plain) >= 80
    assert recorded.keys() == plain.keys()
    assert [case for case in plain if describe(recorded[case]) != describe(plain[case])] == []


def inference_outside_the_window():
    layer = nn.Linear(256, 500, bias=False)
    with torch.inference_mode():
        return [layer(torch.randn(size, 9, 256)[:, -1:]) for size in (2, 3, 8)]


def inference_tensors_used_later():
    with torch.inference_mode():
        features = torch.randn(3, 9, 64)
    with torch.autocast("cpu"):
        return torch.einsum("bti,bsi->bts", features, features)


def fused_encoder_under_autocast():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    with torch.no_grad(), torch.autocast("cpu"):
        return layer(torch.randn(3, 5, 16))


def backward_formulas_that_notice_a_mode():
    square, value = torch.randn(9, 9, dtype=torch.cfloat, requires_grad=True), torch.randn((), requires_grad=True)
    filled = torch.randn(50, 50).masked_fill(torch.rand(50, 50) > 0.5, value)
    results = filled, *torch.linalg.eig(square), *torch.linalg.eigh(square + square.mH)
    sum((result.abs() * torch.randn(result.shape)).sum() for result in results).backward()
    return square.grad, value.grad


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def under_a_mode_of_the_users():
    with Passing():
        return inference_tensors_used_later()


@pytest.mark.parametrize(
    "work",
    [
        inference_outside_the_window,
        inference_tensors_used_later,
        fused_encoder_under_autocast,
        backward_formulas_that_notice_a_mode,
        under_a_mode_of_the_users,
    ],
)
def test_other_ways_to_reach_such_an_op(work):
    torch.manual_seed(0)
    plain = work()
    torch.manual_seed(0)
    with bisect_repro.capture("a.h5", steps="0"):
        recorded = work()
    assert describe(recorded) == describe(plain)


def test_an_op_on_a_list_still_spoils_a_tensor_that_backward_needs():
    with bisect_repro.capture("a.h5"):
        weight = torch.ones(3, requires_grad=True)
        loss = (weight * weight).sum()
        with torch.no_grad():
            torch._foreach_add_([weight], 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def versions_after_each_update():
    versions = {}
    names = [name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_")]
    for name, mode, count in itertools.product(names, GRADIENT_MODES, range(3)):
        target = torch.full((3,), 0.5)
        others = [[torch.ones(3)]] * count
        with GRADIENT_MODES[mode](), contextlib.suppress(TypeError):
            getattr(torch, name)([target], *others)
            versions[name, mode, count] = target._version
    kinds = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad
    for kind, way in itertools.product(kinds, ("foreach", "fused")):
        weight = torch.ones(3, requires_grad=True)
        weight.grad = torch.ones(3)
        kind([weight], lr=0.1, **{way: True}).step()
        versions[kind, way] = weight._version
    return versions


def test_updates_of_lists_count_the_same_versions():
    with warnings.catch_warnings(action="ignore"):
        plain = versions_after_each_update()
        with bisect_repro.capture("a.h5"):
            assert versions_after_each_update() == plain
    assert plain["_foreach_mul_", "no_grad", 1] == 1

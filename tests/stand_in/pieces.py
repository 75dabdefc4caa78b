"""What the tests on the stand-in device share."""

import torch
from stand_in_cuda import jitter, raw
from torch import nn


class Double(torch.autograd.Function):
    """Its kernels fill fresh memory through its pointer."""

    @staticmethod
    def forward(context, values, races):
        context.races = races
        doubled = torch.empty_like(values)  # fresh in forward
        raw(doubled)[...] = raw(values) * 2 * (jitter(values.shape) if races == "forward" else 1)
        return doubled

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.contiguous()
        doubled = torch.empty_like(gradient)  # fresh in backward
        raw(doubled)[...] = raw(gradient) * 2 * (jitter(gradient.shape) if context.races == "backward" else 1)
        return doubled, None


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def around(function):
    return nn.Sequential(nn.Linear(64, 64), Layer(function), nn.Linear(64, 4))


def train(build, *, device="cuda", optimize=None, backward=torch.Tensor.backward, before=None):
    torch.manual_seed(0)
    model = build().to(device)
    optimizer = (optimize or torch.optim.SGD)(model.parameters(), lr=0.1)
    if before:
        before(model)
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(torch.randn(64, 64).to(device)).square().mean())
        optimizer.step()
    return model

"""Activations that are worked out again or kept on the host, a gradient penalty, and a save that is loaded."""

import io

import torch
from recipes import DEVICE, mlp, show_weights, train
from torch.utils.checkpoint import checkpoint

model = mlp()


def loss():
    batch = torch.randn(64, 256, device=DEVICE, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        scores = model(batch)
    (slope,) = torch.autograd.grad(scores.sum(), batch, create_graph=True)
    return checkpoint(model, batch, use_reentrant=False).square().mean() + slope.square().mean()


train(model, loss)
torch.save(model.state_dict(), saved := io.BytesIO())
model.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
train(model, loss)
show_weights(model)

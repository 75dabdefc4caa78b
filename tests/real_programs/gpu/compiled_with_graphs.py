"""torch.compile's own CUDA graphs."""

import torch
from recipes import DEVICE, mlp, show_weights, train

model = torch.compile(mlp(), mode="reduce-overhead")
train(model, lambda: model(torch.randn(64, 256, device=DEVICE)).square().mean(), steps=6)
show_weights(model)

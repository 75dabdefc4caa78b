"""A model whose forward and backward passes are CUDA graphs."""

import torch
from recipes import mlp, show_weights, train

model = torch.cuda.make_graphed_callables(mlp(), (torch.randn(64, 256, device="cuda"),))
train(model, lambda: model(torch.randn(64, 256, device="cuda")).square().mean())
show_weights(model)

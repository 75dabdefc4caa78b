"""A GPT under torch.compile, which writes Triton kernels for it."""

import torch
from recipes import DEVICE, GPT, show_weights, text, train

model = torch.compile(GPT().to(DEVICE))
train(model, lambda: model(text()))
show_weights(model)

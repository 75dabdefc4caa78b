"""A GPT on each of the fused attention kernels, with and without dropout, and a fused optimizer."""

import torch
from recipes import DEVICE, GPT, show_weights, text, train
from torch.nn.attention import SDPBackend, sdpa_kernel

model = GPT().to(DEVICE)


def loss():
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(text())


for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
    for model.dropout in (0.0, 0.125):
        with sdpa_kernel([backend, SDPBackend.MATH]):
            train(model, loss, steps=1, fused=True)
show_weights(model)

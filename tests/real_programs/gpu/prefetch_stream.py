"""Batches are copied on a side stream one step ahead, and losses go back to pinned memory without a wait."""

import torch
from fingerprint import show
from recipes import mlp

model, side = mlp(), torch.cuda.Stream()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def fetch():
    with torch.cuda.stream(side):
        return torch.randn(4096, 256).pin_memory().cuda(non_blocking=True).mul_(2)


upcoming, losses = fetch(), []
for _ in range(5):
    torch.cuda.current_stream().wait_stream(side)
    batch, upcoming = upcoming, fetch()
    batch.record_stream(torch.cuda.current_stream())
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach().to("cpu", non_blocking=True))
torch.cuda.synchronize()
show(*model.parameters(), *losses)

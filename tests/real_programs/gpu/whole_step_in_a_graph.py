"""Three steps of warm-up on a side stream, and then a whole step in a CUDA graph."""

import torch
from recipes import mlp, show_weights

model, batch = mlp(), torch.randn(64, 256, device="cuda")
optimizer = torch.optim.Adam(model.parameters(), capturable=True)


def step():
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        step()
torch.cuda.current_stream().wait_stream(side)
with torch.cuda.graph(graph):
    loss = step()
for _ in range(4):
    batch.copy_(torch.randn(64, 256))
    graph.replay()
    print("loss", loss.item())
show_weights(model)

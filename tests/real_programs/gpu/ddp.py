"""DistributedDataParallel over NCCL, on one rank."""

import torch
from recipes import DEVICE, join_as_only_rank, mlp, show_weights, train

join_as_only_rank()
model = torch.nn.parallel.DistributedDataParallel(mlp())
train(model, lambda: model(torch.randn(64, 256, device=DEVICE)).square().mean())
show_weights(model)
torch.distributed.destroy_process_group()

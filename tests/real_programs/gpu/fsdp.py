"""FSDP2 in bfloat16 over NCCL, on one rank."""

import torch
from fingerprint import show
from recipes import DEVICE, join_as_only_rank, mlp, train
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

join_as_only_rank()
model = mlp()
for part in (model[0], model[3], model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
train(model, lambda: model(torch.randn(64, 256, device=DEVICE)).square().mean())
show(*(weights.full_tensor() for weights in model.parameters()))
torch.distributed.destroy_process_group()

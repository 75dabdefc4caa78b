"""What the programs in `gpu/` share. With DETERMINISTIC_KERNELS set, they turn on PyTorch's deterministic kernels."""

import os

import torch
from fingerprint import show
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, WIDTH, LENGTH, HEADS = 512, 128, 512, 2

if os.environ.get("DETERMINISTIC_KERNELS"):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
torch.manual_seed(0)


class GPT(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout = dropout
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        self.attend = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, text):
        hidden = self.words(text[:, :-1])
        heads = self.attend(self.norm(hidden)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        logits = self.head(hidden + self.mix(attended.transpose(1, 2).flatten(2)))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def text():
    return torch.randint(WORDS, (4, LENGTH + 1)).to(DEVICE)


def mlp():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)).to(DEVICE)


def train(model, loss_of, steps=4, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def show_weights(model):
    show(*(tensor.double() for tensor in model.state_dict().values()))


def join_as_only_rank():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)

"""A GPT of its own class under torch.compile, with tied weights, accumulation, clipping and an evaluation."""

import torch
from fingerprint import show
from torch import nn
from torch.nn import functional

WORDS, WIDTH, LENGTH, HEADS = 50, 16, 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attend = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))

    def forward(self, hidden):
        heads = self.attend(self.norm(hidden)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return hidden + self.mix(attended.transpose(1, 2).flatten(2))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.block = Block()
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, text):
        logits = self.head(self.block(self.words(text[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def random_text():
    return torch.randint(WORDS, (4, LENGTH + 1))


torch.manual_seed(0)
model = torch.compile(GPT())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(3):
    for _ in range(2):
        (model(random_text()) / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    validation_loss = model.eval()(random_text())
show(*model.state_dict().values(), validation_loss)

"""Times `compare --tolerant` on many ranks against one process, and on a long generation against a forward pass.

The ranks are recorded one after another in this process, each with its own rows and the whole batch's gradients.
"""

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import bisect_repro

STEPS, ROWS = 4, 128


def gpt2():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=1000, n_embd=64, n_layer=4, n_head=4, n_positions=2048)).eval()


def train(path, rank, ranks, gradients):
    model, data = gpt2(), torch.randint(1000, (STEPS, ROWS, 16))
    with patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)), bisect_repro.capture(path, level="layers"):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(data[:, rank::ranks]):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            own = [weight.grad for weight in model.parameters()]
            for weight, gradient in zip(model.parameters(), gradients.setdefault(step, own), strict=True):
                weight.grad = gradient
            optimizer.step()


@torch.no_grad()
def generate(folder, length):
    model, prompt = gpt2(), torch.tensor([[1, 2, 3, 4]])
    with bisect_repro.capture(folder / "a.h5", level="layers"):
        tokens = model.generate(prompt, do_sample=True, min_new_tokens=length, max_new_tokens=length, pad_token_id=0)
    with bisect_repro.capture(folder / "b.h5", level="layers"):
        model(tokens)


def measure(label, folder):
    began = time.perf_counter()
    verdict = bisect_repro.compare(folder / "a.h5", folder / "b.h5", tolerant=True).verdict
    seconds, size = time.perf_counter() - began, sum(file.stat().st_size for file in folder.iterdir())
    print(f"| {label} | {size / 1e6:.0f} MB | {seconds:.1f} s | {verdict} |", flush=True)


def main():
    for ranks in (8, 64):
        with tempfile.TemporaryDirectory() as name:
            gradients = {}
            train(Path(name, "a.h5"), 0, 1, gradients)
            for rank in range(ranks):
                train(Path(name, "b.h5"), rank, ranks, gradients)
            measure(f"{ranks} ranks", Path(name))
    for length in (100, 1000):
        with tempfile.TemporaryDirectory() as name:
            generate(Path(name), length)
            measure(f"{length:,} tokens", Path(name))


if __name__ == "__main__":
    main()

"""The models that the benchmark trains. Each builder returns a model and a function that gives its loss."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy


def mlp(device):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    inputs, labels = torch.randn(64, 256, device=device), torch.randint(256, (64,), device=device)
    return model.to(device), lambda: cross_entropy(model(inputs), labels)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *convolution(before, after, 3, stride), nn.ReLU(True), *convolution(after, after, 3, 1)
        )
        self.shortcut = nn.Sequential(*convolution(before, after, 1, stride)) if stride > 1 else None

    def forward(self, inputs):
        return (self.body(inputs) + (self.shortcut(inputs) if self.shortcut else inputs)).relu_()


def convolution(before, after, size, stride):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet18(device):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    images, labels = torch.randn(16, 3, 64, 64, device=device), torch.randint(1000, (16,), device=device)
    return model.to(device), lambda: cross_entropy(model(images), labels)


def transformer(device):
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 1000))
    tokens = torch.randint(1000, (8, 128), device=device)
    return model.to(device), lambda: cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def compiled(device):
    """The transformer through `torch.compile`."""
    model, _ = transformer(device)
    tokens = torch.randint(1000, (8, 128), device=device)
    forward = torch.compile(lambda tokens: model(tokens))
    return model, lambda: cross_entropy(forward(tokens).flatten(0, 1), tokens.flatten())


def large(device):
    """A transformer of GPT-2's size in bfloat16, whose batch keeps a GPU busy."""
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12)]
    model = nn.Sequential(nn.Embedding(32_000, 768), *layers, nn.Linear(768, 32_000))
    tokens = torch.randint(32_000, (32, 1024), device=device)
    loss = torch.autocast(device, torch.bfloat16)(lambda: cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()))
    return model.to(device), loss


def distilgpt2(device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50_000, (2, 128), device=device)
    return model.to(device), lambda: model(tokens, labels=tokens).loss


MODELS = {builder.__name__: builder for builder in (mlp, resnet18, transformer, compiled, large, distilgpt2)}
ON_REQUEST = ("large", "distilgpt2")

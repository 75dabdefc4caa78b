"""The Trainer at one global batch, on any number of ranks. With `fault`, each rank divides by its own tokens."""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
tokens, lengths = torch.randint(32, (24, 10)), torch.randint(3, 11, (24, 1))
rows = [
    {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}
    for ids, real in zip(tokens, torch.arange(10) < lengths, strict=True)
]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
    average_tokens_across_devices="fault" not in sys.argv,
    num_train_epochs=1,
    report_to=[],
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=rows).train()

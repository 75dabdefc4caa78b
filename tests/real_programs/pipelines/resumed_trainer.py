"""The Trainer restores the global generators, and knows nothing of the collator's."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


class Masking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)  # fault

    def __call__(self, rows):
        tokens = torch.stack(rows)
        hidden = torch.rand(tokens.shape, generator=self.generator) < 0.3
        return {"input_ids": tokens.masked_fill(hidden, 0), "labels": tokens}


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=2, save_strategy="epoch", report_to=[], use_cpu=True
)
trainer = Trainer(model, arguments, Masking(), list(torch.randint(32, (12, 8))))
trainer.train("out/checkpoint-3" if "b" in sys.argv else None)

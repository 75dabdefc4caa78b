"""Samples from a model, and scores the samples in one forward pass that counts the left padding as positions."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)).eval()
prompts = torch.tensor([[3, 4, 6, 8], [0, 0, 3, 5]])
with torch.no_grad():
    tokens = model.generate(prompts, attention_mask=prompts != 0, do_sample=True, min_new_tokens=5, max_new_tokens=5)
    scores = model(tokens, attention_mask=tokens != 0).logits  # fault

"""A tiny Llama that generates in inference mode: greedily, by sampling and by beam search."""

import torch
from fingerprint import show
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

set_seed(0)
config = LlamaConfig(vocab_size=500, hidden_size=256, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config).eval()
prompts = torch.randint(3, 500, (3, 9))
results = []
with torch.inference_mode():
    for strategy in ({"do_sample": False}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=4,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
            **strategy,
        )
        results += [output.sequences, *output.logits]
show(*results)

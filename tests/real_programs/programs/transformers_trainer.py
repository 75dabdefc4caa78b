"""The transformers Trainer with LoRA, loader workers, accumulation, evaluation and a checkpoint."""

import tempfile

import torch
from fingerprint import show
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


class Tokens(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = torch.randint(64, (rows, 12))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        tokens = self.rows[index].masked_fill(torch.rand(12) < 0.1, 0)
        return {"input_ids": tokens, "labels": tokens}


set_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
adapters = LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
model = get_peft_model(LlamaForCausalLM(config), adapters)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        dataloader_num_workers=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=Tokens(24), eval_dataset=Tokens(8)).train()
show(*model.state_dict().values())

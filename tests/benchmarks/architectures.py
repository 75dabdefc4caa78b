"""Trains a small copy of a real architecture for three steps, for `rounding.py`.

python architectures.py NAME [--autocast bfloat16|float16] [--plant]
"""

import argparse

import torch
import transformers

PLANTED = (0.03, 0.02, 0.015, 0.01)  # each makes the output of another matrix product too large by so much
WORDS, WIDTH = 256, 64
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = SIZES | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
BOTH_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
} | {"d_model": WIDTH, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STAGES = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}


def tokens():
    ids = torch.randint(3, WORDS, (4, 32))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}


def sound():
    return {"input_values": torch.randn(4, 4000), "labels": torch.randint(2, (4,))}


def spectra():
    return {"input_features": torch.randn(4, 80, 64), "labels": torch.randint(3, WORDS, (4, 16))}


ARCHITECTURES = {
    "llama": ("CausalLM", DECODER, tokens),
    "gpt2": ("CausalLM", TEXT, tokens),
    "gpt_neox": ("CausalLM", TEXT, tokens),
    "qwen3": ("CausalLM", DECODER, tokens),
    "gemma2": ("CausalLM", DECODER, tokens),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}, tokens),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 128, "word_embed_proj_dim": WIDTH}, tokens),
    "bloom": ("CausalLM", TEXT, tokens),
    "mamba": ("CausalLM", TEXT, tokens),
    "bert": ("MaskedLM", TEXT, tokens),
    "deberta-v2": ("MaskedLM", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, tokens),
    "albert": ("MaskedLM", TEXT | {"embedding_size": 32}, tokens),
    "t5": ("Seq2SeqLM", TEXT | {"d_kv": 16, "d_ff": 128, "num_layers": 2, "decoder_start_token_id": 0}, tokens),
    "bart": ("Seq2SeqLM", BOTH_HALVES, tokens),
    "whisper": ("SpeechSeq2Seq", BOTH_HALVES | {"max_source_positions": 32, "decoder_start_token_id": 1}, spectra),
    "wav2vec2": ("AudioClassification", SIZES | {"conv_dim": [32] * 7, "mask_time_prob": 0.0}, sound),
    "vit": ("ImageClassification", SIZES | {"image_size": 64}, images),
    "swin": ("ImageClassification", {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}, images),
    "convnext": ("ImageClassification", STAGES, images),
    "resnet": ("ImageClassification", STAGES | {"embedding_size": 16}, images),
    "mobilenet_v2": ("ImageClassification", {"depth_multiplier": 0.25}, images),
    "segformer": ("ImageClassification", STAGES | {"num_attention_heads": [1, 2, 4, 4]}, images),
}


def build(name):
    task, sizes, _ = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


def planted_layers(model):
    """Evenly spread over the layers that multiply by a matrix, the largest fault first."""
    kinds = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, transformers.pytorch_utils.Conv1D)
    # Mamba reads the weights of these two, and never calls them.
    never_called = ("dt_proj", "conv1d")
    paths = [
        path for path, each in model.named_modules() if isinstance(each, kinds) and not path.endswith(never_called)
    ]
    return {paths[len(paths) * number // len(PLANTED)]: size for number, size in enumerate(PLANTED)}


def train(name, autocast, plants):
    torch.manual_seed(0)
    model = build(name)
    for path, size in planted_layers(model).items() if plants else ():
        model.get_submodule(path).register_forward_hook(lambda _, __, out, size=size: out * (1 + size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=autocast == "float16")
    for _ in range(3):
        batch = ARCHITECTURES[name][2]()
        with torch.autocast("cpu", getattr(torch, autocast or "bfloat16"), enabled=bool(autocast)):
            loss = model(**batch).loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print("loss", loss.item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ARCHITECTURES)
    parser.add_argument("--autocast", choices=["bfloat16", "float16"])
    parser.add_argument("--plant", action="store_true")
    options = parser.parse_args()
    train(options.name, options.autocast, options.plant)

"""Tiny random checkpoints, written by transformers."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"


def save_tiny(folder, kind="llama", dtype=torch.bfloat16, seed=0, tokenizer=None, **overrides):
    settings = {
        "vocab_size": 49152 if tokenizer else 101,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start at constants, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer / name, folder)
    return folder

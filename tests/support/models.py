"""Tiny random checkpoints, written by transformers."""

import shutil
from itertools import pairwise

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"


def save_tiny(
    folder, kind="llama", dtype=torch.bfloat16, seed=0, tokenizer=None, gain=1, **overrides
):
    settings = {
        "vocab_size": AutoConfig.from_pretrained(tokenizer).vocab_size if tokenizer else 101,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
    }
    if kind == "gpt2":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start at constants, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.2
    model.lm_head.weight.data *= gain
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer / name, folder)
    return folder


def tokenizer_of(spellings):
    """Serialised. It takes the longest of the spellings at each place."""
    vocabulary = {text: token for token, text in enumerate(spellings)}
    model = models.WordPiece(vocabulary, unk_token=spellings[0], continuing_subword_prefix="")
    return Tokenizer(model).to_str()


# Two vocabularies of 101. The target's tokens from 60 on are two pieces each, and the small model's
# pieces from 60 on are two tokens each.
LETTERS = [chr(0x410 + i) for i in range(60)]
OURS = [*LETTERS, *(a + b for a, b in pairwise(LETTERS[:42]))]
THEIRS = [*LETTERS[::-1], *(b + a for a, b in pairwise(LETTERS[:42]))]
ONE_VOCABULARY = tokenizer_of(OURS), tokenizer_of(OURS)
TWO_VOCABULARIES = tokenizer_of(OURS), tokenizer_of(THEIRS)

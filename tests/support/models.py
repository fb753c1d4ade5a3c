"""The tests' models: tiny random checkpoints written by transformers, and three real ones.

`python -m tests.support.models` downloads the real ones.
"""

import json
import shutil
from itertools import pairwise

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

from serving.models.loader.loading import open_checkpoint

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"

END_OF_TEXT = "<|endoftext|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def save_tiny(
    folder, kind="llama", dtype=torch.bfloat16, seed=0, tokenizer=None, gain=1, **overrides
):
    """Save a random model of the family `kind`, in several shards, and return its folder.

    `tokenizer` is the folder of a model whose tokenizer it takes. `gain` scales its logits.
    """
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
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer += torch.randn(1) * 0.1
    model.lm_head.weight.data *= gain
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer / name, folder)
    return folder


def save_tiny_chat(folder, source, kind="llama", vocab_size=1024, **overrides):
    """Save a tiny model with a chat template, and the first tokens of the tokenizer in `source`.

    A byte-level BPE numbers its tokens in the order of its merges, so the first ones make a whole
    tokenizer. It loads and trains in a fraction of the time that 50,000 tokens take.
    """
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    vocab = {text: token for text, token in bpe["vocab"].items() if token < vocab_size - 1}
    vocab.setdefault(END_OF_TEXT, len(vocab))  # GPT-2 has it last
    bpe["vocab"] = vocab
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in vocab]
    for added in tokenizer["added_tokens"]:
        added["id"] = vocab[added["content"]]

    end = vocab[END_OF_TEXT]
    save_tiny(folder, kind, vocab_size=len(vocab), bos_token_id=end, eos_token_id=end, **overrides)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": END_OF_TEXT, "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def tokenizer_of(spellings):
    """Return a serialised tokenizer that takes the longest of the spellings at each place."""
    vocabulary = {text: token for token, text in enumerate(spellings)}
    model = models.WordPiece(vocabulary, unk_token=spellings[0], continuing_subword_prefix="")
    return Tokenizer(model).to_str()


# Two vocabularies of 101. The target's tokens from 60 on are two of the draft model's each, and the
# draft model's tokens from 60 on are two of the target's each.
LETTERS = [chr(0x410 + i) for i in range(60)]
TARGET_TOKENS = [*LETTERS, *(a + b for a, b in pairwise(LETTERS[:42]))]
DRAFT_TOKENS = [*LETTERS[::-1], *(b + a for a, b in pairwise(LETTERS[:42]))]
ONE_VOCABULARY = tokenizer_of(TARGET_TOKENS), tokenizer_of(TARGET_TOKENS)
TWO_VOCABULARIES = tokenizer_of(TARGET_TOKENS), tokenizer_of(DRAFT_TOKENS)


if __name__ == "__main__":
    open_checkpoint(SMALL)
    open_checkpoint(DEFAULT)
    open_checkpoint(GPT2, drafter=True)

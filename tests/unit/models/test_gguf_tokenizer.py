"""The tokenizer that is built from a GGUF file's vocabulary."""

import random
from pathlib import Path

import pytest
import tokenizers
from gguf import TokenType

from conf.errors import UserError
from serving.models.loader.loading import open_checkpoint
from serving.tokenizer.gguf_vocabulary import build_tokenizer
from serving.tokenizer.tokenizer import Tokenizer
from tests.support.gguf_files import vocabulary_of, write_gguf

CHAT = [{"role": "user", "content": "Hi"}]
PIECES = [*"aeT 01²½'.,\n\r\t/é語🦜", "  ", " the", "'ll", "2024", "<|im_end|>", "e\u0301"]


def tokenizer_of(tokens, types, **keys):
    """Build a tokenizer whose tokens are normal, unless `types` gives another type."""
    keys |= {"tokens": tokens, "token_type": [types.get(text, TokenType.NORMAL) for text in tokens]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(build_tokenizer(metadata, Path("m.gguf")))


def test_a_files_tokenizer_and_template_are_the_originals(tiny, smol, tmp_path):
    metadata = vocabulary_of(smol.folder) | {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "{{ tools[0].name }}{{ eos_token }}",
    }
    checkpoint = open_checkpoint(str(write_gguf(tmp_path / "m.gguf", tiny, ["F16"], metadata)))
    ours, original = checkpoint.load_tokenizer(), smol.load_tokenizer()
    # Not through transformers, whose class for this model leaves out the splitting of digits.
    published = tokenizers.Tokenizer.from_file(str(smol.folder / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(PIECES, k=12))
        tokens = published.encode(text).ids
        assert ours.encode(text, True) == tokens
        assert ours.decode(tokens) == original.decode(tokens)
    tokens = range(smol.spec.vocab_size)
    assert list(map(ours.token_bytes, tokens)) == list(map(original.token_bytes, tokens))
    options = {"template": None, "add_generation_prompt": True}
    assert ours.render_chat(CHAT, tools=[], **options) == original.render_chat(
        CHAT, tools=[], **options
    )
    assert ours.render_chat(CHAT, tools=[{"name": "f"}], **options) == "f<|im_end|>"
    assert checkpoint.eos == {0, 2}, "<|endoftext|> ends a reply too"


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["12", "3", "4", "a", "b", "<｜User｜>"]),
        ("qwen2", ["1", "2", "3", "4", "a", "b", "<｜User｜>"]),
        ("llama-bpe", ["<s>", "123", "4", "ab", "<｜User｜>"]),
    ],
)
def test_the_pre_tokenizers_name_decides_words_and_the_first_token(pre, pieces):
    tokens = ["<s>", "<｜User｜>", *"1234ab", "12", "123", "ab"]
    types = dict.fromkeys(tokens[:2], TokenType.CONTROL)
    tokenizer = tokenizer_of(tokens, types, model="gpt2", pre=pre, merges=["1 2"], bos_token_id=0)
    assert [tokens[token] for token in tokenizer.encode("1234ab<｜User｜>", True)] == pieces


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    types = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    types |= {"<0xC3>": TokenType.BYTE, "<0xA9>": TokenType.BYTE}
    tokens = [*types, *scores]
    keys = {"model": "llama", "scores": [scores.get(text, 0) for text in tokens]}
    tokenizer = tokenizer_of(tokens, types, **keys)
    encoded = tokenizer.encode("abc é</s>ab", True)
    expected = ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>", "▁", "ab"]
    assert [tokens[token] for token in encoded] == expected
    assert tokenizer.decode(encoded[1:6]) == "abc é"
    bare = tokenizer_of(tokens, types, **keys, add_space_prefix=False, add_bos_token=False)
    assert bare.encode("ab", True) == [tokens.index("ab")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "gpt2", "pre": "bloom"}, "pre-tokenizer 'bloom' is not supported"),
        ({"model": "gpt2"}, "lacks tokenizer.ggml.pre"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["a z"]}, "out of vocabulary"),
        ({"model": "t5"}, "'t5' is not supported"),
    ],
)
def test_a_vocabulary_that_would_be_guessed_at_is_refused(keys, message):
    with pytest.raises(UserError, match=f"m.gguf: .*{message}.*tokenizer=NAME"):
        tokenizer_of(["a"], {}, **keys)

"""Streaming text from tokens."""

import pytest
import tokenizers
from tokenizers import decoders, models

from serving.tokenizer.detokenizer import IncrementalDetokenizer
from serving.tokenizer.tokenizer import Tokenizer

TEXT = "B 語x🙂 é done"


@pytest.fixture(scope="module")
def smol_tokenizer(smol):
    return Tokenizer(smol.folder)


def stream(decode, tokens, every, stops=(), context=()):
    """Return the text, as put together from a chunk taken after every `every` tokens."""
    detokenizer = IncrementalDetokenizer(decode, stops, context)
    text = ""
    for count, token in enumerate(tokens, 1):
        if detokenizer.push(token):
            break
        if count % every == 0:
            text += detokenizer.take(final=False)
    return text + detokenizer.take(final=True)


@pytest.mark.parametrize("every", range(1, 7))
def test_a_character_that_spans_tokens_arrives_whole(smol_tokenizer, every):
    decode = smol_tokenizer.decode
    tokens = smol_tokenizer.encode(TEXT, add_special_tokens=False)
    assert b"".join(map(smol_tokenizer.token_bytes, tokens)) == TEXT.encode()
    assert "\ufffd" in "".join(decode([token]) for token in tokens)
    assert stream(decode, tokens, every) == TEXT
    assert stream(decode, tokens, every, ["🙂 é"]) == "B 語x"
    assert stream(decode, tokens, every, ["done!"]) == TEXT
    for cut in range(1, len(tokens)):
        assert stream(decode, tokens[:cut], every) == decode(tokens[:cut])


def test_sentencepiece_keeps_the_space_that_continues_a_prompt():
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1, "s": 2}, "s"))
    tokenizer.decoder = decoders.Metaspace()
    assert stream(tokenizer.decode, [1, 2, 1], 1, context=[0]) == " worlds world"
    assert stream(tokenizer.decode, [1, 2, 1], 1) == "worlds world"

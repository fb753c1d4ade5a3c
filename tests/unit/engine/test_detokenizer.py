import pytest
import tokenizers
from tokenizers import decoders, models

from serving.tokenizer.detokenizer import IncrementalDetokenizer
from serving.tokenizer.tokenizer import Tokenizer

TEXT = "B 語x🙂 é done"


def stream(decode, tokens, every, stops=(), context=()):
    text, chunks = IncrementalDetokenizer(decode, stops, context), []
    for count, token in enumerate(tokens, 1):
        if text.push(token):
            break
        if count % every == 0:
            chunks.append(text.take(final=False))
    return [*chunks, text.take(final=True)]


@pytest.mark.parametrize("every", range(1, 7))
def test_a_character_that_spans_tokens_arrives_whole(smol, every):
    vocabulary = Tokenizer(smol.folder)
    tokens = vocabulary.encode(TEXT, False)
    assert b"".join(map(vocabulary.token_bytes, tokens)) == TEXT.encode()
    assert "\ufffd" in "".join(vocabulary.decode([token]) for token in tokens)
    assert "".join(stream(vocabulary.decode, tokens, every)) == TEXT
    assert "".join(stream(vocabulary.decode, tokens, every, ["🙂 é"])) == "B 語x"
    assert "".join(stream(vocabulary.decode, tokens, every, ["done!"])) == TEXT
    for cut in range(1, len(tokens)):
        assert "".join(stream(vocabulary.decode, tokens[:cut], every)) == vocabulary.decode(
            tokens[:cut]
        )


def test_sentencepiece_keeps_the_space_that_continues_a_prompt():
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1, "s": 2}, "s"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(stream(tokenizer.decode, [1, 2, 1], 1, context=[0])) == " worlds world"
    assert "".join(stream(tokenizer.decode, [1, 2, 1], 1)) == "worlds world"

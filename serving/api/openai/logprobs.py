"""Writes logprobs in the forms of chat completions, of completions, and of vLLM."""

from collections.abc import Sequence
from dataclasses import replace

from serving.api.body import Json
from serving.core.outputs import Logprobs
from serving.tokenizer.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no -inf


def chat_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[Logprobs]
) -> list[Json]:
    """Describe each token, with its most likely alternatives."""
    return [
        {
            **_describe(tokenizer, token, own.chosen),
            "top_logprobs": [_describe(tokenizer, *other) for other in own.top],
        }
        for token, own in zip(tokens, logprobs, strict=True)
    ]


def prompt_logprobs(
    tokenizer: Tokenizer, prompt: Sequence[int], logprobs: Sequence[Logprobs], alternatives: int
) -> list[Json | None]:
    """Map the ids of each prompt token and its alternatives to their logprobs, as vLLM does."""
    entries: list[Json | None] = [None]  # nothing predicts the first token
    for token, own in zip(prompt[1:], logprobs, strict=True):
        ranked = [(other, value, rank) for rank, (other, value) in enumerate(own.top, 1)]
        entry = {}
        for other, value, rank in [(token, own.chosen, own.rank), *ranked[:alternatives]]:
            described = _describe(tokenizer, other, value)
            text, logprob = described["token"], described["logprob"]
            entry[str(other)] = {"logprob": logprob, "rank": rank, "decoded_token": text}
        entries.append(entry)
    return entries


class CompletionLogprobs:
    """Writes one choice's parallel lists, a chunk at a time."""

    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self._tokenizer = tokenizer
        self._alternatives = alternatives
        self._characters = 0  # in the text so far

    def write(self, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> Json:
        """A prompt's first token has None for its logprobs."""
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, own in zip(tokens, logprobs, strict=True):
            kept = replace(own, top=own.top[: self._alternatives]) if own else Logprobs(0.0, [])
            (entry,) = chat_logprobs(self._tokenizer, [token], [kept])
            top = {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
            lists["tokens"].append(entry["token"])
            lists["token_logprobs"].append(entry["logprob"] if own else None)
            lists["top_logprobs"].append(top if own else None)
            lists["text_offset"].append(self._characters)
            # A token may hold only part of a character, so those that start in it are counted.
            self._characters += sum(1 for byte in entry["bytes"] if byte & 0xC0 != 0x80)
        return lists


def _describe(tokenizer: Tokenizer, token: int, logprob: float) -> Json:
    raw = tokenizer.token_bytes(token)
    text = raw.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(raw)}

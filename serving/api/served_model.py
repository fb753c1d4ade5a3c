"""What the routes know of the model: its names, tokenizer, chat template and limits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from serving.api.chat.template import ChatTemplate
from serving.api.errors import ApiError
from serving.sampling.grammar import GrammarCompiler
from serving.tokenizer.tokenizer import Tokenizer

MAX_WHOLE_CHARACTERS = 1 << 20
PIECE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class ServedModel:
    """Each check raises an `ApiError` that blames the request's field `param`."""

    root: str  # its name on the hub, or its folder
    names: tuple[str, ...]  # those that /v1/models lists
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    grammars: GrammarCompiler
    vocab_size: int  # of the model's output, which may be padded beyond the tokenizer's
    context: int  # the most tokens in a prompt and its reply
    eos: frozenset[int]
    loras: Mapping[str, str] = field(default_factory=dict)  # adapters' fingerprints, by model name
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # by a request's field

    @property
    def name(self) -> str:
        return self.names[0]

    def listed_name(self, asked: str | None) -> str:
        """Return the name under which a request for this model is answered."""
        return asked if asked and asked in self.loras and asked != self.root else self.name

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in (self.root, *self.names, *self.loras):
            message = f"the model {name[:200]!r} is not served here; {self.name!r} is"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        largest = max(tokens, default=0)
        if largest >= self.vocab_size:
            raise ApiError(f"{param}: token {largest} is outside the vocabulary", param)

    def encode(
        self, text: str, param: str, *, add_special_tokens: bool, keep_last: int | None = None
    ) -> list[int]:
        """Tokenize a request's text. One that cannot possibly fit is refused unread.

        With `keep_last`, it is cut to that many of its last tokens instead.
        """
        max_characters = self.context * self.tokenizer.max_token_length
        if keep_last:
            tail = self._tail_with(text[-max_characters:], 2 * keep_last)
            return self.tokenizer.encode(tail, add_special_tokens)[-keep_last:]
        if len(text) > max_characters or len(self._tail_with(text, 2 * self.context)) < len(text):
            raise self.context_length_error(f"{len(text)} characters", param)
        return self.tokenizer.encode(text, add_special_tokens)

    def _tail_with(self, text: str, tokens: int) -> str:
        """Cut a very long text to an end that has about this many tokens, counted in pieces.

        Tokenizing takes a hundred times a text's own memory.
        """
        if len(text) > MAX_WHOLE_CHARACTERS:
            for start in range(len(text) - PIECE_CHARACTERS, 0, -PIECE_CHARACTERS):
                tokens -= len(self.tokenizer.encode(text[start : start + PIECE_CHARACTERS], False))
                if tokens < 0:
                    return text[start:]
        return text

    def context_length_error(self, what: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.context} tokens; {what} exceed it"
        return ApiError(message, param, code="context_length_exceeded")

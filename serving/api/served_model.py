"""The model as requests meet it."""

from collections.abc import Iterable
from dataclasses import dataclass

from serving.api.chat.template import ChatTemplate
from serving.api.errors import ApiError
from serving.api.openai.protocol import Conversation
from serving.sampling.grammar import GrammarCompiler
from serving.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    root: str  # its name on the hub, or its folder
    names: tuple[str, ...]
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: GrammarCompiler
    size: int  # of the model's output, which may be padded beyond the tokenizer's
    context: int
    eos: frozenset[int]

    @property
    def name(self) -> str:
        return self.names[0]

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in (self.root, *self.names):
            message = f"the model {name[:200]!r} is not served here; {self.name!r} is"
            raise ApiError(message, "model", 404, "model_not_found")

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if (largest := max(tokens, default=0)) >= self.size:
            raise ApiError(f"{param}: token {largest} is outside the vocabulary", param)

    def encode(self, text: str, special: bool, param: str) -> list[int]:
        if len(text) > self.context * self.tokenizer.longest_token:
            raise self.too_long(f"{len(text)} characters", param)
        return self.tokenizer.encode(text, special)

    def encode_chat(self, body: Conversation) -> list[int]:
        return self.encode(self.template.render(body), body.add_special_tokens, "messages")

    def too_long(self, what: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.context} tokens; {what} exceed it"
        return ApiError(message, param, code="context_length_exceeded")

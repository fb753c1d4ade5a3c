"""Follows one choice of a reply through the engine's outputs, and counts its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from serving.api.chat.reply_parser import Piece, ReplyParser
from serving.api.openai.protocol import GenerationRequest
from serving.api.openai.structured_output import callable_functions, reply_markup
from serving.api.served_model import ServedModel
from serving.core.outputs import RequestOutput
from serving.core.request import Request

PREDICTION_RUN = 3  # a predicted token counts as accepted within a run of this many in the reply


@dataclass(frozen=True)
class Update:
    """What one output adds to a choice."""

    output: RequestOutput
    pieces: list[Piece]
    is_first: bool


class Choice:
    def __init__(self, body: GenerationRequest, model: ServedModel, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None  # as in a chat completion
        self.stop_string: str | None = None
        self._body = body
        self._tokenizer = model.tokenizer
        self._markup = reply_markup(body, model, request.prompt)
        self._parser = ReplyParser(self._markup, callable_functions(body))
        self._started = False

    def add(self, output: RequestOutput) -> Update:
        if self._body.token_limit == 0:  # the engine always samples one token
            output = replace(output, tokens=[], text="", logprobs=[], finish="length")
        pieces = self._parser.push(output.text, final=output.finish is not None)
        if not self._body.include_reasoning:
            pieces = [piece for piece in pieces if piece.kind != "reasoning"]
        self.tokens += output.tokens
        self.cached_tokens = output.cached_tokens
        self.stop_string = output.stop_string
        has_called = output.finish == "stop" and self._parser.has_whole_calls
        self.finish_reason = "tool_calls" if has_called else output.finish
        is_first, self._started = not self._started, True
        return Update(output, pieces, is_first)

    def reasoning_tokens(self) -> int:
        """Count the tokens up to the end of the reasoning, its markers included."""
        reasoning = self._markup.reasoning
        if not (reasoning and self._markup.reasoning_apart):
            return 0
        spellings = [self._tokenizer.token_bytes(token) for token in self.tokens]
        text = b"".join(spellings)
        if not (self._markup.starts_in_reasoning or text.startswith(reasoning.start.encode())):
            return 0
        remaining = len(text) - len(text.partition(reasoning.end.encode())[2])
        count = 0
        while remaining > 0:
            remaining -= len(spellings[count])
            count += 1
        return count

    def accepted_prediction_tokens(self) -> int:
        """Count the prediction's tokens that the reply has too, whatever was drafted."""
        prediction = self.request.prediction
        length = min(PREDICTION_RUN, len(prediction))
        if not length:
            return 0
        in_reply = set(_runs(self.tokens, length))
        starts = [start for start, run in enumerate(_runs(prediction, length)) if run in in_reply]
        accepted = {start + offset for start in starts for offset in range(length)}
        return min(len(accepted), len(self.tokens))


def _runs(tokens: Sequence[int], length: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)]

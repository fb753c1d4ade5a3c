"""Writes the engine's outputs as one of Anthropic's messages, or as the events of its stream."""

import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from serving.api.blocks import Block, BlockWriter
from serving.api.body import Json
from serving.api.errors import ApiError
from serving.api.openai.choice import Choice

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of each kind of block's deltas, and the field that holds their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, choice: Choice, model_name: str) -> None:
        super().__init__(choice)
        self._fixed_fields = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks]
        return {**self._fixed_fields, "content": content, **self._stop(), "usage": self._usage()}

    def start_events(self) -> Iterator[Json]:
        unfilled: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = {**self._fixed_fields, **unfilled, "usage": self._usage()}
        yield {"type": "message_start", "message": message}

    def open_events(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def delta_event(self, block: Block, text: str) -> Json:
        kind, field = DELTAS[block.kind]
        delta = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def close_events(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def end_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def _stop(self) -> Json:
        choice = self.choice
        if choice.finish_reason == "stop" and choice.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
        return {"stop_reason": STOP_REASONS.get(str(choice.finish_reason)), "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input tokens leave out those that were cached."""
        choice = self.choice
        return {
            "input_tokens": len(choice.request.prompt) - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(choice.tokens),
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    # A call that was cut short keeps its whole arguments, as the client does with a stream.
    arguments = from_json(block.text or "{}", allow_partial=True)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}

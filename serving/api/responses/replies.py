"""Writes the engine's outputs as a response, or as the events of its stream."""

import time
import uuid
from collections.abc import Iterator
from itertools import count

from serving.api.blocks import Block, BlockWriter
from serving.api.body import Json
from serving.api.errors import ApiError
from serving.api.openai.choice import Choice
from serving.api.responses.protocol import ResponsesRequest

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "tools",
    "truncation",
}


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesRequest, choice: Choice, model_name: str) -> None:
        super().__init__(choice)
        self._sequence_numbers = count()
        given = body.model_dump(include={"text", "tool_choice"}, by_alias=True, exclude_unset=True)
        self._fixed_fields = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "store": False,
            "temperature": choice.request.sampling.temperature,
            "top_p": choice.request.sampling.top_p,
            "text": {"format": {"type": "text"}},
            "tool_choice": "auto",
            **body.model_dump(include=ECHOED_FIELDS),
            **given,
        }

    def whole(self) -> Json:
        choice = self.choice
        prompt, reply = len(choice.request.prompt), len(choice.tokens)
        is_cut = choice.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._finished_item(block) for block in self.blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": choice.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": reply,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens()},
                "total_tokens": prompt + reply,
            },
        }

    def start_events(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response("in_progress")}

    def open_events(self, block: Block) -> Iterator[Json]:
        item = _item(block, "in_progress", [])
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _event("response.content_part.added", block, part=_part(block))

    def delta_event(self, block: Block, text: str) -> Json:
        return _event(f"{EVENT_STEMS[block.kind]}.delta", block, delta=text)

    def close_events(self, block: Block) -> Iterator[Json]:
        done = f"{EVENT_STEMS[block.kind]}.done"
        if block.kind == "call":
            yield _event(done, block, name=block.name, arguments=block.text)
        else:
            yield _event(done, block, text=block.text)
            yield _event("response.content_part.done", block, part=_part(block))
        item = self._finished_item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end_events(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"code": code, "message": str(error)}
        yield {"type": "error", **failure, "param": error.param, **error.body()}
        yield {"type": "response.failed", "response": self._response("failed") | {"error": failure}}

    def envelope(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._sequence_numbers)}

    def _response(self, status: str) -> Json:
        unfilled = dict.fromkeys(["error", "incomplete_details", "usage"])
        return {**self._fixed_fields, "status": status, "output": [], **unfilled}

    def _finished_item(self, block: Block) -> Json:
        is_cut = block is self.blocks[-1] and self.choice.finish_reason == "length"
        return _item(block, "incomplete" if is_cut else "completed", [_part(block)])


def _item(block: Block, status: str, parts: list[Json]) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": parts}
    return {"type": "message", **item, "role": "assistant", "content": parts}


def _item_id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _event(kind: str, block: Block, **fields: object) -> Json:
    """Make an event about the inside of an item."""
    event = {"type": kind, "item_id": _item_id(block), "output_index": block.index, **fields}
    if block.kind != "call":
        event["content_index"] = 0
    if kind.startswith(EVENT_STEMS["text"]):
        event["logprobs"] = []
    return event

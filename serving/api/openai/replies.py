"""Writes the engine's outputs as OpenAI's replies and stream chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter

from serving.api.body import Json
from serving.api.chat.tool_parser import ToolCallDelta, ToolParser
from serving.api.errors import ApiError
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from serving.api.openai.structured_output import allows_text_before_call, callable_tools
from serving.api.served_model import ServedModel
from serving.core.outputs import RequestOutput
from serving.core.request import Request

MIN_LOGPROB = -9999.0  # JSON has no -inf
DONE_EVENT = b"data: [DONE]\n\n"


class _Writer(ABC):
    """What both kinds of reply share: the envelope, the usage and the stream's framing."""

    def __init__(
        self,
        body: GenerationRequest,
        model: ServedModel,
        requests: list[Request],
        *,
        id_prefix: str,
        object_type: str,
    ) -> None:
        self.stream = body.stream
        self._stream_options = body.stream_options
        self._tokenizer = model.tokenizer
        self._choice_index = {request.id: index for index, request in enumerate(requests)}
        self._choices: list[Json] = []
        self._prompt_tokens = sum(len(request.prompt) for request in requests[:: body.n])
        self._completion_tokens = 0
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": body.model or model.name,
        }

    def add(self, output: RequestOutput) -> bytes:
        self._completion_tokens += len(output.tokens)
        choice = {"index": self._choice_index[output.id], **self._choice(output)}
        if self.stream:
            with_usage = self._stream_options.continuous_usage_stats
            return _event(self._wrap([choice], with_usage=with_usage))
        self._choices.append(choice)  # without a stream, a choice has only one output
        return b""

    def end_stream(self, error: ApiError | None) -> bytes:
        if error:
            return _event(error.body()) + DONE_EVENT
        if self._stream_options.include_usage:
            return _event(self._wrap([], with_usage=True)) + DONE_EVENT
        return DONE_EVENT

    def whole(self) -> Json:
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        return self._wrap(choices, with_usage=True)

    @abstractmethod
    def _choice(self, output: RequestOutput) -> Json:
        """Return all of a choice's fields but its index."""

    def _wrap(self, choices: list[Json], *, with_usage: bool) -> Json:
        reply: Json = {**self._envelope, "choices": choices}
        if with_usage:
            reply["usage"] = {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
            }
        return reply

    def _token_logprobs(self, output: RequestOutput) -> list[Json]:
        """Describe each of the output's tokens, with its most likely alternatives."""
        return [
            {
                **self._describe_token(token, logprobs.chosen),
                "top_logprobs": [self._describe_token(*other) for other in logprobs.top],
            }
            for token, logprobs in zip(output.tokens, output.logprobs, strict=True)
        ]

    def _describe_token(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(raw)}


class ChatCompletionWriter(_Writer):
    def __init__(
        self, body: ChatCompletionRequest, model: ServedModel, requests: list[Request]
    ) -> None:
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, model, requests, id_prefix="chatcmpl", object_type=object_type)
        self._started: set[str] = set()  # only a choice's first chunk has the role
        self._tool_parsers: dict[str, ToolParser] = {}
        if callable_tools(body):
            tool_format = model.chat_template.tool_format
            text_first = allows_text_before_call(body, tool_format)
            for request in requests:
                self._tool_parsers[request.id] = ToolParser(tool_format, text_first)

    def _choice(self, output: RequestOutput) -> Json:
        message: Json = {} if output.id in self._started else {"role": "assistant"}
        self._started.add(output.id)
        message["content"] = output.text
        finish_reason: str | None = output.finish
        if parser := self._tool_parsers.get(output.id):
            content, calls = parser.push(output.text, final=output.finish is not None)
            if self.stream or calls:
                message["content"] = content or None
            else:
                message["content"] = content
            if calls:
                message["tool_calls"] = [self._tool_call(call) for call in calls]
            if finish_reason == "stop" and parser.complete:
                finish_reason = "tool_calls"
        return {
            "delta" if self.stream else "message": message,
            "logprobs": {"content": self._token_logprobs(output)} if output.logprobs else None,
            "finish_reason": finish_reason,
        }

    def _tool_call(self, delta: ToolCallDelta) -> Json:
        call: Json = {"index": delta.index} if self.stream else {}
        if delta.name is None:
            call["function"] = {"arguments": delta.arguments}
        else:
            call["id"] = f"call_{uuid.uuid4().hex[:24]}"
            call["type"] = "function"
            call["function"] = {"name": delta.name, "arguments": delta.arguments}
        return call


class CompletionWriter(_Writer):
    def __init__(
        self, body: CompletionRequest, model: ServedModel, requests: list[Request]
    ) -> None:
        super().__init__(body, model, requests, id_prefix="cmpl", object_type="text_completion")
        self._text_offsets: Counter[str] = Counter()  # the characters in each choice so far
        self._echoes: dict[str, str] = {}  # the prompt of each choice that has not begun
        if body.echo:
            texts = [
                prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
                for prompt in body.prompts
            ]
            for index, request in enumerate(requests):
                self._echoes[request.id] = texts[index // body.n]

    def _choice(self, output: RequestOutput) -> Json:
        return {
            "text": self._echoes.pop(output.id, "") + output.text,
            "logprobs": self._logprobs(output) if output.logprobs else None,
            "finish_reason": output.finish,
        }

    def _logprobs(self, output: RequestOutput) -> Json:
        entries = self._token_logprobs(output)
        offsets = []
        for entry in entries:
            offsets.append(self._text_offsets[output.id])
            self._text_offsets[output.id] += _count_characters(entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _count_characters(utf8: list[int]) -> int:
    """Count the characters that start in these bytes. A token may hold only part of one."""
    return sum(1 for byte in utf8 if byte & 0xC0 != 0x80)


def _event(content: Json) -> bytes:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()

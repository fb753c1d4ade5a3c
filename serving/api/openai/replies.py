"""Writes the engine's outputs as OpenAI's replies and stream chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod

from serving.api.body import Json
from serving.api.chat.reply_parser import Piece
from serving.api.errors import ApiError
from serving.api.openai.choice import Choice, Update
from serving.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from serving.api.served_model import ServedModel
from serving.core.outputs import Logprobs, RequestOutput
from serving.core.request import Request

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
        self._body = body
        self._tokenizer = model.tokenizer
        self._indices = {request.id: index for index, request in enumerate(requests)}
        self._choices = [Choice(body, model, request) for request in requests]
        self._written: list[Json] = []
        self._about_prompt: Json = {}  # fields for the next chunk, or for the whole reply
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": body.model or model.name,
        }

    def add(self, output: RequestOutput) -> bytes:
        index = self._indices[output.id]
        choice = self._choices[index]
        update = choice.add(output)
        written = {"index": index, **self._fields(index, update)}
        written["finish_reason"] = choice.finish_reason
        if self._body.return_token_ids:
            written["token_ids"] = update.output.tokens
        if self.stream:
            with_usage = self._body.stream_options.continuous_usage_stats
            return _event(self._wrap([written], self._totals() if with_usage else None))
        self._written.append(written)  # without a stream, a choice has only one output
        return b""

    def end_stream(self, error: ApiError | None) -> bytes:
        if error:
            return _event(error.body()) + DONE_EVENT
        if self._body.stream_options.include_usage:
            return _event(self._wrap([], self._usage())) + DONE_EVENT
        return DONE_EVENT

    def whole(self) -> Json:
        return self._wrap(sorted(self._written, key=lambda each: each["index"]), self._usage())

    @abstractmethod
    def _fields(self, index: int, update: Update) -> Json:
        """Return the fields of a choice that depend on the kind of reply."""

    def _prompt_fields(self, index: int, update: Update) -> Json:
        """Return what vLLM's fields ask to know of the prompt."""
        fields: Json = {}
        prompt, count = self._choices[index].request.prompt, self._body.prompt_logprobs
        if update.is_first and self._body.return_token_ids:
            fields["prompt_token_ids"] = prompt
        if update.is_first and count is not None:
            scored = update.output.prompt_logprobs
            fields["prompt_logprobs"] = prompt_logprobs(self._tokenizer, prompt, scored, count)
        return fields

    def _wrap(self, choices: list[Json], usage: Json | None) -> Json:
        reply: Json = {**self._envelope, "choices": choices, **self._about_prompt}
        self._about_prompt = {}
        return reply | {"usage": usage} if usage else reply

    def _totals(self) -> Json:
        prompt = sum(len(choice.request.prompt) for choice in self._choices[:: self._body.n])
        completion = sum(len(choice.tokens) for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }

    def _usage(self) -> Json:
        choices = self._choices
        accepted = sum(choice.accepted_prediction_tokens() for choice in choices)
        predicted = sum(len(choice.request.prediction) for choice in choices)
        return self._totals() | {
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.cached_tokens for choice in choices[:: self._body.n])
            },
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens() for choice in choices),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": predicted - accepted,
            },
        }


class ChatCompletionWriter(_Writer):
    def __init__(
        self, body: ChatCompletionRequest, model: ServedModel, requests: list[Request]
    ) -> None:
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, model, requests, id_prefix="chatcmpl", object_type=object_type)
        self._has_tools = bool(body.tools) and body.tool_choice != "none"
        self._num_calls = [0] * len(requests)

    def _fields(self, index: int, update: Update) -> Json:
        if index == 0:
            self._about_prompt = self._prompt_fields(index, update)
        message: Json = {"role": "assistant"} if update.is_first else {}
        content = _joined(update.pieces, "text")
        calls = self._tool_calls(index, update.pieces)
        may_be_null = calls or (self.stream and self._has_tools)
        message["content"] = None if may_be_null and not content else content
        if reasoning := _joined(update.pieces, "reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients read either
        if calls:
            message["tool_calls"] = calls
        output, logprobs = update.output, None
        if output.logprobs:
            logprobs = {"content": chat_logprobs(self._tokenizer, output.tokens, output.logprobs)}
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}

    def _tool_calls(self, index: int, pieces: list[Piece]) -> list[Json]:
        """Only the first chunk of a call has its id and its name."""
        calls: list[Json] = []
        for kind, text in pieces:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                calls.append({"id": call_id, "type": "function", "function": function})
                self._num_calls[index] += 1
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                calls.append({"function": {"arguments": text}})
        if not self.stream:
            return calls
        first = self._num_calls[index] - len(calls)
        return [{"index": number, **call} for number, call in enumerate(calls, first)]


class CompletionWriter(_Writer):
    def __init__(
        self, body: CompletionRequest, model: ServedModel, requests: list[Request]
    ) -> None:
        super().__init__(body, model, requests, id_prefix="cmpl", object_type="text_completion")
        self._logprobs = [CompletionLogprobs(model.tokenizer, body.logprobs or 0) for _ in requests]
        self._wants_logprobs = body.logprobs is not None
        self._echoes: list[str] = []  # the text of each prompt
        if body.echo:
            for given, request in zip(body.prompts, requests[:: body.n], strict=True):
                is_whole = isinstance(given, str) and not body.truncate_prompt_tokens
                self._echoes.append(
                    str(given) if is_whole else model.tokenizer.decode(request.prompt)
                )

    def _fields(self, index: int, update: Update) -> Json:
        output = update.output
        text, tokens = output.text, output.tokens
        scores: list[Logprobs | None] = [*output.logprobs]
        if self._echoes and update.is_first:
            text = self._echoes[index // self._body.n] + text
            tokens = self._choices[index].request.prompt + tokens
            scores = [None, *output.prompt_logprobs, *scores]
        has_logprobs = self._wants_logprobs and tokens
        logprobs = self._logprobs[index].write(tokens, scores) if has_logprobs else None
        return {"text": text, "logprobs": logprobs, **self._prompt_fields(index, update)}


def _joined(pieces: list[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def _event(content: Json) -> bytes:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()

"""Writes the engine's events as OpenAI's replies and stream chunks."""

import time
import uuid

from serving.api.body import Json
from serving.api.chat.tool_parser import CallReader
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest
from serving.api.openai.structured_output import callable_tools, may_talk_first
from serving.api.served_model import ServedModel
from serving.core.outputs import RequestOutput
from serving.core.request import Request

LOGPROB_FLOOR = -9999.0


def _echoes(body: CompletionRequest, model: ServedModel, requests: list[Request]) -> dict[str, str]:
    """Each choice's prompt, as it was typed if it came as text."""
    if not body.echo:
        return {}
    given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    texts = [text for text in given if isinstance(text, str)]
    texts = texts or [model.tokenizer.decode(each.prompt) for each in requests[:: body.n]]
    return {request.id: texts[i // body.n] for i, request in enumerate(requests)}


class Reply:
    def __init__(
        self,
        body: ChatCompletionRequest | CompletionRequest,
        model: ServedModel,
        requests: list[Request],
    ) -> None:
        self._chat, self._stream, self._model = (
            isinstance(body, ChatCompletionRequest),
            body.stream,
            model,
        )
        self._index = {request.id: i for i, request in enumerate(requests)}
        self._prompt_tokens = sum(len(request.prompt) for request in requests[:: body.n])
        self._completion_tokens = 0
        self._offsets: dict[str, int] = {}  # characters so far, for each choice that has begun
        self._echoes = _echoes(body, model, requests) if isinstance(body, CompletionRequest) else {}
        self._readers: dict[str, CallReader] = {}
        if callable_tools(body):
            form = model.template.tool_format
            talks = may_talk_first(body, form)
            self._readers = {request.id: CallReader(form, talks) for request in requests}
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + uuid.uuid4().hex,
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or model.name,
        }

    def wrap(self, choices: list[Json], usage: bool) -> Json:
        counts = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        ordered = sorted(choices, key=lambda choice: choice["index"])
        return {**self._envelope, "choices": ordered, **({"usage": counts} if usage else {})}

    def choice(self, event: RequestOutput) -> Json:
        self._completion_tokens += len(event.tokens)
        role = {} if event.id in self._offsets else {"role": "assistant"}
        self._offsets.setdefault(event.id, 0)
        content: Json = {"text": self._echoes.pop(event.id, "") + event.text}
        finish: str | None = event.finish
        if self._chat:
            message: Json = {**role, "content": event.text}
            if reader := self._readers.get(event.id):
                message |= self._with_calls(*reader.push(event.text, bool(finish)))
                finish = "tool_calls" if finish == "stop" and reader.complete else finish
            content = {"delta" if self._stream else "message": message}
        logprobs = None
        if event.logprobs:
            logprobs = self._chat_logprobs(event) if self._chat else self._text_logprobs(event)
        index = self._index[event.id]
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}

    def _with_calls(self, text: str, calls: list[Json]) -> Json:
        if self._stream:
            return {"content": text or None} | ({"tool_calls": calls} if calls else {})
        whole = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        return {"content": text or None, "tool_calls": whole} if calls else {"content": text}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._model.tokenizer.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, LOGPROB_FLOOR), "bytes": list(raw)}

    def _chat_logprobs(self, event: RequestOutput) -> Json:
        return {
            "content": [
                {
                    **self._entry(token, scores.chosen),
                    "top_logprobs": [self._entry(*other) for other in scores.top],
                }
                for token, scores in zip(event.tokens, event.logprobs, strict=True)
            ]
        }

    def _text_logprobs(self, event: RequestOutput) -> Json:
        entries, offsets = self._chat_logprobs(event)["content"], []
        for entry in entries:
            offsets.append(self._offsets[event.id])
            self._offsets[event.id] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }

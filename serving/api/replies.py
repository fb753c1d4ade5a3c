"""Writes the engine's events as OpenAI's replies and stream chunks."""

import time
import uuid
from typing import Any

from serving.api.schemas import Chat, Completion
from serving.api.translate import ServedModel
from serving.engine.messages import Event, Request

Json = dict[str, Any]
LOGPROB_FLOOR = -9999.0


class Reply:
    def __init__(
        self, body: Chat | Completion, model: ServedModel, requests: list[Request]
    ) -> None:
        self._chat, self._stream, self._model = isinstance(body, Chat), body.stream, model
        self._index = {request.id: i for i, request in enumerate(requests)}
        self._prompt_tokens = sum(len(request.prompt) for request in requests[:: body.n])
        self._completion_tokens = 0
        self._offsets: dict[str, int] = {}  # characters so far, for each choice that has begun
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + uuid.uuid4().hex,
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    def wrap(self, choices: list[Json], usage: bool) -> Json:
        counts = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        ordered = sorted(choices, key=lambda choice: choice["index"])
        return {**self._envelope, "choices": ordered, **({"usage": counts} if usage else {})}

    def choice(self, event: Event) -> Json:
        self._completion_tokens += len(event.tokens)
        role = {} if event.id in self._offsets else {"role": "assistant"}
        self._offsets.setdefault(event.id, 0)
        content: Json = {"text": event.text}
        if self._chat:
            content = {"delta" if self._stream else "message": {**role, "content": event.text}}
        logprobs = None
        if event.logprobs:
            logprobs = self._chat_logprobs(event) if self._chat else self._text_logprobs(event)
        index = self._index[event.id]
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": event.finish}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._model.vocabulary.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, LOGPROB_FLOOR), "bytes": list(raw)}

    def _chat_logprobs(self, event: Event) -> Json:
        return {
            "content": [
                {
                    **self._entry(token, scores.chosen),
                    "top_logprobs": [self._entry(*other) for other in scores.top],
                }
                for token, scores in zip(event.tokens, event.logprobs, strict=True)
            ]
        }

    def _text_logprobs(self, event: Event) -> Json:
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

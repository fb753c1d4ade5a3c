"""Turns a request body into the engine's requests, or says what is wrong with it."""

import hashlib
import secrets
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from serving.api.errors import ApiError
from serving.api.schemas import MAX_CHOICES, Chat, Completion, Generation
from serving.api.vocabulary import Vocabulary
from serving.engine.messages import Request, Sampling
from serving.engine.noise import noise_key

COMPLETION_TOKENS = 16  # OpenAI's default
COLDEST = 1e-5  # a lower temperature is greedy


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocabulary: Vocabulary
    size: int  # of the model's output, which may be padded beyond the tokenizer's
    context: int
    eos: frozenset[int]

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"the model {name!r} is not served here; {self.name!r} is"
            raise ApiError(message, "model", 404, "model_not_found")

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if (largest := max(tokens, default=0)) >= self.size:
            raise ApiError(f"{param}: token {largest} is outside the vocabulary", param)

    def encode(self, text: str, special: bool, param: str) -> list[int]:
        if len(text) > self.context * self.vocabulary.longest_token:
            raise self.too_long(f"{len(text)} characters", param)
        return self.vocabulary.encode(text, special)

    def too_long(self, what: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.context} tokens; {what} exceed it"
        return ApiError(message, param, code="context_length_exceeded")


def translate(body: Chat | Completion, model: ServedModel) -> list[Request]:
    """One request for each choice, in the order of the choices' indices."""
    model.check_name(body.model)
    model.check_tokens(body.logit_bias, "logit_bias")
    model.check_tokens(body.stop_token_ids, "stop_token_ids")
    if isinstance(body, Chat):
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template() for message in body.messages]
        prompt = model.encode(model.vocabulary.render_chat(messages), False, "messages")
        opening = next((m["content"] for m in messages if m["role"] == "user"), "")
        return _choices(body, model, prompt, _digest(opening))
    return [
        request
        for prompt in _prompts(body, model)
        for request in _choices(body, model, prompt, _digest(str(prompt)))
    ]


def _prompts(body: Completion, model: ServedModel) -> list[list[int]]:
    given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    prompts = [item for item in given if not isinstance(item, int)]
    prompts = prompts or [[item for item in given if isinstance(item, int)]]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"a request may have at most {MAX_CHOICES} choices in all", "prompt")
    return [model.encode(p, True, "prompt") if isinstance(p, str) else p for p in prompts]


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def _max_tokens(body: Chat | Completion, model: ServedModel, prompt: list[int]) -> int:
    param = "messages" if isinstance(body, Chat) else "prompt"
    if not prompt:
        raise ApiError(f"{param}: there is no token to continue from", param)
    model.check_tokens(prompt, param)
    room = model.context - len(prompt)
    if isinstance(body, Chat):
        wanted = body.max_completion_tokens or body.max_tokens or max(room, 1)
    else:
        wanted = body.max_tokens or max(min(COMPLETION_TOKENS, room), 1)
    if wanted > room:
        raise model.too_long(f"{len(prompt)} in the prompt and {wanted} in the reply", param)
    if body.min_tokens > wanted:
        raise ApiError(f"min_tokens is more than the {wanted} tokens allowed", "min_tokens")
    return wanted


def _sampling(
    body: Generation, model: ServedModel, max_tokens: int, seed: int, logprobs: int | None
) -> Sampling:
    return Sampling(
        max_tokens=max_tokens,
        temperature=body.temperature if body.temperature >= COLDEST else 0.0,
        seed=seed,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias=body.logit_bias,
        min_tokens=body.min_tokens,
        stop_tokens=frozenset(body.stop_token_ids)
        | (frozenset() if body.ignore_eos else model.eos),
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
        logprobs=logprobs,
    )


def _choices(
    body: Chat | Completion, model: ServedModel, prompt: list[int], conversation: int
) -> list[Request]:
    max_tokens = _max_tokens(body, model, prompt)
    seed = secrets.randbits(63) if body.seed is None else body.seed
    seeds = [seed, *(noise_key(seed, -choice) for choice in range(2, body.n + 1))]
    logprobs: int | None = body.logprobs
    if isinstance(body, Chat):
        logprobs = body.top_logprobs if body.logprobs else None
    return [
        Request(
            uuid.uuid4().hex,
            prompt,
            _sampling(body, model, max_tokens, seed, logprobs),
            stream=body.stream,
            speculate=body.speculation,
            learn=body.learn,
            conversation=conversation,
            cache_salt=body.cache_salt,
            continues_prompt=isinstance(body, Completion),
        )
        for seed in seeds
    ]

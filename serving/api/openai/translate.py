"""Turns a request body into the engine's requests, or says what is wrong with it."""

import hashlib
import secrets
import uuid
from dataclasses import replace

from conf.keys import Tenant
from serving.api.errors import ApiError
from serving.api.openai.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    text_of,
)
from serving.api.openai.structured_output import grammar_of
from serving.api.served_model import ServedModel
from serving.core.noise import noise_key
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.sampling.grammar import GrammarError

COMPLETION_TOKENS = 16  # OpenAI's default
COLDEST = 1e-5  # a lower temperature is greedy
ANYONE = Tenant()


def translate(
    body: ChatCompletionRequest | CompletionRequest, model: ServedModel, tenant: Tenant = ANYONE
) -> list[Request]:
    """One request for each choice, in the order of the choices' indices."""
    model.check_name(body.model)
    model.check_tokens(body.logit_bias, "logit_bias")
    model.check_tokens(body.stop_token_ids, "stop_token_ids")
    prediction: tuple[int, ...] = ()
    if isinstance(body, ChatCompletionRequest):
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.prediction:
            expected = model.encode(text_of(body.prediction.content), False, "prediction")
            prediction = tuple(expected[: model.context])
        opening = next((text_of(m.content) for m in body.messages if m.role == "user"), "")
        prompts = [(model.encode_chat(body), _digest(opening))]
        logprobs = body.top_logprobs if body.logprobs else None
    else:
        if body.echo and body.logprobs is not None:
            raise ApiError("echo cannot go with logprobs: a prompt's are not computed", "echo")
        prompts = [(prompt, _digest(str(prompt))) for prompt in _prompts(body, model)]
        logprobs = body.logprobs
    limits = [_max_tokens(body, model, prompt) for prompt, _ in prompts]
    sampling = _sampling(body, model, logprobs)
    return [
        Request(
            uuid.uuid4().hex,
            prompt,
            replace(sampling, max_tokens=limit, seed=seed),
            stream=body.stream,
            speculate=body.speculation,
            learn=body.learn and tenant.learning != "off",
            tenant=tenant.name,
            shared=tenant.learning == "shared",
            conversation=conversation,
            cache_salt=body.cache_salt,
            continues_prompt=isinstance(body, CompletionRequest) or body.continue_final_message,
            prediction=prediction,
        )
        for (prompt, conversation), limit in zip(prompts, limits, strict=True)
        for seed in _seeds(body)
    ]


def _prompts(body: CompletionRequest, model: ServedModel) -> list[list[int]]:
    given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    prompts = [item for item in given if not isinstance(item, int)]
    prompts = prompts or [[item for item in given if isinstance(item, int)]]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"a request may have at most {MAX_CHOICES} choices in all", "prompt")
    special = body.add_special_tokens
    return [model.encode(p, special, "prompt") if isinstance(p, str) else p for p in prompts]


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def _max_tokens(
    body: ChatCompletionRequest | CompletionRequest, model: ServedModel, prompt: list[int]
) -> int:
    param = "messages" if isinstance(body, ChatCompletionRequest) else "prompt"
    if not prompt:
        raise ApiError(f"{param}: there is no token to continue from", param)
    model.check_tokens(prompt, param)
    room = model.context - len(prompt)
    if isinstance(body, ChatCompletionRequest):
        wanted = body.max_completion_tokens or body.max_tokens or max(room, 1)
    else:
        wanted = body.max_tokens or max(min(COMPLETION_TOKENS, room), 1)
    if wanted > room:
        raise model.too_long(f"{len(prompt)} in the prompt and {wanted} in the reply", param)
    if body.min_tokens > wanted:
        raise ApiError(f"min_tokens is more than the {wanted} tokens allowed", "min_tokens")
    return wanted


def _grammar(body: GenerationRequest, model: ServedModel) -> str | None:
    if not (found := grammar_of(body, model.template.tool_format)):
        return None
    grammar, fields = found
    try:
        model.grammars(grammar, 0)
    except GrammarError as error:
        raise ApiError(f"{fields}: {error}", fields.partition(" ")[0]) from None
    return grammar


def _sampling(body: GenerationRequest, model: ServedModel, logprobs: int | None) -> SamplingParams:
    return SamplingParams(
        temperature=body.temperature if body.temperature >= COLDEST else 0.0,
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
        keep_stop=body.include_stop_str_in_output,
        grammar=_grammar(body, model),
        logprobs=logprobs,
    )


def _seeds(body: GenerationRequest) -> list[int]:
    seed = secrets.randbits(63) if body.seed is None else body.seed
    return [seed, *(noise_key(seed, -choice) for choice in range(2, body.n + 1))]

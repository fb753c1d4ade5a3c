"""Turns a request body into the engine's requests, or says what is wrong with it."""

import secrets
import uuid
from dataclasses import replace

from conf.keys import Tenant
from serving.api.chat.markup import ReplyMarkup
from serving.api.errors import ApiError
from serving.api.openai.prompts import chat_prompt, completion_prompts, fill_in_end_tokens
from serving.api.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    text_of,
)
from serving.api.openai.structured_output import reply_markup, request_grammar
from serving.api.served_model import ServedModel
from serving.core.noise import noise_key
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams

DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI
MIN_TEMPERATURE = 1e-5  # a lower one is greedy
KEYLESS_TENANT = Tenant()


def translate(
    body: ChatCompletionRequest | CompletionRequest,
    model: ServedModel,
    tenant: Tenant = KEYLESS_TENANT,
) -> list[Request]:
    """Return one request for each choice, in the order of the choices' indices."""
    model.check_name(body.model)
    if unset := model.sampling_defaults.keys() - body.model_fields_set:
        body = body.model_copy(update={name: model.sampling_defaults[name] for name in unset})
    model.check_tokens(body.logit_bias, "logit_bias")
    model.check_tokens(body.stop_token_ids, "stop_token_ids")
    keep_last = _truncation(body, model)
    if isinstance(body, ChatCompletionRequest):
        prediction = _prediction(body, model)
        prompts = [chat_prompt(body, model, keep_last)]
        continues_prompt = body.continue_final_message
    else:
        prediction = ()
        prompts = completion_prompts(body, model, keep_last)
        continues_prompt = True
    limits = [_max_tokens(body, model, prompt.tokens) for prompt in prompts]
    sampling = _sampling_params(body, model, reply_markup(body, model, prompts[0].tokens))
    return [
        Request(
            uuid.uuid4().hex,
            prompt.tokens,
            replace(sampling, max_tokens=max_tokens, seed=seed),
            stream=body.stream,
            speculate=body.speculation,
            learn=body.learn and tenant.learning != "off" and body.token_limit != 0,
            tenant=tenant.name,
            shared=tenant.learning == "shared",
            conversation=prompt.conversation,
            cache_salt=body.cache_salt,
            continues_prompt=continues_prompt,
            prediction=prediction,
            priority=body.priority,
            lora=model.loras.get(model.listed_name(body.model), ""),
        )
        for prompt, max_tokens in zip(prompts, limits, strict=True)
        for seed in _seeds(body)
    ]


def _truncation(body: GenerationRequest, model: ServedModel) -> int | None:
    """Return how many of the prompt's last tokens to keep, or None for all."""
    if body.truncate_prompt_tokens == -1:
        return max(model.context - (body.token_limit or 1), 1)
    return min(body.truncate_prompt_tokens or 0, model.context) or None


def _prediction(body: ChatCompletionRequest, model: ServedModel) -> tuple[int, ...]:
    if not body.prediction:
        return ()
    tokens = model.encode(text_of(body.prediction.content), "prediction", add_special_tokens=False)
    return tuple(tokens[: model.context])


def _num_logprobs(body: ChatCompletionRequest | CompletionRequest) -> int | None:
    """Return how many alternatives to report beside each token, or None for no logprobs at all."""
    if isinstance(body, CompletionRequest):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    return body.top_logprobs if body.logprobs else None


def _num_prompt_logprobs(body: ChatCompletionRequest | CompletionRequest) -> int | None:
    echoed = body.logprobs if isinstance(body, CompletionRequest) and body.echo else None
    return max(
        (count for count in (echoed, body.prompt_logprobs) if count is not None), default=None
    )


def _max_tokens(
    body: ChatCompletionRequest | CompletionRequest, model: ServedModel, prompt: list[int]
) -> int:
    """Check a prompt, and return the most tokens that its reply may have, which is at least 1."""
    room = model.context - len(prompt)
    if isinstance(body, ChatCompletionRequest):
        param = "messages"
        default = room
    else:
        param = "prompt"
        default = min(DEFAULT_COMPLETION_TOKENS, room)
    limit = max(default if body.token_limit is None else body.token_limit, 1)
    if not prompt:
        raise ApiError(f"{param}: there is no token to continue from", param)
    model.check_tokens(prompt, param)
    if limit > room:
        excess = f"{len(prompt)} in the prompt and {limit} in the reply"
        raise model.context_length_error(excess, param)
    if body.min_tokens > limit:
        raise ApiError(f"min_tokens is more than the {limit} tokens allowed", "min_tokens")
    return limit


def _sampling_params(
    body: ChatCompletionRequest | CompletionRequest, model: ServedModel, markup: ReplyMarkup
) -> SamplingParams:
    stop_tokens = frozenset(body.stop_token_ids)
    if not body.ignore_eos:
        stop_tokens |= model.eos
        if isinstance(body, CompletionRequest) and body.suffix:
            stop_tokens |= fill_in_end_tokens(model)
    return SamplingParams(
        temperature=body.temperature if body.temperature >= MIN_TEMPERATURE else 0.0,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias=body.logit_bias,
        min_tokens=body.min_tokens,
        stop_tokens=stop_tokens,
        stop=tuple(body.stop),
        bad_words=_bad_words(body, model),
        shown_special_tokens=_shown_special_tokens(body, model, markup),
        keep_stop=body.include_stop_str_in_output,
        grammar=request_grammar(body, model, markup),
        logprobs=_num_logprobs(body),
        prompt_logprobs=_num_prompt_logprobs(body),
    )


def _bad_words(body: GenerationRequest, model: ServedModel) -> tuple[tuple[int, ...], ...]:
    """Tokenize each word as it starts a text and as it follows a space, as vLLM does."""
    spellings = (space + word.strip() for word in body.bad_words for space in ("", " "))
    words = {tuple(model.tokenizer.encode(text, False)) for text in spellings if text.strip()}
    return tuple(sorted(word for word in words if word and max(word) < model.vocab_size))


def _shown_special_tokens(
    body: GenerationRequest, model: ServedModel, markup: ReplyMarkup
) -> dict[int, str]:
    """Return the special tokens that the client asks to see, or that the parser has to."""
    markers = "\n".join(markup.markers())
    return {
        token: name
        for name, token in model.tokenizer.special_tokens.items()
        if not body.skip_special_tokens or name in markers
    }


def _seeds(body: GenerationRequest) -> list[int]:
    """Return a seed for each choice. The first has the request's own, whatever `n` is."""
    seed = secrets.randbits(63) if body.seed is None else body.seed
    return [seed, *(noise_key(seed, -choice) for choice in range(2, body.n + 1))]

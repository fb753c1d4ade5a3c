"""Turns a request body into the engine's requests, or says what is wrong with it."""

import hashlib
import secrets
import uuid
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import from_json

from conf.keys import Tenant
from serving.api.body import Json
from serving.api.chat.template import Conversation
from serving.api.errors import ApiError
from serving.api.openai.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    ChatInput,
    CompletionRequest,
    GenerationRequest,
    Message,
    ToolCall,
    text_of,
)
from serving.api.openai.structured_output import request_grammar
from serving.api.served_model import ServedModel
from serving.core.noise import noise_key
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.sampling.grammar import GrammarError

DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI
MIN_TEMPERATURE = 1e-5  # a lower one is greedy
KEYLESS_TENANT = Tenant()


class Prompt(NamedTuple):
    tokens: list[int]
    conversation: int  # equal for all turns and repeats of one conversation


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
    logprobs = _num_logprobs(body)
    if isinstance(body, ChatCompletionRequest):
        prediction = _prediction(body, model)
        prompts = [_chat_prompt(body, model)]
        continues_prompt = body.continue_final_message
    else:
        prediction = ()
        prompts = _completion_prompts(body, model)
        continues_prompt = True
    limits = [_max_tokens(body, model, prompt.tokens) for prompt in prompts]
    sampling = _sampling_params(body, model, logprobs)
    return [
        Request(
            uuid.uuid4().hex,
            prompt.tokens,
            replace(sampling, max_tokens=max_tokens, seed=seed),
            stream=body.stream,
            speculate=body.speculation,
            learn=body.learn and tenant.learning != "off",
            tenant=tenant.name,
            shared=tenant.learning == "shared",
            conversation=prompt.conversation,
            cache_salt=body.cache_salt,
            continues_prompt=continues_prompt,
            prediction=prediction,
            lora=model.loras.get(model.listed_name(body.model), ""),
        )
        for prompt, max_tokens in zip(prompts, limits, strict=True)
        for seed in _seeds(body)
    ]


def encode_chat(body: ChatInput, model: ServedModel) -> list[int]:
    """Apply the chat template, and tokenize the result."""
    if body.add_generation_prompt and body.continue_final_message:
        message = "continue_final_message cannot go with add_generation_prompt"
        raise ApiError(message, "continue_final_message")
    starts_turn = not body.continue_final_message and body.add_generation_prompt is not False
    conversation = Conversation(
        messages=[_template_message(message) for message in body.messages],
        tools=[tool.model_dump(exclude_defaults=True) for tool in body.tools],
        add_generation_prompt=starts_turn,
        continue_final_message=body.continue_final_message,
        template_kwargs=body.chat_template_kwargs,
    )
    text = model.chat_template.render(conversation)
    return model.encode(text, "messages", add_special_tokens=body.add_special_tokens)


def _template_message(message: Message) -> Json:
    fields = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    if message.role == "developer":
        fields["role"] = "system"
    if message.tool_calls:
        fields["tool_calls"] = [_template_call(call) for call in message.tool_calls]
    fields["content"] = text_of(message.content)
    return fields


def _template_call(call: ToolCall) -> Json:
    try:
        arguments = from_json(call.function.arguments or "{}")
    except ValueError:
        raise ApiError("messages: a tool call's arguments are not JSON", "messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _chat_prompt(body: ChatCompletionRequest, model: ServedModel) -> Prompt:
    """A conversation is identified by its first user message."""
    user_texts = (text_of(message.content) for message in body.messages if message.role == "user")
    return Prompt(encode_chat(body, model), _digest(next(user_texts, "")))


def _completion_prompts(body: CompletionRequest, model: ServedModel) -> list[Prompt]:
    if len(body.prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"a request may have at most {MAX_CHOICES} choices in all", "prompt")
    prompts = []
    for given in body.prompts:
        if isinstance(given, str):
            tokens = model.encode(given, "prompt", add_special_tokens=body.add_special_tokens)
        else:
            tokens = given
        prompts.append(Prompt(tokens, _digest(str(tokens))))
    return prompts


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def _prediction(body: ChatCompletionRequest, model: ServedModel) -> tuple[int, ...]:
    if not body.prediction:
        return ()
    tokens = model.encode(text_of(body.prediction.content), "prediction", add_special_tokens=False)
    return tuple(tokens[: model.context])


def _num_logprobs(body: ChatCompletionRequest | CompletionRequest) -> int | None:
    """Return how many alternatives to report beside each token, or None for no logprobs at all."""
    if isinstance(body, CompletionRequest):
        if body.echo and body.logprobs is not None:
            raise ApiError("echo cannot go with logprobs: a prompt's are not computed", "echo")
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    return body.top_logprobs if body.logprobs else None


def _max_tokens(
    body: ChatCompletionRequest | CompletionRequest, model: ServedModel, prompt: list[int]
) -> int:
    """Check a prompt, and return the most tokens that its reply may have."""
    room = model.context - len(prompt)
    if isinstance(body, ChatCompletionRequest):
        param = "messages"
        limit = body.max_completion_tokens or body.max_tokens or max(room, 1)
    else:
        param = "prompt"
        limit = body.max_tokens or max(min(DEFAULT_COMPLETION_TOKENS, room), 1)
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
    body: GenerationRequest, model: ServedModel, logprobs: int | None
) -> SamplingParams:
    stop_tokens = frozenset(body.stop_token_ids)
    if not body.ignore_eos:
        stop_tokens |= model.eos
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
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
        keep_stop=body.include_stop_str_in_output,
        grammar=_checked_grammar(body, model),
        logprobs=logprobs,
    )


def _checked_grammar(body: GenerationRequest, model: ServedModel) -> str | None:
    """Compile the request's grammar here, so that a bad one never reaches the engine."""
    grammar = request_grammar(body, model.chat_template.tool_format)
    if grammar is None:
        return None
    try:
        model.grammars(grammar.lark, 0)
    except GrammarError as error:
        raise ApiError(f"{' or '.join(grammar.params)}: {error}", grammar.params[0]) from None
    return grammar.lark


def _seeds(body: GenerationRequest) -> list[int]:
    """Return a seed for each choice. The first has the request's own, whatever `n` is."""
    seed = secrets.randbits(63) if body.seed is None else body.seed
    return [seed, *(noise_key(seed, -choice) for choice in range(2, body.n + 1))]

"""Turns a request's messages or its prompts into tokens."""

import hashlib
from typing import NamedTuple

from serving.api.body import Json
from serving.api.chat.arguments import parse_arguments
from serving.api.chat.template import Conversation
from serving.api.errors import ApiError
from serving.api.openai.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    ChatInput,
    CompletionRequest,
    Message,
    ToolCall,
    text_of,
)
from serving.api.served_model import ServedModel


class Prompt(NamedTuple):
    tokens: list[int]
    conversation: int  # equal for all turns and repeats of one conversation


# How models were trained to fill in the middle: the parts of the prompt, in order.
FILL_IN_LAYOUTS = (
    ("<|fim_prefix|>", "prompt", "<|fim_suffix|>", "suffix", "<|fim_middle|>"),
    ("<fim_prefix>", "prompt", "<fim_suffix>", "suffix", "<fim_middle>"),
    ("[SUFFIX]", "suffix", "[PREFIX]", "prompt"),
)
FILL_IN_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>")


def encode_chat(body: ChatInput, model: ServedModel, keep_last: int | None = None) -> list[int]:
    """Apply the chat template, and tokenize the result."""
    text = render_chat(body, model)
    return model.encode(
        text, "messages", add_special_tokens=body.add_special_tokens, keep_last=keep_last
    )


def render_chat(body: ChatInput, model: ServedModel) -> str:
    if body.add_generation_prompt and body.continue_final_message:
        message = "continue_final_message cannot go with add_generation_prompt"
        raise ApiError(message, "continue_final_message")
    starts_turn = not body.continue_final_message and body.add_generation_prompt is not False
    thinking = {} if body.enable_thinking is None else {"enable_thinking": body.enable_thinking}
    conversation = Conversation(
        messages=[_template_message(message) for message in body.messages],
        tools=[tool.model_dump(exclude_defaults=True) for tool in body.tools],
        add_generation_prompt=starts_turn,
        continue_final_message=body.continue_final_message,
        template_kwargs=thinking | body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort or body.reasoning.effort,
    )
    return model.chat_template.render(conversation)


def chat_prompt(body: ChatCompletionRequest, model: ServedModel, keep_last: int | None) -> Prompt:
    """A conversation is identified by its first user message."""
    user_texts = (text_of(message.content) for message in body.messages if message.role == "user")
    return Prompt(encode_chat(body, model, keep_last), _digest(next(user_texts, "")))


def completion_prompts(
    body: CompletionRequest, model: ServedModel, keep_last: int | None
) -> list[Prompt]:
    if len(body.prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"a request may have at most {MAX_CHOICES} choices in all", "prompt")
    prompts = []
    for given in body.prompts:
        prompt = _fill_in_prompt(given, body, model) if body.suffix else given
        if isinstance(prompt, str):
            tokens = model.encode(
                prompt, "prompt", add_special_tokens=body.add_special_tokens, keep_last=keep_last
            )
        else:
            tokens = prompt[-keep_last:] if keep_last else prompt
        prompts.append(Prompt(tokens, _digest(str(tokens[: model.context]))))
    return prompts


def fill_in_end_tokens(model: ServedModel) -> set[int]:
    added = model.tokenizer.added_tokens
    return {added[name] for name in FILL_IN_ENDS if name in added}


def _fill_in_prompt(prompt: str | list[int], body: CompletionRequest, model: ServedModel) -> str:
    if body.echo or not isinstance(prompt, str):
        raise ApiError("suffix cannot go with echo, or with a prompt of token ids", "suffix")
    texts = {"prompt": prompt, "suffix": body.suffix}
    for layout in FILL_IN_LAYOUTS:
        if all(part in texts or part in model.tokenizer.added_tokens for part in layout):
            return "".join(texts.get(part, part) for part in layout)
    raise ApiError("suffix: this model has no tokens for filling in the middle", "suffix")


def _template_message(message: Message) -> Json:
    fields = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    if message.role == "developer":
        fields["role"] = "system"
    if message.tool_calls:
        fields["tool_calls"] = [_template_call(call) for call in message.tool_calls]
    if reasoning := message.reasoning_content or message.reasoning:
        fields["reasoning_content"] = reasoning
    fields["content"] = text_of(message.content) or message.refusal
    return fields


def _template_call(call: ToolCall) -> Json:
    try:
        arguments = parse_arguments(call.function.arguments)
    except ValueError:
        raise ApiError("messages: a tool call's arguments are not JSON", "messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])

"""Turns a logged request and its reply into the tokens that the model read and wrote."""

from typing import NamedTuple

from serving.api.body import Json, parse
from serving.api.errors import ApiError
from serving.api.intake.replies import LoggedReply
from serving.api.openai.prompts import chat_prompt, completion_prompts, render_chat
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest, text_of
from serving.api.served_model import ServedModel

ParsedBody = ChatCompletionRequest | CompletionRequest

CONTEXT_CHARACTERS = 16  # of the prompt, on which a reply's first token may depend


class LoggedTokens(NamedTuple):
    prompt: list[int]
    conversation: int
    reply: list[int]  # empty if the log's cannot be written in the model's own form


def parse_body(body: Json) -> ParsedBody:
    if "messages" in body:
        return parse(ChatCompletionRequest, body)
    return parse(CompletionRequest, body)


def tokenize(body: ParsedBody, reply: LoggedReply, model: ServedModel) -> LoggedTokens:
    """Raise ApiError if the prompt cannot be served. A reply is cut to fit the context."""
    keep_last = max(body.truncate_prompt_tokens or 0, 0) or None
    if isinstance(body, ChatCompletionRequest):
        prompt, conversation = chat_prompt(body, model, keep_last)
        text = _written_by_template(body, reply, model)
    else:
        prompt, conversation = completion_prompts(body, model, keep_last)[0]
        text = None
    model.check_tokens(prompt, "prompt")
    if not 0 < len(prompt) < model.context:
        raise model.context_length_error(f"{len(prompt)} in the prompt and any reply", "prompt")
    message = reply.message
    if text is None:
        if message.tool_calls or message.reasoning or message.reasoning_content:
            return LoggedTokens(prompt, conversation, [])
        text = text_of(message.content)
    tokens = _encode_after(prompt, text, model)
    end = next((index for index, token in enumerate(tokens) if token in model.eos), len(tokens))
    end_token = tokens[end] if end < len(tokens) else model.tokenizer.eos
    tokens = tokens[:end]
    is_complete = (
        len(tokens) != body.token_limit if reply.is_complete is None else reply.is_complete
    )
    may_have_hit_stop_string = bool(body.stop)
    if is_complete and end_token is not None and not may_have_hit_stop_string:
        tokens.append(end_token)
    model.check_tokens(tokens, "reply")
    return LoggedTokens(prompt, conversation, tokens[: model.context - len(prompt)])


def _written_by_template(
    body: ChatCompletionRequest, reply: LoggedReply, model: ServedModel
) -> str | None:
    """Return what the chat template adds to the prompt for the reply: calls, reasoning and all.

    Return None if it writes the prompt differently once there is a reply.
    """
    if body.continue_final_message:
        return None
    answered = {"messages": [*body.messages, reply.message], "add_generation_prompt": False}
    try:
        whole = render_chat(body.model_copy(update=answered), model)
    except ApiError:
        return None
    prompt = render_chat(body, model)
    return whole.removeprefix(prompt) if whole.startswith(prompt) else None


def _encode_after(prompt: list[int], text: str, model: ServedModel) -> list[int]:
    """Tokenize a text that follows a prompt. At the start of one, a tokenizer may add a space."""
    tokenizer = model.tokenizer
    text = text[: model.context * tokenizer.max_token_length]
    before = tokenizer.decode(prompt[-CONTEXT_CHARACTERS:])[-CONTEXT_CHARACTERS:]
    start, joined = tokenizer.encode(before, False), tokenizer.encode(before + text, False)
    return joined[len(start) :] if joined[: len(start)] == start else tokenizer.encode(text, False)

"""Translates a request to /v1/responses into a chat completion's."""

from serving.api.body import Json
from serving.api.errors import ApiError
from serving.api.responses.protocol import (
    STATELESS,
    ResponseItem,
    ResponsePart,
    ResponsesRequest,
    ResponseToolChoice,
)

# What the client calls each field of the translation.
FIELD_NAMES = {
    "messages": "input",
    "response_format": "text",
    "max_completion_tokens": "max_output_tokens",
}


def chat_fields(body: ResponsesRequest) -> Json:
    if "message.output_text.logprobs" in body.include:
        raise ApiError("include: use /v1/chat/completions for logprobs", "include")
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if isinstance(body.input, str):
        messages.append({"role": "user", "content": body.input})
    else:
        messages += chat_messages(body.input)
    functions = (tool.model_dump(exclude={"type"}) for tool in body.tools)
    fields = {
        "messages": messages,
        "max_completion_tokens": body.max_output_tokens,
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
    }
    text_format = body.text.format
    if text_format.type != "text":
        named = {"schema": text_format.content} if text_format.type == "json_schema" else None
        fields["response_format"] = {"type": text_format.type, "json_schema": named}
    return body.shared_fields() | fields


def chat_messages(items: list[ResponseItem]) -> list[Json]:
    """Join each turn's reasoning, text and calls, which are separate items, into one message."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            result = _text(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type == "reasoning":
            messages.append({"role": "assistant", "reasoning_content": _text(item.content)})
        elif item.type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1].setdefault("tool_calls", []).append(
                {"id": item.call_id, "function": function}
            )
        elif item.role is None:
            raise ApiError(f"input: a message has no role; {STATELESS}", "input")
        elif item.role == "assistant" and messages and _has_only_reasoning(messages[-1]):
            messages[-1]["content"] = _text(item.content)
        else:
            messages.append({"role": item.role, "content": _text(item.content)})
    return messages


def _has_only_reasoning(message: Json) -> bool:
    return message.keys() == {"role", "reasoning_content"}


def _text(content: list[ResponsePart] | str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content)


def _tool_choice(choice: str | ResponseToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "function":
        return {"type": "function", "function": {"name": choice.name}}
    tools = [{"type": "function", "function": {"name": tool.name}} for tool in choice.tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}

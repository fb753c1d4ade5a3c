"""Translates a request to /v1/messages into a chat completion's."""

from collections.abc import Iterator

from serving.api.anthropic.protocol import ContentBlock, MessagesRequest, MessagesToolChoice, Turn
from serving.api.body import Json
from serving.api.chat.arguments import to_json
from serving.api.openai.protocol import text_of

# What the client calls each field of the translation.
FIELD_NAMES = {"response_format": "output_config", "stop": "stop_sequences"}


def chat_fields(body: MessagesRequest) -> Json:
    messages = [{"role": "system", "content": text_of(body.system)}] if body.system else []
    messages += [message for turn in body.messages for message in chat_messages(turn)]
    functions = (
        tool.model_dump(include={"name", "description", "strict"})
        | {"parameters": tool.input_schema}
        for tool in body.tools
    )
    last = messages[-1]
    fields: Json = {
        "messages": messages,
        # A conversation that ends with the assistant's text asks for the rest of that text.
        "continue_final_message": bool(
            last["role"] == "assistant" and last["content"] and not last["tool_calls"]
        ),
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "stop": [*body.stop, *body.stop_sequences],
    }
    if body.thinking:
        fields["enable_thinking"] = body.thinking.type != "disabled"
    if body.output_config.effort:
        fields["reasoning_effort"] = body.output_config.effort
    if output_format := body.output_config.format or body.output_format:
        named = {"schema": output_format.content}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return body.shared_fields() | fields


def chat_messages(turn: Turn) -> Iterator[Json]:
    """Yield a turn's results of tools, each as a message of its own, and then the rest of it."""
    content = turn.content
    blocks = [ContentBlock(type="text", text=content)] if isinstance(content, str) else content
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text_of(block.content)}
    if results and len(results) == len(blocks):
        return
    yield {
        "role": turn.role,
        "content": "\n".join(block.text for block in blocks if block.type == "text"),
        "reasoning_content": "\n".join(each.thinking for each in blocks if each.type == "thinking"),
        "tool_calls": [
            {"id": block.id, "function": {"name": block.name, "arguments": to_json(block.input)}}
            for block in blocks
            if block.type == "tool_use"
        ],
    }


def _tool_choice(choice: MessagesToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type

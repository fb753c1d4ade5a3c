"""Maps a record of any usual log or data set to a request's body, and to its reply."""

import json
import re
from typing import Any

from pipeline.traffic.unwrapping import unwrap
from serving.api.body import Json
from serving.api.errors import ApiError
from serving.api.intake.replies import LoggedReply, read_reply, with_tool_calls
from serving.api.intake.requests import OnIgnored, ProtocolName, to_body

DEFAULT_MAX_TOKENS = 256
LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict")
ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
MESSAGE_FIELDS = ("content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
PROTOCOL_BY_ROUTE_END: dict[str, ProtocolName] = {
    "/responses": "responses",
    "/messages": "messages",
}
REDACTED = "redacted-by-litellm"


def map_record(
    record: object, response: Any, on_ignored: OnIgnored
) -> tuple[Json, LoggedReply | None]:
    """Raise a ValueError that says why, if it cannot be used. `response` is one from elsewhere."""
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    fields, response, route = unwrap(record, response)
    protocol = _protocol_of(fields, route, response)
    if protocol in ("chat", "completion"):
        fields, last_turn = _as_openai(fields)
        response = last_turn if response is None else response
        protocol = "chat" if "messages" in fields else "completion"
    if not any(fields.get(key) for key in ("messages", "prompt", "input")):
        if "custom_id" in record and ("response" in record or "error" in record):
            raise ValueError("a batch's output holds no request; give its input file as traffic")
        raise ValueError(f"it has no messages and no prompt, only {ascii(list(record))[:100]}")
    max_tokens = _max_tokens(fields)
    try:
        body = to_body({k: v for k, v in fields.items() if k not in LIMITS}, protocol, on_ignored)
    except ApiError as error:
        raise ValueError(str(error)) from None
    if any(message.get("content") == REDACTED for message in body.get("messages", ())):
        raise ValueError("LiteLLM has redacted its messages")
    body["max_tokens"] = max_tokens
    try:
        return body, read_reply(response)
    except ValueError as reason:
        on_ignored("the reply", str(reason))
        return body, None


def _protocol_of(fields: Json, route: str, response: Any) -> ProtocolName:
    for end, protocol in PROTOCOL_BY_ROUTE_END.items():
        if route.endswith(end):
            return protocol
    if isinstance(messages := fields.get("messages"), list):
        blocks = [block for turn in messages for block in _list_in(turn, "content")]
        is_anthropic = (
            any(isinstance(each, dict) and each.get("type") in ANTHROPIC_BLOCKS for each in blocks)
            or any(isinstance(t, dict) and "input_schema" in t for t in _list_in(fields, "tools"))
            or not fields.keys().isdisjoint({"stop_sequences", "output_config", "thinking"})
        )
        return "messages" if is_anthropic and "choices" not in _keys(response) else "chat"
    is_embedding = route.endswith("embeddings") or "embed" in str(fields.get("model"))
    if (
        "input" not in fields
        or is_embedding
        or not fields.keys().isdisjoint({"instruction", "prompt"})
    ):
        return "chat"
    is_conversation = any("role" in _keys(turn) for turn in _list_in(fields, "input"))
    if is_conversation and ("choices" in _keys(response) or "role" in _keys(response)):
        return "chat"  # as Langfuse has it
    return "responses"


def _as_openai(fields: Json) -> tuple[Json, Json | None]:
    """Rewrite a data set's record as a request. Also return a last turn that is the reply."""
    fields = dict(fields)
    turns = _take_turns(fields)
    if turns is None:
        return {key: value for key, value in fields.items() if key != "input"}, None
    messages = [_message(turn) for turn in turns]
    system = fields.pop("system", None) or fields.pop("system_prompt", None)
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message({"role": "system", "content": system}))
    replies = []
    while messages and messages[-1]["role"] == "assistant":
        if fields.get("continue_final_message"):
            break
        replies.append(messages.pop())
    if tools := fields.pop("tools", None) or fields.pop("functions", None):
        fields["tools"] = [_tool(tool) for tool in tools] if isinstance(tools, list) else tools
    fields.pop("prompt", None)
    return {"messages": messages} | fields, replies[-1] if replies else None


def _take_turns(fields: Json) -> list[Any] | None:
    """Remove and return the conversation, if the record is not a plain completion's."""
    for key in ("messages", "conversations", "conversation", "prompt", "input"):
        value = fields.get(key)
        is_turns = isinstance(value, list) and any(isinstance(turn, dict) for turn in value)
        if is_turns:
            fields.pop(key)
            fields.pop("messages", None)
            return value
    if isinstance(fields.get("turns"), list):  # Spec-Bench, whose later turns would need answers
        return [{"role": "user", "content": turn} for turn in fields.pop("turns")[:1]]
    task = next((key for key in ("instruction", "question") if fields.get(key)), None)
    if task is None or fields.get("prompt"):
        return None
    # Alpaca, Dolly, OpenOrca and GSM8K.
    parts = [fields.pop(name, None) for name in (task, "input", "context")]
    history = [pair for pair in fields.pop("history", None) or [] if isinstance(pair, list)]
    texts = [
        *(text for pair in history for text in pair[:2]),
        "\n\n".join(str(p) for p in parts if p),
    ]
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def _message(turn: object) -> Json:
    if isinstance(turn, dict) and "role" not in turn:  # ShareGPT
        turn = {"role": turn.get("from"), "content": turn.get("value")}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise ValueError("a message has no role")
    role = turn["role"].strip().lower()
    if role == "function_call":  # LLaMA-Factory's, with the JSON of one call or of several
        calls = json.loads(str(turn["content"]))
        role, turn = "assistant", {"tool_calls": calls if isinstance(calls, list) else [calls]}
    turn = with_tool_calls(turn)
    message = {"role": ROLES.get(role, role)}
    message |= {key: turn[key] for key in MESSAGE_FIELDS if key in turn}
    if isinstance(message.get("content"), list):
        message["content"] = [_content_part(part) for part in message["content"]]
    return message


def _content_part(part: object) -> object:
    """Drop the marks, such as cache_control, that a text part may carry."""
    if isinstance(part, dict) and "text" in part:
        return {"type": "text", "text": part["text"]}
    return part


def _tool(tool: object) -> object:
    if isinstance(tool, dict) and "name" in tool:  # a bare function
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool


def _max_tokens(fields: Json) -> int:
    given = next((fields[name] for name in LIMITS if name in fields), DEFAULT_MAX_TOKENS)
    if str(given) == "-1":  # llama.cpp's "no limit"
        return DEFAULT_MAX_TOKENS
    whole_number = re.fullmatch(r"(\d+)(\.0*)?", str(given).strip())
    if not whole_number:
        raise ValueError("max_tokens is not a whole number")
    return int(whole_number[1])


def _list_in(entry: object, key: str) -> list[Any]:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, list) else []


def _keys(entry: object) -> set[str]:
    return set(entry) if isinstance(entry, dict) else set()

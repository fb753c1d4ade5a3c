"""Reads the reply out of a logged response of any protocol, whole or streamed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from serving.api.anthropic import translate as anthropic
from serving.api.anthropic.protocol import Turn
from serving.api.body import Json, parse
from serving.api.chat.arguments import to_json
from serving.api.errors import ApiError
from serving.api.openai.protocol import Message
from serving.api.responses import translate as responses
from serving.api.responses.protocol import ResponseItem

# The reasons for which a reply ends before the model has ended it.
CUT_SHORT = ("length", "max_tokens", "max_output_tokens", "content_filter", "stop_sequence")
ANTHROPIC_DELTAS = ("text", "thinking", "partial_json")


@dataclass(frozen=True)
class LoggedReply:
    message: Message  # the assistant's; a completion's text is its content
    is_complete: bool | None = None  # whether the model ended it, if the log says


def read_reply(response: Any) -> LoggedReply | None:
    """Read a response's body, its stream's text or events, a message, or a plain text.

    Return None if it holds no reply, as after an error. Raise ValueError if it is not understood.
    """
    try:
        return _read(response)
    except (ApiError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its reply is not understood: {error}") from None


def assistant_message(turn: Json) -> Message:
    return parse(Message, with_tool_calls(turn) | {"role": "assistant"})


def with_tool_calls(message: Json) -> Json:
    """Give a message's calls as the protocol has them, where logs and data sets differ from it."""
    message = dict(message)
    calls = message.pop("tool_calls", None) or []
    if older := message.pop("function_call", None):
        calls = [older]
    if not calls or not isinstance(calls, list):
        return message
    return message | {"tool_calls": [_tool_call(call) for call in calls]}


def _tool_call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    function = call.get("function", call)
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments", "")
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    called = {"name": function.get("name"), "arguments": text}
    return {"id": call.get("id") or "", "type": "function", "function": called}


def _read(response: Any) -> LoggedReply | None:
    if isinstance(response, str):
        if response.lstrip().startswith(("data:", "event:", ": ")) and (
            events := _events(response)
        ):
            return _read(events)
        return LoggedReply(assistant_message({"content": response})) if response else None
    if isinstance(response, list):
        return _read_list(response) if response else None
    if not response or response.get("error"):
        return None
    if "choices" in response:
        return _read_choice(response["choices"][0]) if response["choices"] else None
    if isinstance(response.get("output"), list):
        return _read_items(
            response["output"], (response.get("incomplete_details") or {}).get("reason")
        )
    if "stop_reason" in response:
        (message,) = anthropic.chat_messages(parse(Turn, _only(response, "role", "content")))
        return LoggedReply(assistant_message(message), response["stop_reason"] not in CUT_SHORT)
    if response.keys() & {"content", "tool_calls", "function_call"}:
        return LoggedReply(
            assistant_message(_only(response, *Message.model_fields, "function_call"))
        )
    raise ValueError("its reply is not understood: it has no choices, output or content")


def _read_list(entries: list[Any]) -> LoggedReply | None:
    first = entries[0]
    if isinstance(first, str):  # a text for each choice
        return _read(first)
    if any(entry.get("error") for entry in entries):
        return None
    if "choices" in first:
        return _join_chunks(entries)
    if first.get("type") in ("message_start", "ping"):
        return _join_anthropic_events(entries)
    if str(first.get("type")).startswith("response."):
        ends = ("response.completed", "response.incomplete")
        return _read(next((each["response"] for each in entries if each["type"] in ends), None))
    if first.get("type") in ("message", "function_call", "reasoning"):
        return _read_items(entries, None)
    return _read(first)


def _read_choice(choice: Json) -> LoggedReply:
    message = choice.get("message") or {"content": choice["text"]}
    finish = choice.get("finish_reason")
    hit_stop_string = isinstance(choice.get("stop_reason"), str)  # as vLLM tells
    is_complete = None if finish is None else finish not in CUT_SHORT and not hit_stop_string
    return LoggedReply(assistant_message(message), is_complete)


def _read_items(items: list[Json], cut_for: str | None) -> LoggedReply | None:
    messages = responses.chat_messages([parse(ResponseItem, item) for item in items])
    return LoggedReply(assistant_message(messages[-1]), cut_for is None) if messages else None


def _events(stream: str) -> list[Json]:
    """Return the JSON of each server-sent event."""
    lines = stream.replace("\r\n", "\n").split("\n")
    payloads = (line.removeprefix("data:").strip() for line in lines if line.startswith("data:"))
    return [json.loads(payload) for payload in payloads if payload.startswith("{")]


def _join_chunks(chunks: Iterable[Json]) -> LoggedReply:
    """Add up the deltas of a chat completion's or a completion's first choice."""
    texts = {"content": "", "reasoning_content": "", "reasoning": ""}
    calls: dict[int, Json] = {}
    last: Json = {}
    for chunk in chunks:
        for choice in chunk.get("choices") or []:
            if choice.get("index", 0) != 0:
                continue
            last = choice if choice.get("finish_reason") else last
            delta = choice.get("delta") or {"content": choice.get("text")}
            for name in texts:
                texts[name] += delta.get(name) or ""
            for part in delta.get("tool_calls") or []:
                call = calls.setdefault(part.get("index", 0), {"name": "", "arguments": ""})
                for name in ("name", "arguments"):
                    call[name] += (part.get("function") or {}).get(name) or ""
    message = texts | {"tool_calls": list(calls.values())}
    return _read_choice({"finish_reason": "length"} | last | {"message": message})


def _join_anthropic_events(events: Iterable[Json]) -> LoggedReply | None:
    blocks: dict[int, Json] = {}
    stop_reason = "max_tokens"  # unless the stream reaches its end
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for name in event["delta"].keys() & ANTHROPIC_DELTAS:
                block[name] = block.get(name, "") + event["delta"][name]
        elif event["type"] == "message_delta":
            stop_reason = event["delta"].get("stop_reason") or stop_reason
    for block in blocks.values():
        if arguments := block.pop("partial_json", None):
            block["input"] = json.loads(arguments)
    return _read(
        {"role": "assistant", "content": list(blocks.values()), "stop_reason": stop_reason}
    )


def _only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}

"""Digests a log as release 0.1 did, so that the positions which it stored are still found."""

import hashlib
import re
from typing import Any

KEPT_FIELDS = (
    "messages",
    "prompt",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "stop",
)
ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}


def next_digest(digest: str, record: object) -> str:
    """Add a record to the digest of those before it. One that the release skipped adds nothing."""
    try:
        body = _body(record)
    except (ValueError, TypeError, AttributeError):
        return digest
    return hashlib.sha256(f"{digest}{body!a}".encode()).hexdigest()[:24]


def _body(entry: Any) -> dict[str, Any]:
    if isinstance(entry.get("body"), dict):
        entry = entry["body"]
    elif "custom_id" in entry and ("response" in entry or "error" in entry):
        raise ValueError
    elif isinstance(entry.get("turns"), list):
        entry = entry | {"messages": [{"role": "user", "content": t} for t in entry["turns"][:1]]}
    body = {key: entry[key] for key in KEPT_FIELDS if entry.get(key) is not None}
    turns = body.get("messages", entry.get("conversations"))
    if isinstance(turns, list):
        messages = [_message(turn) for turn in turns]
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        body.pop("prompt", None)
        body["messages"] = messages
    max_tokens = body.pop("max_completion_tokens", body.get("max_tokens", 256))
    whole_number = re.fullmatch(r"(\d+)(\.0*)?", str(max_tokens).strip())
    if not whole_number or not (body.get("messages") or body.get("prompt")):
        raise ValueError
    body["max_tokens"] = int(whole_number[1])
    return body


def _message(turn: Any) -> dict[str, Any]:
    if "role" not in turn:
        turn = {"role": turn.get("from"), "content": turn.get("value")}
    role = turn["role"].strip().lower()
    message = {"role": ROLES.get(role, role)}
    message |= {key: turn[key] for key in ("content", "name") if key in turn}
    if isinstance(message.get("content"), list):
        message["content"] = [
            {"type": "text", "text": part["text"]}
            if isinstance(part, dict) and "text" in part
            else part
            for part in message["content"]
        ]
    return message

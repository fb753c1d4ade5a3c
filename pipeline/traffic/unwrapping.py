"""Finds the request and the response in a log's record, whatever wraps them."""

import ast
import json
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from serving.api.body import Json

# Where a record may hold each part, the likeliest first.
REQUEST_KEYS = (
    *("proxy_server_request", "request", "request_body", "req", "body", "payload", "kwargs"),
    *("json", "params", "input", "inputs", "data"),
)
RESPONSE_KEYS = (
    *("response", "response_body", "response_obj", "res", "resp", "output", "outputs"),
    *("completion", "chosen", "answer", "reply", "result"),
)
ROUTE_KEYS = ("url", "endpoint", "path", "route")
# Where LiteLLM's callbacks and Langfuse keep the request's other fields.
SETTINGS_KEYS = ("model_parameters", "modelParameters", "optional_params", "extra_body")
# A request has one of these.
TEXT_KEYS = (
    "messages",
    "conversations",
    "conversation",
    "turns",
    "prompt",
    "instruction",
    "question",
)
# Fields that tables and some logs hold as the text of their JSON.
NESTED_KEYS = frozenset(
    {
        *(*REQUEST_KEYS, *RESPONSE_KEYS, *SETTINGS_KEYS, *TEXT_KEYS),
        *("tools", "functions", "tool_choice", "response_format", "stop", "history"),
    }
)
# Under these keys, a text that happens to be JSON is usually just a text.
PLAIN_TEXT_KEYS = frozenset(
    {"prompt", "instruction", "question", "input", "inputs", "output", "outputs", "response"}
    | {"completion", "chosen", "answer", "reply", "result"}
)
STRUCTURE_KEYS = frozenset({"role", "messages", "choices", "stop_reason", "status_code", "object"})
MAX_DEPTH = 4


class Unwrapped(NamedTuple):
    fields: Json  # the request's
    response: Any  # None if there is none, or the request failed
    route: str  # empty if the record does not say


def unwrap(record: Json, response: Any = None, route: str = "", depth: int = 0) -> Unwrapped:
    """`response` and `route` are what an outer wrapper has said."""
    entry = {key: _decoded(key, value) for key, value in record.items() if value is not None}
    for key in ROUTE_KEYS:
        if isinstance(entry.get(key), str):
            route = route or urlsplit(entry.pop(key)).path.rstrip("/")
    own = [entry.pop(key) for key in RESPONSE_KEYS if key in entry]
    if response is None and own and not _has_failed(entry):
        response = _response_body(own[0])
    settings: Json = {}
    for key in SETTINGS_KEYS:
        if isinstance(entry.get(key), dict):
            settings |= entry.pop(key)
    inner = next(
        (entry[key] for key in REQUEST_KEYS if _holds_request(entry.get(key), depth)), None
    )
    if inner is None:
        return Unwrapped(_with_extra_body(settings) | entry, response, route)
    fields, response, route = unwrap(inner, response, route, depth + 1)
    opt_out = {"learn": entry["learn"]} if "learn" in entry else {}
    return Unwrapped(_with_extra_body(settings) | opt_out | fields, response, route)


def _holds_request(value: object, depth: int) -> bool:
    if not isinstance(value, dict) or depth >= MAX_DEPTH:
        return False
    if any(value.get(key) for key in (*TEXT_KEYS, "input")):
        return True
    return any(_holds_request(_decoded(key, value.get(key)), depth + 1) for key in REQUEST_KEYS)


def _with_extra_body(settings: Json) -> Json:
    extra = settings.pop("extra_body", None)
    return settings | extra if isinstance(extra, dict) else settings


def _response_body(response: Any) -> Any:
    if not isinstance(response, dict):
        return response
    if _has_failed(response):
        return None
    for key in ("body", "json", "data"):
        if response.get(key):
            return _decoded("body", response[key])
    return response


def _has_failed(entry: Json) -> bool:
    status = str(entry.get("status_code", entry.get("status", "")))
    return bool(entry.get("error")) or status.startswith(("4", "5", "fail", "error"))


def _decoded(key: str, value: Any) -> Any:
    """Parse a field that holds JSON as text, or as Python's repr, which pandas writes to a CSV."""
    if key not in NESTED_KEYS or not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = parse(value)
            first = parsed[0] if isinstance(parsed, list) and parsed else parsed
            is_structure = isinstance(first, dict) and not STRUCTURE_KEYS.isdisjoint(first)
            return parsed if is_structure or key not in PLAIN_TEXT_KEYS else value
    return value

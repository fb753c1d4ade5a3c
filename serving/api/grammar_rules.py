"""Writes schemas, patterns, choices and tool calls as grammar rules, in llguidance's Lark.

`param` is always the request's field to blame for an error.
"""

import json
from collections.abc import Sequence
from typing import Protocol

from pydantic_core import from_json

from serving.api.body import Json
from serving.api.chat.tool_parser import CALL_START, ToolFormat
from serving.api.errors import ApiError

# One layout only: given a choice of white space, a model may write it for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"
REGEX_ESCAPES = {"/": "x2f", "\n": "n", "\r": "r"}  # each of these would end a pattern in Lark


class FunctionSpec(Protocol):
    """A function that the model may call."""

    name: str
    parameters: Json | None
    strict: bool


def json_rule(schema: Json | str, param: str, *, strict: bool = True) -> str:
    """Unless `strict`, keywords of the schema that llguidance cannot enforce are ignored."""
    try:
        parsed = from_json(schema) if isinstance(schema, str) else schema
        options = JSON_LAYOUT | {"lenient": not strict}
        return "%json " + json.dumps({**parsed, "x-guidance": options})
    except (ValueError, TypeError):
        raise ApiError(f"{param}: the schema is not a JSON object", param) from None


def regex_rule(pattern: str, param: str) -> str:
    parts = []
    escaped = False
    for character in pattern:
        if character in REGEX_ESCAPES and not escaped:
            parts.append("\\")
        parts.append(REGEX_ESCAPES.get(character, character))
        escaped = character == "\\" and not escaped
    if escaped or not pattern:
        raise ApiError(f"{param}: the pattern is empty, or ends in a backslash", param)
    return f"/{''.join(parts)}/"


def choice_rule(choices: Sequence[str]) -> str:
    return " | ".join(map(_literal, choices))


def tool_call_rules(
    functions: Sequence[FunctionSpec],
    tool_format: ToolFormat,
    *,
    required: bool,
    parallel: bool,
    has_answer: bool,
) -> list[str]:
    """Return the rules, from `start` down, of a reply that may call these functions.

    A reply with no call is free text, or with `has_answer` the caller's own rule `answer`.
    """
    rules = _start_rules(tool_format, required=required, has_answer=has_answer)
    if parallel and tool_format.separator:
        rules.append(f"calls: call ({_literal(tool_format.separator + tool_format.opening)} call)*")
    else:
        rules.append("calls: call")

    alternatives = []
    for number, function in enumerate(functions):
        rules.append(f"arguments{number}: {_arguments_rule(function)}")
        alternatives.append(f"{_literal(function.name + tool_format.middle)} arguments{number}")
    if tool_format.opening.endswith(CALL_START):
        before_name = ""
    else:
        before_name = _literal(tool_format.padding + CALL_START)
    closing = _literal(tool_format.closing)
    return [*rules, f"call: {before_name} ({' | '.join(alternatives)}) {closing}"]


def _start_rules(tool_format: ToolFormat, *, required: bool, has_answer: bool) -> list[str]:
    opening = _literal(tool_format.opening)
    if required:
        return [f"start: {opening} calls"]
    if has_answer:
        if not tool_format.may_follow_text:
            message = "tools cannot go with a format: this model's calls look like JSON answers"
            raise ApiError(message, "tools")
        return [f"start: {opening} calls | answer"]
    if tool_format.may_follow_text:
        return ["start: TEXT | lead calls", f"lead[lazy]: TEXT {opening}", f"TEXT: {ANY_TEXT}"]
    return [f"start: {opening} calls | TEXT", f"TEXT: {ANY_TEXT} & ~({opening} {ANY_TEXT})"]


def _arguments_rule(function: FunctionSpec) -> str:
    schema = function.parameters or {"additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise ApiError(f"tools: the parameters of {function.name} must be an object", "tools")
    return json_rule(schema | {"type": "object"}, "tools", strict=function.strict)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

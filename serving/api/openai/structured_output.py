"""Writes what a request demands of its reply's form as one grammar, in llguidance's Lark."""

import json
from typing import Any

from pydantic_core import from_json

from serving.api.body import Json
from serving.api.chat.tool_parser import CALL_START, ToolFormat
from serving.api.errors import ApiError
from serving.api.openai.protocol import ChatCompletionRequest, GenerationRequest, Tool

MAX_GRAMMAR_BYTES = 256 << 10
# One layout: given a choice of white space, a model may write it for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANYTHING = "/(?s:.*)/"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _schema(schema: Json | str, param: str, strict: bool = True) -> str:
    try:
        parsed: Any = from_json(schema) if isinstance(schema, str) else schema
        return "%json " + json.dumps({**parsed, "x-guidance": LAYOUT | {"lenient": not strict}})
    except (ValueError, TypeError):
        raise ApiError(f"{param}: the schema is not a JSON object", param) from None


def _regex(pattern: str, param: str) -> str:
    """Lark ends a pattern at a slash or a line's end."""
    swaps, text, escaped = {"/": "x2f", "\n": "n", "\r": "r"}, [], False
    for character in pattern:
        text.append("\\" * (not escaped) + swaps[character] if character in swaps else character)
        escaped = character == "\\" and not escaped
    if escaped or not pattern:
        raise ApiError(f"{param}: the pattern is empty, or ends in a backslash", param)
    return f"/{''.join(text)}/"


def _answers(body: GenerationRequest) -> list[tuple[str, str]]:
    """For each format that the request gives, its field and its rule."""
    found = []
    if (wanted := body.response_format) and wanted.type != "text":
        if (wanted.type == "json_schema") != bool(wanted.json_schema):
            message = "response_format: json_schema and the type of that name go together"
            raise ApiError(message, "response_format")
        schema = wanted.json_schema.content if wanted.json_schema else {"type": "object"}
        found.append(("response_format", _schema(schema, "response_format")))
    given: list[tuple[str, str, Any]] = [
        (f"guided_{kind}", kind, getattr(body, f"guided_{kind}"))
        for kind in ("json", "regex", "choice")
    ]
    if outputs := body.structured_outputs:
        any_object = {"type": "object"} if outputs.json_object else None
        kinds = ("json", "json", "regex", "choice")
        values = outputs.json_schema, any_object, outputs.regex, outputs.choice
        given += [("structured_outputs", *pair) for pair in zip(kinds, values, strict=True)]
    for param, kind, value in given:
        if value is not None and kind == "choice":
            found.append((param, " | ".join(map(_quoted, value))))
        elif value is not None:
            found.append((param, (_regex if kind == "regex" else _schema)(value, param)))
    return found


def callable_tools(body: GenerationRequest) -> list[Tool]:
    if not isinstance(body, ChatCompletionRequest) or body.tool_choice == "none":
        return []
    choice, tools = body.tool_choice, body.tools
    if len({tool.function.name for tool in tools}) < len(tools):
        raise ApiError("tools: two have the same name", "tools")
    if isinstance(choice, Tool):
        tools = [tool for tool in tools if tool.function.name == choice.function.name]
    if not tools and choice != "auto":
        raise ApiError("tool_choice asks for a tool that is not among the tools", "tool_choice")
    return tools


def may_talk_first(body: GenerationRequest, form: ToolFormat) -> bool:
    """Whether text may come before a call."""
    return form.after_text and not _answers(body)


def _calls(
    body: ChatCompletionRequest, tools: list[Tool], form: ToolFormat, answer: str | None
) -> list[str]:
    again = body.parallel_tool_calls and form.separator and not isinstance(body.tool_choice, Tool)
    more = f" ({_quoted(form.separator + form.opening)} call)*" if again else ""
    start = f"{_quoted(form.opening)} calls"
    if body.tool_choice == "auto" and answer:
        if not form.after_text:
            message = "tools cannot go with a format: this model's calls look like JSON answers"
            raise ApiError(message, "tools")
        start += " | answer"
    elif body.tool_choice == "auto" and form.after_text:
        start = f"TEXT | lead calls\nlead[lazy]: TEXT {_quoted(form.opening)}\nTEXT: {ANYTHING}"
    elif body.tool_choice == "auto":
        start += f" | TEXT\nTEXT: {ANYTHING} & ~({_quoted(form.opening)} {ANYTHING})"
    rules, options = [f"start: {start}", f"calls: call{more}"], []
    for number, function in enumerate(tool.function for tool in tools):
        schema = function.parameters or {"additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise ApiError(f"tools: the parameters of {function.name} must be an object", "tools")
        arguments = _schema(schema | {"type": "object"}, "tools", function.strict)
        rules.append(f"arguments{number}: {arguments}")
        options.append(f"{_quoted(function.name + form.middle)} arguments{number}")
    before, after = _quoted(form.padding + CALL_START), _quoted(form.closing)
    before = "" if form.opening.endswith(CALL_START) else before
    return [*rules, f"call: {before} ({' | '.join(options)}) {after}"]


def grammar_of(body: GenerationRequest, form: ToolFormat) -> tuple[str, str] | None:
    """The grammar, and the fields that it comes from."""
    answers, tools = _answers(body), callable_tools(body)
    if len(answers) > 1:
        (first, _), (second, _), *_ = answers
        raise ApiError(f"{first} and {second}: a reply can have one format only", first)
    fields = [param for param, _ in answers] + ["tools"] * bool(tools)
    if not fields:
        return None
    for param in ("ignore_eos", "min_tokens"):
        if getattr(body, param):
            raise ApiError(f"{param} cannot go with {fields[0]}, which decides the end", param)
    answer = answers[0][1] if answers else None
    rules = (
        _calls(body, tools, form, answer)
        if isinstance(body, ChatCompletionRequest) and tools
        else []
    )
    grammar = "\n".join([*(rules or ["start: answer"]), *([f"answer: {answer}"] if answer else [])])
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise ApiError(f"{fields[0]}: it is over {MAX_GRAMMAR_BYTES >> 10} KiB", fields[0])
    return grammar, " or ".join(fields)

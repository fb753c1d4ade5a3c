"""Combines a request's response format and its tools into the one grammar that its reply obeys."""

from collections.abc import Iterator
from typing import NamedTuple

from serving.api.chat.tool_parser import ToolFormat
from serving.api.errors import ApiError
from serving.api.grammar_rules import choice_rule, json_rule, regex_rule, tool_call_rules
from serving.api.openai.protocol import ChatCompletionRequest, GenerationRequest, Tool

MAX_GRAMMAR_BYTES = 256 << 10
ANY_OBJECT = {"type": "object"}


class RequestGrammar(NamedTuple):
    lark: str
    params: list[str]  # the request's fields that it comes from


class _Format(NamedTuple):
    param: str
    rule: str


def request_grammar(body: GenerationRequest, tool_format: ToolFormat) -> RequestGrammar | None:
    """Return the grammar that the request asks for, or None if its reply is free text."""
    formats = list(_formats(body))
    tools = callable_tools(body)
    if len(formats) > 1:
        first, second = formats[0].param, formats[1].param
        raise ApiError(f"{first} and {second}: a reply can have one format only", first)
    params = [each.param for each in formats]
    if tools:
        params.append("tools")
    if not params:
        return None
    if body.ignore_eos or body.min_tokens:
        param = "ignore_eos" if body.ignore_eos else "min_tokens"
        raise ApiError(f"{param} cannot go with {params[0]}, which decides the end", param)

    if isinstance(body, ChatCompletionRequest) and tools:
        rules = tool_call_rules(
            [tool.function for tool in tools],
            tool_format,
            required=body.tool_choice != "auto",
            parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
            has_answer=bool(formats),
        )
    else:
        rules = ["start: answer"]
    if formats:
        rules.append(f"answer: {formats[0].rule}")
    lark = "\n".join(rules)
    if len(lark.encode()) > MAX_GRAMMAR_BYTES:
        raise ApiError(f"{params[0]}: it is over {MAX_GRAMMAR_BYTES >> 10} KiB", params[0])
    return RequestGrammar(lark, params)


def callable_tools(body: GenerationRequest) -> list[Tool]:
    """Return the tools that `tool_choice` lets the reply call."""
    if not isinstance(body, ChatCompletionRequest) or body.tool_choice == "none":
        return []
    tools = body.tools
    if len({tool.function.name for tool in tools}) < len(tools):
        raise ApiError("tools: two have the same name", "tools")
    if isinstance(body.tool_choice, Tool):
        tools = [tool for tool in tools if tool.function.name == body.tool_choice.function.name]
    if not tools and body.tool_choice != "auto":
        raise ApiError("tool_choice asks for a tool that is not among the tools", "tool_choice")
    return tools


def allows_text_before_call(body: GenerationRequest, tool_format: ToolFormat) -> bool:
    """With a response format, a reply is either an answer or calls, and never both."""
    return tool_format.may_follow_text and not list(_formats(body))


def _formats(body: GenerationRequest) -> Iterator[_Format]:
    """Yield each format that the request gives, in OpenAI's field or in any of vLLM's."""
    if body.response_format and body.response_format.type != "text":
        param = "response_format"
        named = body.response_format.json_schema
        if (body.response_format.type == "json_schema") != (named is not None):
            raise ApiError(f"{param}: json_schema and the type of that name go together", param)
        yield _Format(param, json_rule(named.content if named else ANY_OBJECT, param))

    if body.guided_json is not None:
        yield _Format("guided_json", json_rule(body.guided_json, "guided_json"))
    if body.guided_regex is not None:
        yield _Format("guided_regex", regex_rule(body.guided_regex, "guided_regex"))
    if body.guided_choice is not None:
        yield _Format("guided_choice", choice_rule(body.guided_choice))

    if outputs := body.structured_outputs:
        param = "structured_outputs"
        if outputs.json_schema is not None:
            yield _Format(param, json_rule(outputs.json_schema, param))
        if outputs.json_object:
            yield _Format(param, json_rule(ANY_OBJECT, param))
        if outputs.regex is not None:
            yield _Format(param, regex_rule(outputs.regex, param))
        if outputs.choice is not None:
            yield _Format(param, choice_rule(outputs.choice))

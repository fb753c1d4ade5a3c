"""Works out the markup that a request's reply may have, and the one grammar that it obeys."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from serving.api.chat.markup import ReplyMarkup
from serving.api.errors import ApiError
from serving.api.grammar.arguments import arguments_rule, ordered_arguments_rule
from serving.api.grammar.formats import choice_rule, json_rule, regex_rule
from serving.api.grammar.lark import Lark
from serving.api.grammar.reply import Calls, reply_rule
from serving.api.openai.protocol import (
    AllowedToolChoice,
    ChatCompletionRequest,
    Function,
    GenerationRequest,
    Tool,
)
from serving.api.served_model import ServedModel
from serving.sampling.grammar import GrammarError

MAX_SCHEMA_BYTES = 256 << 10
ANY_OBJECT = {"type": "object"}
PROMPT_END_TOKENS = 16  # enough to hold a marker that opens the reasoning


class _Format(NamedTuple):
    param: str
    rule: str


def reply_markup(body: GenerationRequest, model: ServedModel, prompt: list[int]) -> ReplyMarkup:
    if not isinstance(body, ChatCompletionRequest):
        return ReplyMarkup()
    template = model.chat_template
    has_format = bool(list(_formats(body)))
    tools = template.tool_format if callable_functions(body) else None
    reasoning = None if body.continue_final_message else template.reasoning_format
    asked = body.ALWAYS_PARSES_REASONING or template.has_reasoning_parser
    apart = reasoning is not None and (asked or reasoning.always_apart)
    if not apart and (has_format or _requires_call(body) or not tools):
        reasoning = (
            None  # it is ordinary text, which a format or a required call leaves no room for
        )
    prompt_end = model.tokenizer.decode(prompt[-PROMPT_END_TOKENS:]).rstrip()
    return ReplyMarkup(
        reasoning=reasoning,
        starts_in_reasoning=reasoning is not None and prompt_end.endswith(reasoning.start),
        reasoning_apart=apart,
        tools=tools,
        # With a format, a reply is either an answer or calls, and never both.
        text_before_calls=tools is not None and tools.may_follow_text and not has_format,
    )


def request_grammar(body: GenerationRequest, model: ServedModel, markup: ReplyMarkup) -> str | None:
    """Return the request's grammar, or None if its reply is free text.

    It is compiled here, so that a bad one never reaches the engine.
    """
    formats = list(_formats(body))
    if len(formats) > 1:
        first, second = formats[0].param, formats[1].param
        raise ApiError(f"{first} and {second}: a reply can have one format only", first)
    params = [each.param for each in formats] + (["tools"] if markup.tools else [])
    if not params:
        return None
    if body.ignore_eos or body.min_tokens:
        param = "ignore_eos" if body.ignore_eos else "min_tokens"
        raise ApiError(f"{param} cannot go with {params[0]}, which decides the end", param)
    answer = formats[0].rule if formats else None
    schemas = [json.dumps(function.parameters) for function in callable_functions(body)]
    if len((answer or "").encode()) + sum(map(len, schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(f"{params[0]}: it is over {MAX_SCHEMA_BYTES >> 10} KiB", params[0])

    # Arguments in a fixed order cost llguidance less, so they are tried if any order is too much.
    may_fix_order = markup.tools is not None and markup.tools.syntax == "json"
    for ordered in (False, True) if may_fix_order else (False,):
        try:
            lark = Lark(model.tokenizer.special_tokens)
            calls = _calls(body, lark, markup, ordered=ordered)
            grammar = lark.finish(reply_rule(lark, markup, answer, calls))
            model.grammars(grammar, 0)
        except GrammarError as error:
            reason = str(error)
        except RecursionError:
            reason = "its references are nested too deeply"
        else:
            return grammar
    raise ApiError(f"{' or '.join(params)}: {reason}", params[0])


def callable_functions(body: GenerationRequest) -> list[Function]:
    """Return the functions that `tool_choice` lets the reply call."""
    if not isinstance(body, ChatCompletionRequest) or body.tool_choice == "none":
        return []
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    names = {function.name for function in functions}
    if len(names) < len(functions):
        raise ApiError("tools: two have the same name", "tools")
    chosen = names
    if not isinstance(choice, str):
        tools = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
        chosen = {tool.function.name for tool in tools}
    if not chosen <= names or (not chosen and _requires_call(body)):
        raise ApiError("tool_choice asks for a tool that is not among the tools", "tool_choice")
    return [function for function in functions if function.name in chosen]


def _requires_call(body: ChatCompletionRequest) -> bool:
    if isinstance(body.tool_choice, AllowedToolChoice):
        return body.tool_choice.allowed_tools.mode == "required"
    return body.tool_choice not in ("none", "auto")


def _calls(
    body: GenerationRequest, lark: Lark, markup: ReplyMarkup, *, ordered: bool
) -> Calls | None:
    if not (isinstance(body, ChatCompletionRequest) and markup.tools):
        return None
    arguments = {}
    for function in callable_functions(body):
        if ordered:
            arguments[function.name] = lark.rule(ordered_arguments_rule(function))
        else:
            arguments[function.name] = arguments_rule(lark, function, markup.tools.syntax)
    parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
    return Calls(arguments, required=_requires_call(body), parallel=parallel)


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

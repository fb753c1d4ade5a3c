"""Renders a conversation as a prompt. If the template has no tools, they go in as plain text."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from serving.api.body import Json
from serving.api.chat.arguments import to_json, write_arguments
from serving.api.chat.markup import (
    CALL_ID_LENGTH,
    CALL_ID_PATTERN,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
)
from serving.api.errors import ApiError
from serving.tokenizer.tokenizer import ChatTemplateError, Tokenizer

# A made-up tool, which shows what a template does with tools.
PROBE_NAME = "draftloop_probe"
PROBE_DESCRIPTION = PROBE_NAME * 2

EMPTY_FUNCTION = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}

# The example shows no argument, since a small model would copy it into its calls.
TOOL_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, write its name and its arguments like this:
{example}
Its result will come in <tool_response> tags. If no function helps, answer directly."""

# Templates know three efforts at most.
TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class Conversation:
    """A chat template's input. Messages and tools have the form that transformers takes.

    An assistant's message may also have `reasoning_content`.
    """

    messages: list[Json]
    tools: list[Json]
    add_generation_prompt: bool
    continue_final_message: bool
    template_kwargs: Json
    reasoning_effort: str | None = None


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        tool_format: str = "auto",
        reasoning_parser: str | None = None,
        default_kwargs: Json | None = None,
    ) -> None:
        """`template` is Jinja source that replaces the model's own."""
        self.has_reasoning_parser = reasoning_parser is not None
        self._tokenizer = tokenizer
        self._template = template
        self._configured_format = None if tool_format == "auto" else TOOL_FORMATS[tool_format]
        self._configured_reasoning = REASONING_FORMATS.get(reasoning_parser or "auto")
        self._default_kwargs = default_kwargs or {}
        if template:
            tokenizer.check_template(template)

    @property
    def tool_format(self) -> ToolFormat:
        return self._configured_format or self._native_format or TOOL_FORMATS["hermes"]

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        source = self._tokenizer.template_source(self._template)
        named = (each for each in REASONING_FORMATS.values() if each.start in source)
        return self._configured_reasoning or next(named, None)

    def render(self, conversation: Conversation) -> str:
        messages = [self._with_reasoning(message) for message in conversation.messages]
        conversation = replace(conversation, messages=messages)
        if self.tool_format == self._native_format:
            # It may refuse a history that plain text can hold, such as parallel calls for Llama.
            with suppress(ChatTemplateError):
                return self._render(self._with_native_tools(conversation))
        try:
            return self._render(self._with_inline_tools(conversation))
        except ChatTemplateError as error:
            raise ApiError(str(error), error.param) from None

    def _render(self, conversation: Conversation) -> str:
        variables = dict(self._default_kwargs)
        if effort := conversation.reasoning_effort:
            variables["enable_thinking"] = effort != "none"
            variables["reasoning_effort"] = TEMPLATE_EFFORTS.get(effort, effort)
        return self._tokenizer.render_chat(
            conversation.messages,
            template=self._template,
            tools=conversation.tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            template_kwargs=variables | conversation.template_kwargs,
        )

    def _with_reasoning(self, message: Json) -> Json:
        """Give a message's reasoning to the template under each name that templates use."""
        reasoning, markers = message.get("reasoning_content"), self.reasoning_format
        if not reasoning:
            return message
        if markers and markers.inline_in_history:
            content = markers.start + reasoning + markers.end + message["content"]
            return message | {"content": content}
        if message["content"] and "tool_calls" in message:  # gpt-oss refuses `thinking` here
            return message | {"reasoning": reasoning}
        return message | {"reasoning": reasoning, "thinking": reasoning}

    def _with_native_tools(self, conversation: Conversation) -> Conversation:
        messages = _name_results(conversation.messages)
        if self.tool_format == TOOL_FORMATS["mistral"]:
            messages = [_with_short_ids(message) for message in messages]
        if self.tool_format == TOOL_FORMATS["granite"]:
            messages = [_inline_calls(message, self.tool_format) for message in messages]
        tools = conversation.tools
        if self.tool_format.syntax != "json" or self.tool_format == TOOL_FORMATS["openai"]:
            # These templates write each field themselves, and fail on one that is missing.
            tools = [tool | {"function": EMPTY_FUNCTION | tool["function"]} for tool in tools]
        return replace(conversation, messages=messages, tools=tools)

    def _with_inline_tools(self, conversation: Conversation) -> Conversation:
        messages = _inline_calls_and_results(conversation.messages, self.tool_format)
        if conversation.tools:
            messages = _add_tool_instructions(messages, conversation.tools, self.tool_format)
        return replace(conversation, messages=messages, tools=[])

    @cached_property
    def _native_format(self) -> ToolFormat | None:
        """The format in which the template itself writes calls, if it also lists the tools."""
        function = {
            "name": PROBE_NAME,
            "description": PROBE_DESCRIPTION,
            "parameters": {"type": "object", "properties": {}},
        }
        called = {"name": PROBE_NAME, "arguments": {}}
        call = {"id": "a" * CALL_ID_LENGTH, "type": "function", "function": called}
        messages: list[Json] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        tools: list[Json] = [{"type": "function", "function": function}]
        try:
            text = self._tokenizer.render_chat(messages, template=self._template, tools=tools)
        except ChatTemplateError:
            return None
        if PROBE_DESCRIPTION not in text:
            return None
        for tool_format in TOOL_FORMATS.values():
            probe = [(PROBE_NAME, write_arguments(tool_format.syntax, {}))]
            if any(form.write(probe) in text for form in tool_format.forms):
                return tool_format
        granite = TOOL_FORMATS["granite"]  # its template names the marker, and writes no calls
        return granite if granite.openings[0] in text else None


def _name_results(messages: list[Json]) -> list[Json]:
    """Give each tool's result the name of the function that was called."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", [])}
        name = names.get(message.get("tool_call_id", ""))
        named.append({"name": name} | message if name and message["role"] == "tool" else message)
    return named


def _with_short_ids(message: Json) -> Json:
    """Replace the ids of calls by the nine letters or digits that Mistral's templates require."""

    def short(call_id: str) -> str:
        if re.fullmatch(CALL_ID_PATTERN, call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message


def _inline_calls_and_results(messages: list[Json], tool_format: ToolFormat) -> list[Json]:
    """Write calls into their message's text, and each run of results as one user message."""
    inlined: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            inlined.append({"role": "user", "content": "\n".join(parts)})
        else:
            inlined.extend(_inline_calls(message, tool_format) for message in run)
    return inlined


def _inline_calls(message: Json, tool_format: ToolFormat) -> Json:
    inlined = dict(message)
    parts = [message["content"]] if message["content"] else []
    if functions := [call["function"] for call in inlined.pop("tool_calls", [])]:
        syntax = tool_format.syntax
        calls = [(each["name"], write_arguments(syntax, each["arguments"])) for each in functions]
        parts.append(tool_format.forms[0].write(calls))
    inlined["content"] = "\n".join(parts)
    return inlined


def _add_tool_instructions(
    messages: list[Json], tools: list[Json], tool_format: ToolFormat
) -> list[Json]:
    """Describe the tools at the end of the system message, adding one if there is none."""
    instructions = TOOL_INSTRUCTIONS.format(
        tools="\n".join(to_json(tool["function"]) for tool in tools),
        example=tool_format.forms[0].write([("NAME", "ARGUMENTS")]),
    )
    if messages[0]["role"] == "system":
        instructions = f"{messages[0]['content']}\n\n{instructions}"
        messages = messages[1:]
    return [{"role": "system", "content": instructions}, *messages]

"""Renders a conversation as a prompt. If the template has no tools, they go in as plain text."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from serving.api.body import Json
from serving.api.chat.tool_parser import TOOL_FORMATS, ToolFormat
from serving.api.errors import ApiError
from serving.tokenizer.tokenizer import ChatTemplateError, Tokenizer

# A made-up tool, which shows what a template does with tools.
PROBE_NAME = "draftloop_probe"
PROBE_DESCRIPTION = PROBE_NAME * 2

TOOL_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, write:
{example}
Its result will come in <tool_response> tags. If no function helps, answer directly."""


@dataclass(frozen=True)
class Conversation:
    """A chat template's input. Messages and tools have the form that transformers takes."""

    messages: list[Json]
    tools: list[Json]
    add_generation_prompt: bool
    continue_final_message: bool
    template_kwargs: Json


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, tool_format: str = "auto"
    ) -> None:
        """`template` is Jinja source that replaces the model's own."""
        self._tokenizer = tokenizer
        self._template = template
        self._configured_format = None if tool_format == "auto" else TOOL_FORMATS[tool_format]
        if template:
            tokenizer.check_template(template)

    @property
    def tool_format(self) -> ToolFormat:
        return self._configured_format or self._native_format or TOOL_FORMATS["hermes"]

    def render(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, conversation.tools
        if self.tool_format is not self._native_format:
            messages = _inline_calls_and_results(messages, self.tool_format)
            if tools:
                messages = _add_tool_instructions(messages, tools, self.tool_format)
            tools = []
        try:
            return self._tokenizer.render_chat(
                messages,
                template=self._template,
                tools=tools,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                template_kwargs=conversation.template_kwargs,
            )
        except ChatTemplateError as error:
            raise ApiError(str(error), error.param) from None

    @cached_property
    def _native_format(self) -> ToolFormat | None:
        """The format in which the template itself writes calls, if it also lists the tools."""
        function = {
            "name": PROBE_NAME,
            "description": PROBE_DESCRIPTION,
            "parameters": {"properties": {}},
        }
        called = {"name": PROBE_NAME, "arguments": {}}
        call = {"id": "a" * 9, "type": "function", "function": called}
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
            if tool_format.write_call(PROBE_NAME, "{}") in text:
                return tool_format
        return None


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
    for call in inlined.pop("tool_calls", []):
        function = call["function"]
        parts.append(tool_format.write_call(function["name"], _to_json(function["arguments"])))
    inlined["content"] = "\n".join(parts)
    return inlined


def _add_tool_instructions(
    messages: list[Json], tools: list[Json], tool_format: ToolFormat
) -> list[Json]:
    """Describe the tools at the end of the system message, adding one if there is none."""
    instructions = TOOL_INSTRUCTIONS.format(
        tools="\n".join(_to_json(tool["function"]) for tool in tools),
        example=tool_format.write_call("NAME", '{"PARAMETER": "VALUE"}'),
    )
    if messages[0]["role"] == "system":
        instructions = f"{messages[0]['content']}\n\n{instructions}"
        messages = messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

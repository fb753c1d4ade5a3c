"""Turns a conversation into a prompt, teaching tool calls to a template that has none."""

import json
from functools import cached_property
from itertools import groupby

from pydantic_core import from_json

from serving.api.body import Json
from serving.api.chat.tool_parser import CALL_START, FORMATS, ToolFormat
from serving.api.errors import ApiError
from serving.api.openai.protocol import Conversation, Message, text_of
from serving.tokenizer.tokenizer import ChatTemplateError, Tokenizer

PROBE = "draftloop_probe"
LESSON = """\
You can call these functions:
{tools}

To call one, write:
{example}
Its result will come in <tool_response> tags. If no function helps, answer directly."""


class ChatTemplate:
    def __init__(
        self, vocabulary: Tokenizer, template: str | None = None, tool_format: str = "auto"
    ) -> None:
        self._vocabulary, self._template, self._wanted = vocabulary, template, tool_format
        if template:
            vocabulary.check_template(template)

    @property
    def tool_format(self) -> ToolFormat:
        return FORMATS[(self._native or "hermes") if self._wanted == "auto" else self._wanted]

    def render(self, body: Conversation) -> str:
        if body.add_generation_prompt and body.continue_final_message:
            message = "continue_final_message cannot go with add_generation_prompt"
            raise ApiError(message, "continue_final_message")
        messages = list(map(_plain, body.messages))
        tools = [tool.model_dump(exclude_defaults=True) for tool in body.tools]
        if FORMATS.get(self._native or "") is not self.tool_format:
            messages, tools = _as_text(messages, tools, self.tool_format), []
        prompting = not body.continue_final_message and body.add_generation_prompt is not False
        try:
            return self._vocabulary.render_chat(
                messages,
                body.chat_template_kwargs,
                chat_template=self._template,
                tools=tools or None,
                add_generation_prompt=prompting,
                continue_final_message=body.continue_final_message,
            )
        except ChatTemplateError as error:
            raise ApiError(str(error), error.param) from None

    @cached_property
    def _native(self) -> str | None:
        """The format in which the template itself writes calls, if it also lists the tools."""
        about = {"name": PROBE, "description": PROBE * 2, "parameters": {"properties": {}}}
        call = {"id": "a" * 9, "type": "function", "function": {"name": PROBE, "arguments": {}}}
        messages: list[Json] = [{"role": "user", "content": "?"}]
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        tools = [{"type": "function", "function": about}]
        try:
            text = self._vocabulary.render_chat(
                messages, {}, chat_template=self._template, tools=tools
            )
        except ChatTemplateError:
            return None
        known = (name for name, form in FORMATS.items() if _written(form, PROBE, "{}") in text)
        return next(known, None) if PROBE * 2 in text else None


def _plain(message: Message) -> Json:
    plain = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    for call in message.tool_calls:
        try:
            arguments = from_json(call.function.arguments or "{}")
        except ValueError:
            raise ApiError("messages: a tool call's arguments are not JSON", "messages") from None
        function = {"name": call.function.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return plain | {"content": text_of(message.content)}


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(form: ToolFormat, name: str, arguments: str) -> str:
    opening = form.opening.removesuffix(CALL_START) + form.padding + CALL_START
    return opening + name + form.middle + arguments + form.closing


def _as_text(messages: list[Json], tools: list[Json], form: ToolFormat) -> list[Json]:
    said: list[Json] = []
    for results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if results:
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            said.append({"role": "user", "content": "\n".join(parts)})
            continue
        for message in run:
            calls = [call["function"] for call in message.pop("tool_calls", [])]
            parts = [_written(form, call["name"], _dump(call["arguments"])) for call in calls]
            said.append(
                message | {"content": "\n".join(filter(None, [message["content"], *parts]))}
            )
    if not tools:
        return said
    lesson = LESSON.format(
        tools="\n".join(_dump(tool["function"]) for tool in tools),
        example=_written(form, "NAME", '{"PARAMETER": "VALUE"}'),
    )
    system = said.pop(0)["content"] + "\n\n" if said[0]["role"] == "system" else ""
    return [{"role": "system", "content": system + lesson}, *said]

"""Writes the grammar of a whole reply: its reasoning, and then an answer or tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from serving.api.chat.markup import CallForm, ReplyMarkup, ToolFormat
from serving.api.errors import ApiError
from serving.api.grammar.lark import ANY_TEXT, Lark, literal, without


@dataclass(frozen=True)
class Calls:
    arguments: Mapping[str, str]  # the rule for each function that may be called, by its name
    required: bool
    parallel: bool


def reply_rule(lark: Lark, markup: ReplyMarkup, answer: str | None, calls: Calls | None) -> str:
    """`answer` is the rule of the reply's format. With none, a reply with no call is free text."""
    answer_starts = markup.reasoning.answer_starts if markup.reasoning else ()
    answer_start = lark.rule(*map(lark.marker, answer_starts)) if answer_starts else ""
    options = []
    if calls and markup.tools:
        if answer and not calls.required and not markup.tools.may_follow_text:
            message = "tools cannot go with a format: this model's calls look like JSON answers"
            raise ApiError(message, "tools")
        is_free = not (answer or calls.required)
        text = _free_text(markup, markup.tools)
        for form in markup.tools.forms:
            rest = _after_opening(lark, form, calls)
            options.append(f"{lark.marker(form.opening)} {rest}")
            if is_free and markup.tools.may_follow_text:
                lead = lark.until(text, markup.tools.after_text + form.opening)
                options.append(f"{answer_start} {lead} {rest}")
        if is_free:
            options.append(f"{answer_start} {lark.terminal(text)}")
    if answer and not (calls and calls.required):
        options.append(f"{answer_start} {lark.rule(answer)}")
    return f"{_reasoning(lark, markup)} {lark.rule(*options)}"


def _reasoning(lark: Lark, markup: ReplyMarkup) -> str:
    if not markup.reasoning:
        return ""
    start, end = markup.reasoning.start, markup.reasoning.end
    rest = f"{lark.until(without([end]), end)} /\\n\\n?/?"
    return rest if markup.starts_in_reasoning else f"({lark.marker(start)} {rest})?"


def _free_text(markup: ReplyMarkup, tools: ToolFormat) -> str:
    """Write a terminal for text that the parser cannot take for reasoning or for a call."""
    starts = tools.openings
    if markup.reasoning and not markup.starts_in_reasoning:
        starts.append(markup.reasoning.start)
    text = f"{ANY_TEXT} & ~(({' | '.join(map(literal, starts))}) {ANY_TEXT})"
    if not tools.may_follow_text:
        return text
    return without([tools.after_text + opening for opening in tools.openings], text)


def _after_opening(lark: Lark, form: CallForm, calls: Calls) -> str:
    after_name = lark.marker(form.after_name)
    named = (f"{literal(name)} {after_name} {rule}" for name, rule in calls.arguments.items())
    call = f"{lark.marker(form.before_name)} {lark.rule(*named)} {lark.marker(form.closing)}"
    more = f"({lark.marker(form.separator)} {call})*" if calls.parallel and form.separator else ""
    return lark.rule(f"{lark.marker(form.list_start)} {call} {more} {lark.marker(form.list_end)}")

"""Splits a reply into reasoning, text and tool calls, however it is cut into chunks."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from serving.api.chat.arguments import ArgumentReader, argument_reader
from serving.api.chat.markup import CALL_ID, CALL_ID_PATTERN, ReplyMarkup, ToolFormat
from serving.api.chat.schemas import FunctionSpec, parameters_of
from serving.tokenizer.detokenizer import safe_length

NAME_PATTERN = r"([A-Za-z0-9_.:-]+)(?=[^A-Za-z0-9_.:-])"

Kind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    """More of a reply. A `call` starts one and gives its name, and its `arguments` follow."""

    kind: Kind
    text: str


class ReplyParser:
    """A state machine. Each `_parse_` method is a state, and returns whether to go on at once.

    The grammar has fixed the text around a call's arguments, so only markers are looked for.
    """

    def __init__(self, markup: ReplyMarkup, functions: Sequence[FunctionSpec] = ()) -> None:
        self.num_calls = 0
        self._markup = markup
        self._schemas = {function.name: parameters_of(function) for function in functions}
        self._state: Callable[[], bool] = self._parse_start
        self._reader: ArgumentReader | None = None
        self._buffer = ""
        self._final = False
        self._skips_newlines = False  # just after a marker of reasoning
        self._pieces: list[Piece] = []  # that the current `push` has found

    @property
    def has_whole_calls(self) -> bool:
        """Whether there is a call, and the last one's arguments are whole."""
        return self._reader is not None and self._reader.done

    def push(self, text: str, *, final: bool) -> list[Piece]:
        """Parse more of the reply, and return what is new."""
        self._buffer += text
        self._final = final
        self._pieces = []
        while self._step():
            pass
        return self._pieces

    def _step(self) -> bool:
        if self._skips_newlines:
            self._buffer = self._buffer.lstrip("\n")
            self._skips_newlines = not self._buffer
        return not self._skips_newlines and self._state()

    def _parse_start(self) -> bool:
        reasoning = self._markup.reasoning
        if reasoning and self._markup.starts_in_reasoning:
            return self._pass_marker("", self._parse_reasoning)
        if reasoning and self._buffer.startswith(reasoning.start):
            return self._pass_marker(reasoning.start, self._parse_reasoning)
        if reasoning and self._may_become([reasoning.start]):
            return False
        return self._go(self._parse_answer_start)

    def _parse_reasoning(self) -> bool:
        assert self._markup.reasoning
        end = self._markup.reasoning.end
        position = self._buffer.find(end)
        length = position if position >= 0 else self._safe_length([end])
        if self._markup.reasoning_apart:  # newlines before the end are dropped, so they wait
            self._emit("reasoning", self._consume(len(self._buffer[:length].rstrip("\n"))))
        else:
            self._emit("text", self._consume(length))
        if position < 0:
            return False
        self._buffer = self._buffer.lstrip("\n")
        return self._pass_marker(end, self._parse_answer_start)

    def _parse_answer_start(self) -> bool:
        reasoning, tools = self._markup.reasoning, self._markup.tools
        answer_starts = reasoning.answer_starts if reasoning else ()
        openings = tools.openings if tools else []
        if self._buffer.startswith(tuple(openings)):
            return self._go(self._parse_name)
        for start in answer_starts:
            if self._buffer.startswith(start):
                self._consume(len(start))
                return self._go(self._parse_text)
        return not self._may_become([*answer_starts, *openings]) and self._go(self._parse_text)

    def _parse_text(self) -> bool:
        tools = self._markup.tools
        if not (tools and self._markup.text_before_calls):
            self._emit("text", self._consume(len(self._buffer)))
            return False
        markers = [tools.after_text + opening for opening in tools.openings]
        if found := [position for each in markers if (position := self._buffer.find(each)) >= 0]:
            self._emit("text", self._consume(min(found)).rstrip())
            self._consume(len(tools.after_text))
            return self._go(self._parse_name)
        safe = self._buffer[: self._safe_length(markers)]
        # White space is held back too, since it is dropped if a call follows.
        self._emit("text", self._consume(len(safe if self._final else safe.rstrip())))
        return False

    def _parse_name(self) -> bool:
        tools = self._markup.tools
        assert tools
        header = _header_pattern(tools, is_first=not self.num_calls).match(self._buffer)
        if not header:
            if self._final and not self.num_calls:
                self._emit("text", self._buffer)
            return False
        name = next(filter(None, header.groups()))
        self._consume(header.end())
        self._emit("call", name)
        self.num_calls += 1
        self._reader = argument_reader(tools.syntax, self._schemas.get(name, {}))
        return self._go(self._parse_arguments)

    def _parse_arguments(self) -> bool:
        assert self._reader
        arguments, self._buffer = self._reader.read(self._buffer)
        self._emit("arguments", arguments)
        return self._reader.done and self._go(self._parse_name)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _pass_marker(self, marker: str, state: Callable[[], bool]) -> bool:
        """Pass a marker of reasoning, which stays in the text unless the reasoning is apart."""
        self._consume(len(marker))
        if self._markup.reasoning_apart:
            self._skips_newlines = True
        else:
            self._emit("text", marker)
        return self._go(state)

    def _may_become(self, markers: Iterable[str]) -> bool:
        return not self._final and any(marker.startswith(self._buffer) for marker in markers)

    def _safe_length(self, markers: Sequence[str]) -> int:
        return len(self._buffer) if self._final else safe_length(self._buffer, markers)

    def _consume(self, length: int) -> str:
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        return text

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))


@cache
def _header_pattern(tools: ToolFormat, *, is_first: bool) -> re.Pattern[str]:
    """Match all from the start of the calls, or from the last arguments, to the next arguments."""

    def fixed(marker: str) -> str:
        return CALL_ID_PATTERN.join(map(re.escape, marker.split(CALL_ID)))

    patterns = []
    for form in tools.forms:
        lead = form.opening + form.list_start if is_first else form.closing + (form.separator or "")
        patterns.append(fixed(lead + form.before_name) + NAME_PATTERN + fixed(form.after_name))
    return re.compile("|".join(patterns))

"""How each kind of model writes a tool call, and a parser that finds the calls in its reply."""

from dataclasses import dataclass
from typing import NamedTuple

from serving.tokenizer.detokenizer import safe_length

CALL_START = '{"name": "'


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opening`, `padding`, CALL_START, the name, `middle`, the arguments and `closing`.

    The opening is what tells a call from an answer. If it ends with CALL_START, that is not
    written twice.
    """

    opening: str
    padding: str
    middle: str
    closing: str
    separator: str  # between calls; empty if there can be only one
    may_follow_text: bool  # otherwise a call is the whole reply

    def write_call(self, name: str, arguments: str) -> str:
        start = self.opening.removesuffix(CALL_START) + self.padding + CALL_START
        return start + name + self.middle + arguments + self.closing


TOOL_FORMATS = {
    "hermes": ToolFormat(
        opening="<tool_call>",
        padding="\n",
        middle='", "arguments": ',
        closing="}\n</tool_call>",
        separator="\n",
        may_follow_text=True,
    ),
    "llama3_json": ToolFormat(
        opening=CALL_START,
        padding="",
        middle='", "parameters": ',
        closing="}",
        separator="",
        may_follow_text=False,
    ),
}


@dataclass
class ToolCallDelta:
    """The start of a call, or more of its arguments."""

    index: int
    name: str | None = None  # only at the start
    arguments: str = ""


class ParsedChunk(NamedTuple):
    content: str
    calls: list[ToolCallDelta]


class ToolParser:
    """Splits one reply into content and tool calls, however it is cut into chunks.

    The grammar has fixed everything around the arguments, so only their end has to be looked for.
    Each `_parse_` method is a state, and returns whether the next state can go on at once.
    """

    def __init__(self, tool_format: ToolFormat, text_before_call: bool) -> None:
        self._format = tool_format
        self._text_before_call = text_before_call
        self._state = self._parse_opening
        self._buffer = ""
        self._num_calls = 0
        # What the current `push` has found.
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        # The position in the arguments' JSON.
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def complete(self) -> bool:
        """Whether there is a call, and the last one's arguments are whole."""
        return self._num_calls > 0 and self._state == self._parse_name

    def push(self, text: str, *, final: bool) -> ParsedChunk:
        """Parse more of the reply, and return what is new."""
        self._buffer += text
        self._content = ""
        self._deltas = []
        while self._state():
            pass
        if final and not self._num_calls:
            self._content += self._buffer
        return ParsedChunk(self._content, self._deltas)

    def _parse_opening(self) -> bool:
        opening = self._format.opening
        start = self._buffer.find(opening)
        if start == 0 or (start > 0 and self._text_before_call):
            self._content = self._consume(start).rstrip()
            self._state = self._parse_name
            return True
        if self._text_before_call:
            # White space is held back too, since it is dropped if a call follows.
            safe = self._buffer[: safe_length(self._buffer, [opening])].rstrip()
            self._content = self._consume(len(safe))
        elif not opening.startswith(self._buffer):
            self._state = self._parse_answer
            return True
        return False

    def _parse_answer(self) -> bool:
        self._content = self._consume(len(self._buffer))
        return False

    def _parse_name(self) -> bool:
        _, _, call = self._buffer.partition(CALL_START)
        name, found, rest = call.partition(self._format.middle)
        if not found:
            return False
        self._deltas.append(ToolCallDelta(self._num_calls, name))
        self._num_calls += 1
        self._buffer = rest
        self._state = self._parse_arguments
        return True

    def _parse_arguments(self) -> bool:
        end = self._find_end_of_arguments()
        if piece := self._consume(end or len(self._buffer)):
            if not self._deltas:
                self._deltas.append(ToolCallDelta(self._num_calls - 1))
            self._deltas[-1].arguments += piece
        if end is None:
            return False
        self._state = self._parse_name
        return True

    def _find_end_of_arguments(self) -> int | None:
        """Follow the JSON through the buffer, and return the position after its closing brace."""
        for position, character in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            if character == '"':
                self._in_string = True
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
            if self._depth == 0:
                return position + 1
        return None

    def _consume(self, length: int) -> str:
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        return text

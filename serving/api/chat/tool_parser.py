"""How a model writes a tool call, and reading its calls back out of a stream."""

import uuid
from dataclasses import dataclass

from serving.api.body import Json
from serving.tokenizer.detokenizer import settled

CALL_START = '{"name": "'


@dataclass(frozen=True)
class ToolFormat:
    """A call is opening, padding, CALL_START, name, middle, arguments and closing. The opening is
    what tells it from an answer, and may include the next two."""

    opening: str
    padding: str
    middle: str
    closing: str
    separator: str  # between calls; empty if there can be only one
    after_text: bool


FORMATS = {
    "hermes": ToolFormat("<tool_call>", "\n", '", "arguments": ', "}\n</tool_call>", "\n", True),
    "llama3_json": ToolFormat(CALL_START, "", '", "parameters": ', "}", "", False),
}


class CallReader:
    """Splits one reply into content and calls, however it is cut into chunks. The grammar has fixed
    everything around the arguments, so only their end has to be looked for."""

    def __init__(self, form: ToolFormat, after_text: bool) -> None:
        self._form, self._after_text = form, after_text
        self._read = self._content
        self._unread = self._said = ""
        self._depth, self._in_string, self._escaped = 0, False, False
        self._calls: list[Json] = []
        self._count, self._closed = 0, False

    @property
    def complete(self) -> bool:
        """There is a call, and none has been cut short."""
        return self._closed and self._read == self._name

    def push(self, text: str, final: bool) -> tuple[str, list[Json]]:
        """New content, and pieces of calls as a stream has them."""
        self._unread += text
        while self._read():
            pass
        if final and not self._count:
            self._said += self._unread
        said, calls, self._said, self._calls = self._said, self._calls, "", []
        return said, calls

    def _content(self) -> bool:
        opening, text = self._form.opening, self._unread
        if (at := text.find(opening)) == 0 or (at > 0 and self._after_text):
            self._said, self._unread, self._read = text[:at].rstrip(), text[at:], self._name
            return True
        if self._after_text:  # white space waits too, as that before a call is dropped
            safe = len(text[: settled(text, [opening])].rstrip())
            self._said, self._unread = text[:safe], text[safe:]
        elif not opening.startswith(text):
            self._read = self._answer
            return True
        return False

    def _answer(self) -> bool:
        self._said, self._unread = self._unread, ""
        return False

    def _name(self) -> bool:
        name, found, rest = self._unread.partition(CALL_START)[2].partition(self._form.middle)
        if found:
            call = {"index": self._count, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            self._calls.append(call | {"function": {"name": name, "arguments": ""}})
            self._unread, self._read, self._count = rest, self._arguments, self._count + 1
        return bool(found)

    def _arguments(self) -> bool:
        end = len(self._unread)
        for at, character in enumerate(self._unread):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth:
                end, self._read, self._closed = at + 1, self._name, True
                break
        piece, self._unread = self._unread[:end], self._unread[end:]
        if piece and not self._calls:
            self._calls.append({"index": self._count - 1, "function": {"arguments": ""}})
        if piece:
            self._calls[-1]["function"]["arguments"] += piece
        return self._read == self._name

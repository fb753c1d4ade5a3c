"""Turns a reply's tokens into text that is safe to stream."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

from serving.core.request import Request

PROMPT_CONTEXT = 8  # tokens of a prompt that can affect the text of the reply's first ones
REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete character decodes as

Decode = Callable[[list[int]], str]


def safe_length(text: str, markers: Sequence[str]) -> int:
    """Return the length of the text, less any suffix that may yet grow into one of the markers."""
    safe = len(text)
    for marker in markers:
        for start in range(max(len(text) - len(marker) + 1, 0), safe):
            if marker.startswith(text[start:]):
                safe = start
                break
    return safe


class IncrementalDetokenizer:
    """Decodes a reply token by token, and finds its stop strings.

    It holds back half a character, and any text that may yet become a stop string.
    """

    def __init__(
        self,
        decode: Decode,
        stops: Sequence[str],
        context: Sequence[int],
        keep_stop: bool = False,
        shown: Mapping[int, str] | None = None,
    ) -> None:
        """`context` is tokens that come before the reply. With `keep_stop`, the text includes the
        stop string that ends it. `shown` gives the text of special tokens, which `decode` skips."""
        self.stop_string: str | None = None  # the one that was found
        self._shown = shown or {}
        self._decode = decode
        self._stops = stops
        self._keep_stop = keep_stop
        # A token's text depends on those before it, so the last ones read stay in the window.
        self._window = list(context)
        self._read_offset = len(self._window)  # the tokens from here on have given no text yet
        self._unsent = ""

    @classmethod
    def for_request(cls, request: Request, decode: Decode) -> Self:
        context = request.prompt[-PROMPT_CONTEXT:] if request.continues_prompt else []
        params = request.sampling
        return cls(decode, params.stop, context, params.keep_stop, params.shown_special_tokens)

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Add a token. Return True if it completes a stop string, where the text then ends."""
        if token in self._shown:
            new_text = self._unread_text() + self._shown[token]
        else:
            self._window.append(token)
            new_text = self._unread_text()
            if not new_text or new_text.endswith(REPLACEMENT_CHARACTER):
                return False
            del self._window[: self._read_offset]
        self._read_offset = len(self._window)
        old_length = len(self._unsent)
        self._unsent += new_text
        return may_stop and self._cut_at_stop(old_length)

    def take(self, final: bool) -> str:
        """Return the text that has become safe to send, or with `final` all that is left."""
        if final:
            return self._unsent + self._unread_text()
        safe = safe_length(self._unsent, self._stops)
        text = self._unsent[:safe]
        self._unsent = self._unsent[safe:]
        return text

    def _unread_text(self) -> str:
        read_text = self._decode(self._window[: self._read_offset])
        return self._decode(self._window)[len(read_text) :]

    def _cut_at_stop(self, old_length: int) -> bool:
        """Cut the text at the first stop string that ends beyond `old_length`, if there is one."""
        spans = []
        for stop in self._stops:
            start = self._unsent.find(stop, max(old_length - len(stop) + 1, 0))
            if start >= 0:
                spans.append((start, start + len(stop)))
        if not spans:
            return False
        start, end = min(spans)
        self.stop_string = self._unsent[start:end]
        self._unsent = self._unsent[: end if self._keep_stop else start]
        return True

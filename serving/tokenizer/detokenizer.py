"""Turns a reply's tokens into text that is safe to stream."""

from collections.abc import Callable, Sequence

from serving.core.request import Request

PROMPT_CONTEXT = 8  # tokens of a prompt that can affect how the reply's first ones are spelled

Decode = Callable[[list[int]], str]


def settled(text: str, marks: Sequence[str]) -> int:
    """The length of the text, less any end of it that may yet become one of the marks."""
    safe = len(text)
    for mark in marks:
        for start in range(max(len(text) - len(mark) + 1, 0), safe):
            if mark.startswith(text[start:]):
                safe = start
                break
    return safe


class IncrementalDetokenizer:
    """Holds back half a character, and anything that may yet become a stop string."""

    def __init__(
        self, decode: Decode, stops: Sequence[str], context: Sequence[int], keep_stop: bool = False
    ) -> None:
        self._decode, self._stops, self._keep_stop = decode, stops, keep_stop
        # A token's text depends on those before it, so the last ones read stay as context.
        self._window = list(context)
        self._known = len(self._window)
        self._unsent = ""

    @classmethod
    def for_request(cls, request: Request, decode: Decode) -> "IncrementalDetokenizer":
        context = request.prompt[-PROMPT_CONTEXT:] if request.continues_prompt else []
        return cls(decode, request.sampling.stop, context, request.sampling.keep_stop)

    def push(self, token: int, may_stop: bool = True) -> bool:
        """True if this token completes a stop string, where the text then ends."""
        self._window.append(token)
        piece = self._pending()
        if not piece or piece.endswith("\ufffd"):
            return False
        del self._window[: self._known]
        self._known = len(self._window)
        old, self._unsent = len(self._unsent), self._unsent + piece
        starts = [self._unsent.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stops]
        if not may_stop or max(starts, default=-1) < 0:
            return False
        start, size = min(
            (at, len(stop)) for at, stop in zip(starts, self._stops, strict=True) if at >= 0
        )
        self._unsent = self._unsent[: start + size * self._keep_stop]
        return True

    def take(self, final: bool) -> str:
        if final:
            return self._unsent + self._pending()
        safe = settled(self._unsent, self._stops)
        text, self._unsent = self._unsent[:safe], self._unsent[safe:]
        return text

    def _pending(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._known])) :]

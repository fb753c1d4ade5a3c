"""Turns a reply's tokens into text that is safe to stream."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]


class TextStream:
    """Holds back half a character, and anything that may yet become a stop string."""

    def __init__(self, decode: Decode, stops: Sequence[str], context: Sequence[int]) -> None:
        self._decode, self._stops = decode, stops
        # A token's text depends on those before it, so the last ones read stay as context.
        self._window = list(context)
        self._known = len(self._window)
        self._unsent = ""

    def push(self, token: int, may_stop: bool = True) -> bool:
        """True if this token completes a stop string, which is then cut off."""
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
        self._unsent = self._unsent[: min(start for start in starts if start >= 0)]
        return True

    def take(self, final: bool) -> str:
        if final:
            return self._unsent + self._pending()
        safe = len(self._unsent)
        for stop in self._stops:
            for start in range(max(len(self._unsent) - len(stop) + 1, 0), safe):
                if stop.startswith(self._unsent[start:]):
                    safe = start
                    break
        text, self._unsent = self._unsent[:safe], self._unsent[safe:]
        return text

    def _pending(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._known])) :]

"""Collects a grammar's rules, and writes text that may hold special tokens."""

import json
import re
from collections.abc import Iterable, Mapping

from serving.api.chat.markup import CALL_ID, CALL_ID_PATTERN

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    """Write text that is only text, whatever special token it may spell."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def without(markers: Iterable[str], text: str = ANY_TEXT) -> str:
    """Write a terminal for the texts of the terminal `text` that hold none of the markers."""
    return f"({text}) & ~({ANY_TEXT} ({' | '.join(map(literal, markers))}) {ANY_TEXT})"


class Lark:
    """A grammar that is being written. Methods return what a rule's body can refer to."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(alternatives)}")

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(dict.fromkeys(alternatives)))

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def marker(self, text: str) -> str:
        """Write a model's own markup, with the special tokens in it as those tokens."""
        return " ".join(map(self._piece, self._split(text)))

    def until(self, text: str, marker: str) -> str:
        """Write the terminal `text` and then a marker, which that text cannot hold.

        The lexer never backs up, so a marker that starts as text must be in the same terminal.
        """
        first, *rest = self._split(marker)
        if first in self._special_tokens:
            return f"{self.terminal(text)} {self.marker(marker)}"
        return f"{self.terminal(f'({text}) {literal(first)}')} {self.marker(''.join(rest))}"

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.new_name(prefix)
            self.define(name, [body])
        return self._names[prefix, body]

    def _split(self, text: str) -> list[str]:
        names = sorted((name for name in self._special_tokens if name in text), key=len)
        pattern = "|".join(map(re.escape, [CALL_ID, *reversed(names)]))
        return [piece for piece in re.split(f"({pattern})", text) if piece]

    def _piece(self, piece: str) -> str:
        if piece in self._special_tokens:
            return f"<[{self._special_tokens[piece]}]>"
        return f"/{CALL_ID_PATTERN}/" if piece == CALL_ID else literal(piece)

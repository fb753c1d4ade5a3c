"""Counts the tokens that followed each n-gram of a growing text."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Protocol

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the lengths of the n-grams
MAX_SUCCESSORS = 12


class TextIndex(Protocol):
    """What `SuffixIndex` and its twin in C both offer."""

    def __len__(self) -> int: ...

    def extend(self, tokens: Iterable[int], counted: bool = True) -> None: ...

    def tokens(self, start: int, end: int, /) -> list[int]: ...

    def matches(self, context: tuple[int, ...], /) -> Iterable[tuple[int, dict[int, int]]]: ...


class SuffixIndex:
    """A suffix trie, flattened into one table keyed by the hash of a context.

    A context seen once is only a position in the text; longer contexts around it are added when it
    recurs. So the table has two or three entries a token, and a lookup costs at most one probe
    for each order, however long the text. A hash collision costs one bad proposal.
    """

    def __init__(self) -> None:
        self._text = array("i")
        # The counts of a context's successors, or the position of its only one.
        self._table: dict[int, int | dict[int, int]] = {}

    def __len__(self) -> int:
        return len(self._text)

    def tokens(self, start: int, end: int) -> list[int]:
        return self._text[start:end].tolist()

    def extend(self, tokens: Iterable[int], counted: bool = True) -> None:
        """Append tokens. Those that are not `counted` only serve as context for later ones."""
        start = len(self._text)
        self._text.extend(tokens)
        if counted:
            for position in range(start, len(self._text)):
                self._count(position)

    def matches(self, context: tuple[int, ...]) -> Iterator[tuple[int, dict[int, int]]]:
        """Yield (length, successor counts) for each known suffix of `context`, shortest first."""
        for level, order in enumerate(ORDERS):
            entry = self._table.get(hash(context[-order:])) if order <= len(context) else None
            if entry is None:
                return
            if isinstance(entry, dict):
                yield order, entry
                continue
            length = order  # seen once, so the text itself tells how far the match goes
            for longer in ORDERS[level + 1 :]:
                if self._context(entry, longer) != context[-longer:]:
                    break
                length = longer
            yield length, {self._text[entry]: 1}
            return

    def _context(self, position: int, order: int) -> tuple[int, ...]:
        return tuple(self._text[max(position - order, 0) : position])

    def _count(self, position: int) -> None:
        """Count the token at a position as a successor of each n-gram before it."""
        context = self._context(position, ORDERS[-1])
        token = self._text[position]
        for level, order in enumerate(ORDERS):
            if order > position:
                return
            key = hash(context[-order:])
            entry = self._table.get(key)
            if entry is None:
                self._table[key] = position
                return
            if isinstance(entry, int):  # it recurs, so its first occurrence moves one order up
                if level + 1 < len(ORDERS) and ORDERS[level + 1] <= entry:
                    self._table[hash(self._context(entry, ORDERS[level + 1]))] = entry
                entry = self._table[key] = {self._text[entry]: 1}
            if token not in entry and len(entry) == MAX_SUCCESSORS:
                del entry[min(entry, key=entry.__getitem__)]
            entry[token] = entry.get(token, 0) + 1

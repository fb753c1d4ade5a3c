"""llama.cpp's n-gram cache: its file, and how that server drafts from one."""

import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

MAX_ORDER = 4
DRAFT_TOKENS = 8
# For each order from 1, the least count of a context, and the least share of its commonest token.
Thresholds = Sequence[tuple[int, float]]
OWN_THRESHOLDS: Thresholds = ((2, 0.66), (2, 0.5), (1, 0.5), (1, 0.5))  # for what it has seen
FILE_THRESHOLDS: Thresholds = ((4, 0.75), (3, 0.66), (2, 0.66), (2, 0.66))


class NgramCache:
    """Counts the tokens that have followed each context of up to four."""

    def __init__(self) -> None:
        self._counts: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def add(self, tokens: Sequence[int], start: int, end: int) -> None:
        """Count the tokens from `start` up to `end`."""
        for index in range(start, end):
            for order in range(1, min(MAX_ORDER, index) + 1):
                self._counts[tuple(tokens[index - order : index])][tokens[index]] += 1

    def next_token(self, context: Sequence[int], thresholds: Thresholds) -> int | None:
        """Return the commonest token after the longest context that is sure enough of it."""
        for order in range(min(MAX_ORDER, len(context)), 0, -1):
            if counts := self._counts.get(tuple(context[-order:])):
                ((token, count),) = counts.most_common(1)
                least_count, least_share = thresholds[order - 1]
                if counts.total() >= least_count and count >= least_share * counts.total():
                    return token
        return None

    def save(self, path: Path) -> None:
        """Write int32s: each context padded with -1, its number of tokens, and (token, count)s."""
        with path.open("wb") as file:
            for context, counts in self._counts.items():
                padding = [-1] * (MAX_ORDER - len(context))
                pairs = [number for pair in counts.items() for number in pair]
                numbers = [*context, *padding, len(counts), *pairs]
                file.write(struct.pack(f"<{len(numbers)}i", *numbers))


def draft(seen: NgramCache, file: NgramCache, context: Sequence[int]) -> list[int]:
    """Draft a chain. What the server has `seen` since it started goes before the file."""
    text = list(context[-MAX_ORDER:])
    start = len(text)
    while len(text) - start < DRAFT_TOKENS:
        token = seen.next_token(text, OWN_THRESHOLDS)
        if token is None and (token := file.next_token(text, FILE_THRESHOLDS)) is None:
            break
        text.append(token)
    return text[start:]

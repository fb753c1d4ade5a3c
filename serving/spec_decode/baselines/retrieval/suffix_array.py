"""Finds the end of a sequence in a fixed corpus, at eight bytes a token."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from serving.spec_decode.context import Corpus

MAX_MATCH = 16  # tokens


class CorpusMatch(NamedTuple):
    length: int  # of the longest suffix that was found
    continuations: list[list[int]]  # what followed it


class SuffixArray:
    """The corpus's positions, sorted by the tokens before them, nearest first.

    So the positions of a longer match are a narrower range within those of a shorter one.
    """

    def __init__(self, text: Corpus) -> None:
        # Prefix doubling: each round ranks the positions by twice as many tokens.
        ranks = np.roll(text, 1).astype(np.int64) + 1
        span = 1
        while span < MAX_MATCH:
            pairs = ranks * (int(ranks.max()) + 1) + np.roll(ranks, span)
            _, ranks = np.unique(pairs, return_inverse=True)
            span *= 2
        positions = np.argsort(ranks, kind="stable")
        self._text = text
        self._positions = positions[text[positions] >= 0].astype(np.int32)

    def match(self, tokens: Sequence[int], max_count: int, size: int) -> CorpusMatch:
        """Find the longest suffix of `tokens`, and the `size` tokens after its occurrences.

        If there are more than `max_count` of those, an evenly spaced sample is returned.
        """
        low, high = 0, len(self._positions)
        length = 0
        for token in reversed(tokens[-MAX_MATCH:]):
            key = partial(self._token_before, length + 1)
            start = bisect_left(self._positions, token, low, high, key=key)
            end = bisect_right(self._positions, token, start, high, key=key)
            if start == end:
                break
            low, high = start, end
            length += 1
        if length == 0:
            return CorpusMatch(0, [])
        positions = self._positions[low : high : math.ceil((high - low) / max_count)]
        return CorpusMatch(length, [self._text[at : at + size].tolist() for at in positions])

    def _token_before(self, distance: int, position: int) -> int:
        return int(self._text[position - distance])

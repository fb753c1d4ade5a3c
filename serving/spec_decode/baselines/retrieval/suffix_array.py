"""Finds a context in a fixed text, at eight bytes a token."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from serving.spec_decode.context import Corpus

LONGEST = 16  # tokens of a match


class SuffixArray:
    """The places are sorted by the tokens before them, nearest first. So a longer match is a
    narrower run of a shorter one's."""

    def __init__(self, text: Corpus) -> None:
        ranks, span = np.roll(text, 1).astype(np.int64) + 1, 1
        while span < LONGEST:
            pairs = ranks * (int(ranks.max()) + 1) + np.roll(ranks, span)
            ranks, span = np.unique(pairs, return_inverse=True)[1], 2 * span
        places = np.argsort(ranks, kind="stable")
        self._text, self._places = text, places[text[places] >= 0].astype(np.int32)

    def match(self, tokens: Sequence[int], most: int, size: int) -> tuple[int, list[list[int]]]:
        """The length of the longest suffix found, and `size` tokens after a few of its places."""
        text, places = self._text, self._places
        low, high, length = 0, len(places), 0
        for back, token in enumerate(reversed(tokens[-LONGEST:]), 1):

            def before(place: int, back: int = back) -> int:
                return int(text[place - back])

            start = bisect_left(places, token, low, high, key=before)
            if start == (end := bisect_right(places, token, start, high, key=before)):
                break
            low, high, length = start, end, back
        found = places[low : high : -(-(high - low) // most)] if length else ()
        return length, [text[place : place + size].tolist() for place in found]

"""Finds the longest suffix of a growing text that has occurred in it before."""

from collections.abc import Iterable
from typing import NamedTuple


class SuffixMatch(NamedTuple):
    length: int
    end: int  # the index after its first occurrence


class SuffixAutomaton:
    """The standard online construction, in amortised constant time a token.

    A state stands for the substrings that end at the same positions. State 0 is the empty string.
    """

    def __init__(self) -> None:
        self._transitions: list[dict[int, int]] = [{}]
        self._links = [-1]  # to the state of each state's longest suffix outside it
        self._lengths = [0]  # of each state's longest substring
        self._first_ends = [0]
        self._last = 0  # the state of the whole text

    def __len__(self) -> int:
        return self._lengths[self._last]

    def match(self, max_length: int | None = None) -> SuffixMatch:
        """Find the longest repeated suffix, of at most `max_length` tokens if that is given."""
        state = max(self._links[self._last], 0)
        if max_length is None or self._lengths[state] <= max_length:
            return SuffixMatch(self._lengths[state], self._first_ends[state])
        while self._lengths[self._links[state]] >= max_length:
            state = self._links[state]
        return SuffixMatch(max_length, self._first_ends[state])

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._append(token)

    def _append(self, token: int) -> None:
        transitions, links, lengths = self._transitions, self._links, self._lengths
        state = self._last
        size = lengths[state] + 1
        new = self._last = self._add_state({}, link=0, length=size, first_end=size)
        while state >= 0 and token not in transitions[state]:
            transitions[state][token] = new
            state = links[state]
        if state < 0:
            return
        old = transitions[state][token]
        if lengths[old] == lengths[state] + 1:
            links[new] = old
            return
        # Only the shorter substrings of `old` also end here, so they get a state of their own.
        clone = self._add_state(
            dict(transitions[old]),
            link=links[old],
            length=lengths[state] + 1,
            first_end=self._first_ends[old],
        )
        links[old] = links[new] = clone
        while state >= 0 and transitions[state].get(token) == old:
            transitions[state][token] = clone
            state = links[state]

    def _add_state(
        self, transitions: dict[int, int], *, link: int, length: int, first_end: int
    ) -> int:
        self._transitions.append(transitions)
        self._links.append(link)
        self._lengths.append(length)
        self._first_ends.append(first_end)
        return len(self._lengths) - 1

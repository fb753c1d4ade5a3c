"""A suffix automaton, which knows the longest suffix of a growing text that has occurred before."""


class SuffixAutomaton:
    def __init__(self) -> None:
        self._edges: list[dict[int, int]] = [{}]
        self._links, self._lengths = [-1], [0]
        self._ends = [0]  # where each state's texts first ended
        self._last = 0

    def __len__(self) -> int:
        return self._lengths[self._last]

    def match(self) -> tuple[int, int]:
        """That suffix's length, and the index after its first occurrence."""
        state = max(self._links[self._last], 0)
        return self._lengths[state], self._ends[state]

    def append(self, token: int) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        state, size = self._last, len(self) + 1
        self._last = new = self._add({}, 0, size, size)
        while state >= 0 and token not in edges[state]:
            edges[state][token], state = new, links[state]
        if state < 0:
            return
        old = links[new] = edges[state][token]
        if lengths[old] > lengths[state] + 1:  # only its shorter texts end here too
            split = self._add(dict(edges[old]), links[old], lengths[state] + 1, self._ends[old])
            links[old] = links[new] = split
            while state >= 0 and edges[state].get(token) == old:
                edges[state][token], state = split, links[state]

    def _add(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._ends) - 1

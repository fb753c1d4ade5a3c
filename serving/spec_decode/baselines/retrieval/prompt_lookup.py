"""Three published ways to copy from the request itself."""

from collections import Counter, defaultdict

import numpy as np

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.baselines.retrieval.suffix_array import SuffixArray
from serving.spec_decode.baselines.retrieval.suffix_automaton import SuffixAutomaton
from serving.spec_decode.context import ProposerContext


class PromptLookupProposer(RetrievalProposer):
    """What followed the earliest occurrence of the last three tokens, or else two, or one."""

    name = "lookup"

    def continuations(self, seq: SequenceState) -> Continuations:
        text = np.array(seq.tokens)
        for size in range(min(3, len(text) - 1), 0, -1):
            windows = np.lib.stride_tricks.sliding_window_view(text[:-1], size)
            for start in np.flatnonzero((windows == text[-size:]).all(1))[:1]:
                return [(seq.tokens[start + size :][: self.ctx.config.depth], 1)]
        return []


class AnpdProposer(RetrievalProposer):
    """ANPD: each token is the commonest after the longest context that the request has had."""

    name = "ngram"
    ORDERS = (4, 3, 2, 1)

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._counts: dict[
            SequenceState, tuple[defaultdict[tuple[int, ...], Counter[int]], int]
        ] = {}

    def continuations(self, seq: SequenceState) -> Continuations:
        counts, read = self._counts.get(seq) or (defaultdict(Counter), 1)
        for at in range(read, len(seq.tokens)):
            for order in (order for order in self.ORDERS if order <= at):
                counts[tuple(seq.tokens[at - order : at])][seq.tokens[at]] += 1
        self._counts[seq] = counts, len(seq.tokens)
        start = len(text := seq.tokens[-self.ORDERS[0] :])
        for _ in range(self.ctx.config.depth):
            known = (counts[key] for n in self.ORDERS if (key := tuple(text[-n:])) in counts)
            if not (following := next(known, None)):
                break
            text.append(following.most_common(1)[0][0])
        return [(text[start:], 1)]

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._counts.pop(seq, None)


class SamDecodingProposer(RetrievalProposer):
    """SAM-Decoding: what followed the longest match, in the request or in any corpus."""

    name = "automaton"
    LEAST, CORPUS_HANDICAP = 5, 5  # tokens of a match

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._corpora = list(map(SuffixArray, ctx.corpora))
        self._automata: defaultdict[SequenceState, SuffixAutomaton] = defaultdict(SuffixAutomaton)

    def continuations(self, seq: SequenceState) -> Continuations:
        automaton, depth = self._automata[seq], self.ctx.config.depth
        for token in seq.tokens[len(automaton) :]:
            automaton.append(token)
        length, end = automaton.match()
        found = [(length, seq.tokens[end : end + depth])]
        for corpus in self._corpora:
            length, following = corpus.match(seq.tokens, 1, depth)
            found += [(length - self.CORPUS_HANDICAP, tokens) for tokens in following]
        length, tokens = max(found, key=lambda each: each[0])
        return [(tokens, 1)] if length >= self.LEAST else []

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._automata.pop(seq, None)

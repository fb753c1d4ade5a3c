"""Three published ways to copy from earlier in the request itself."""

from collections import Counter, defaultdict
from typing import NamedTuple

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.baselines.retrieval.suffix_array import SuffixArray
from serving.spec_decode.baselines.retrieval.suffix_automaton import SuffixAutomaton
from serving.spec_decode.context import ProposerContext


class Copy(NamedTuple):
    match_length: int
    tokens: list[int]  # that followed the match


class PromptLookupProposer(RetrievalProposer):
    """Copies what followed the earliest occurrence of the last three tokens, or else of the last
    two, or one (Prompt Lookup Decoding)."""

    name = "lookup"
    MAX_NGRAM = 3

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._automata: defaultdict[SequenceState, SuffixAutomaton] = defaultdict(SuffixAutomaton)

    def continuations(self, seq: SequenceState) -> Continuations:
        copy = self._copy_from_request(seq, self.MAX_NGRAM)
        return [(copy.tokens, 1)] if copy.match_length else []

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._automata.pop(seq, None)

    def _copy_from_request(self, seq: SequenceState, max_match: int | None = None) -> Copy:
        automaton = self._automata[seq]
        automaton.extend(seq.tokens[len(automaton) :])
        length, end = automaton.match(max_match)
        return Copy(length, seq.tokens[end : end + self.ctx.config.depth])


class SamDecodingProposer(PromptLookupProposer):
    """Copies what followed the longest match, in the request or in any corpus (SAM-Decoding)."""

    name = "automaton"
    MIN_MATCH = 5  # tokens
    CORPUS_PENALTY = 5  # a match in a corpus counts as this many tokens shorter

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._corpora = [SuffixArray(corpus) for corpus in ctx.corpora]

    def continuations(self, seq: SequenceState) -> Continuations:
        copies = [self._copy_from_request(seq)]
        for corpus in self._corpora:
            length, found = corpus.match(seq.tokens, max_count=1, size=self.ctx.config.depth)
            copies += [Copy(length - self.CORPUS_PENALTY, tokens) for tokens in found]
        best = max(copies, key=lambda copy: copy.match_length)
        return [(best.tokens, 1)] if best.match_length >= self.MIN_MATCH else []


class NgramCounts:
    """Counts the tokens that have followed each short context in a growing text."""

    ORDERS = (4, 3, 2, 1)  # the contexts' lengths

    def __init__(self) -> None:
        self._counts: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._length = 0

    def update(self, text: list[int]) -> None:
        """Count the tokens that the text has gained since the last call."""
        for position in range(self._length, len(text)):
            for order in self.ORDERS:
                if order <= position:
                    self._counts[tuple(text[position - order : position])][text[position]] += 1
        self._length = len(text)

    def predict(self, text: list[int]) -> int | None:
        """Return the commonest token after the longest end of the text that has been seen."""
        for order in self.ORDERS:
            if counts := self._counts.get(tuple(text[-order:])):
                return max(counts, key=counts.__getitem__)
        return None


class AnpdProposer(RetrievalProposer):
    """Decodes greedily from an n-gram model of the request (Adaptive N-gram Parallel Decoding)."""

    name = "ngram"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._ngrams: defaultdict[SequenceState, NgramCounts] = defaultdict(NgramCounts)

    def continuations(self, seq: SequenceState) -> Continuations:
        ngrams = self._ngrams[seq]
        ngrams.update(seq.tokens)
        context = seq.tokens[-max(ngrams.ORDERS) :]
        chain: list[int] = []
        for _ in range(self.ctx.config.depth):
            token = ngrams.predict(context + chain)
            if token is None:
                break
            chain.append(token)
        return [(chain, 1)]

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._ngrams.pop(seq, None)

"""Retrieval from the files in `draft.corpus`."""

import random
from collections import defaultdict

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.baselines.retrieval.suffix_array import CorpusMatch, SuffixArray
from serving.spec_decode.context import ProposerContext

MAX_CONTINUATIONS = 64  # from one corpus
CONTINUATION_LENGTH = 10


class RestProposer(RetrievalProposer):
    """Proposes what followed the longest match in any corpus, weighted by frequency (REST)."""

    name = "corpus"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._corpora = [SuffixArray(corpus) for corpus in ctx.corpora]

    def continuations(self, seq: SequenceState) -> Continuations:
        matches = self._search(seq)
        longest = max((match.length for match in matches), default=0)
        return [
            (tokens, 1)
            for match in matches
            if match.length == longest
            for tokens in match.continuations
        ]

    def _search(self, seq: SequenceState) -> list[CorpusMatch]:
        return [
            corpus.match(seq.tokens, MAX_CONTINUATIONS, CONTINUATION_LENGTH)
            for corpus in self._corpora
        ]


class CodeSwiftProposer(RestProposer):
    """Gives every corpus equal weight, so that a general one cannot drown a project's (CodeSwift).

    It skips half of the searches at the start of a line, and all that have failed before.
    """

    name = "code"
    LINE_START_SKIP_PROB = 0.5

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._rng = random.Random(0)
        self._unmatched_tokens: defaultdict[SequenceState, set[int]] = defaultdict(set)

    def continuations(self, seq: SequenceState) -> Continuations:
        unmatched = self._unmatched_tokens[seq]
        if seq.tokens[-1] in unmatched:
            return []
        if self._at_line_start(seq) and self._rng.random() < self.LINE_START_SKIP_PROB:
            return []
        by_corpus = [match.continuations for match in self._search(seq)]
        if not any(by_corpus):
            unmatched.add(seq.tokens[-1])
        return [(tokens, 1 / len(found)) for found in by_corpus for tokens in found]

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._unmatched_tokens.pop(seq, None)

    def _at_line_start(self, seq: SequenceState) -> bool:
        _, newline, line = self.ctx.decode(seq.tokens[-3:]).rpartition("\n")
        return bool(newline) and not line.strip()
